"""Follows backward passes."""

import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

# A parameter reports to the newest optimizer only. Older ones still work, without the overlap.
_hooks_of = WeakIdKeyDictionary()


class Listener(Protocol):
    def before_gradient(self) -> None: ...

    def after_gradient(self, parameter: Tensor) -> None: ...

    def after_backward(self) -> None: ...


class BackwardHooks:
    """Tells a listener of gradients and finished passes for as long as the listener lives."""

    def __init__(self, listener: Listener) -> None:
        self._listener = weakref.ref(listener)
        self._handles: list[RemovableHandle] = []
        self._passes_seen: set[int] = set()
        weakref.finalize(listener, self._remove)

    def watch(self, parameters: Iterable[Tensor], *, before_too: bool) -> None:
        self._remove()
        for parameter in parameters:
            for handle in _hooks_of.get(parameter, ()):
                handle.remove()
            handles = [parameter.register_post_accumulate_grad_hook(self._after_gradient)]
            if before_too:
                handles.append(parameter.register_hook(self._before_gradient))
            _hooks_of[parameter] = handles
            self._handles += handles

    def _remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _before_gradient(self, _: Tensor) -> None:
        if listener := self._listener():
            listener.before_gradient()

    def _after_gradient(self, parameter: Tensor) -> None:
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass not in self._passes_seen:
            self._passes_seen.add(backward_pass)
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)
        if listener := self._listener():
            listener.after_gradient(parameter)

    def _after_backward(self) -> None:
        # Reentrant checkpointing runs passes inside a node of the real one.
        if torch._C._current_autograd_node() is None and (listener := self._listener()):
            self._passes_seen.clear()
            listener.after_backward()
