"""What `ddp.register` puts in place of DDP's reducer, and makes of the user's optimizer."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvd_dgc._torch.distributed import Compressing
from hvd_dgc._torch.names import parameters_of
from hvd_dgc._torch.state_dicts import KEY, StateDict


class Registered(Compressing):
    """A DDP script clips without calling `synchronize`, and preparing for that costs a pass.

    So it is done once a script has been seen to change `.grad` between backward and step. Before
    the first sparse step there is nothing to prepare.
    """

    _edits_gradients = False
    _versions: dict[Tensor, int] | None = None

    @staticmethod
    def made_of(optimizer: Any) -> "Registered":
        """The same object, since a script and its trainer keep using that one."""
        optimizer.__class__ = _subclass(optimizer.__class__)
        optimizer._patch_step_function()  # makes it call the step hooks
        if vars(optimizer).pop("step", None):
            # That was a scheduler's wrapper around the old step, and it warns if it finds none.
            optimizer.step = partial(type(optimizer).step, optimizer)
            optimizer.step._wrapped_by_lr_sched = True
        return optimizer  # type: ignore[no-any-return]

    def follow_passes(self, after_pass: Callable[[], None], *, overlaps: bool) -> None:
        """With `overlaps`, a dense average starts during the coming backward pass."""
        self._window.after_pass = after_pass
        self._window.passes_per_step = 1 if overlaps else sys.maxsize

    def after_last_pass(self) -> None:
        if self._edits_gradients:
            self.synchronize()
        else:
            self._window.settle(self._bind())
            self._versions = {p: p.grad._version for p in parameters_of(self) if p.grad is not None}

    def state_dict(self) -> StateDict:
        state_dict = super().state_dict()
        state_dict[KEY]["edits_gradients"] = self._edits_gradients
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        self._edits_gradients = state_dict.get(KEY, {}).get("edits_gradients", False)

    @torch.compiler.disable
    def _take_step(self) -> None:
        self._opt_called = True
        if self._versions:
            scalers = _edits_by_unscaling() if self._saw_scaler else 0
            self._edits_gradients = any(
                p.grad is not None and p.grad._version > version + scalers
                for p, version in self._versions.items()
            )
            self._versions = None
        super()._take_step()


class Reducer:
    """DDP's own would copy every gradient into a bucket and back."""

    def __init__(self, ddp: Any) -> None:
        self.check(ddp)
        self._optimizers: list[Registered] = []
        self._own, self._unchecked = ddp.reducer, dict(ddp.module.named_parameters())
        self._ignored = ddp.parameters_to_ignore
        self._is_last_pass = False
        ddp._remove_autograd_hooks()
        ddp.static_graph = ddp.find_unused_parameters = False  # a missing gradient counts as zeros

    @staticmethod
    def check(ddp: Any) -> None:
        if ddp._comm_hooks or ddp._delay_all_reduce_params or ddp.mixed_precision:
            raise ValueError("DGC takes the place of a communication hook, and this DDP has one.")

    @classmethod
    def of(cls, ddp: Any) -> "Reducer":
        if not isinstance(ddp.reducer, cls):
            ddp.reducer = cls(ddp)
        return ddp.reducer

    def add(self, optimizer: Registered) -> None:
        self._optimizers.append(optimizer)
        self._expect(last_pass=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_forward(self) -> None:
        pass

    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        """DDP calls this after each forward pass outside `no_sync`."""
        if self._unchecked:
            self._check_coverage()
        self._expect(last_pass=True)

    def _expect(self, *, last_pass: bool) -> None:
        self._is_last_pass = last_pass
        # Ranks may reach two optimizers' gradients in different orders, so those wait for the end.
        overlaps = last_pass and len(self._optimizers) == 1
        for optimizer in self._optimizers:
            optimizer.follow_passes(self._after_pass, overlaps=overlaps)

    def _after_pass(self) -> None:
        if self._is_last_pass:
            self._expect(last_pass=False)
            for optimizer in self._optimizers:
                optimizer.after_last_pass()

    def _check_coverage(self) -> None:
        covered = {p for optimizer in self._optimizers for p in parameters_of(optimizer)}
        for name, parameter in self._unchecked.items():
            if parameter.requires_grad and parameter not in covered and name not in self._ignored:
                raise ValueError(
                    f"Nothing would average the gradient of {name}. Register its optimizer too, or "
                    "freeze it with requires_grad_(False)."
                )
        self._unchecked = {}


def adopt_later(model: nn.Module, optimizer: Registered) -> None:
    """Finds the DDP that a trainer puts around the model, at its first forward pass."""

    def adopt(*_: object) -> None:
        if (ddp := DistributedDataParallel._get_active_ddp_module()) is not None:
            handle.remove()
            Reducer.of(ddp).add(optimizer)

    handle = model.register_forward_pre_hook(adopt)


@cache
def _subclass(cls: type[Optimizer]) -> type:
    return type(cls.__name__, (Registered, cls), {"__module__": cls.__module__})


@cache
def _edits_by_unscaling() -> int:
    """By how much GradScaler raises a gradient's version, which depends on torch's."""
    gradient = torch.ones(1)
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], torch.zeros(1), torch.ones(1))
    return gradient._version
