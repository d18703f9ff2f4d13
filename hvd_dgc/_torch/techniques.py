"""Torch's own features, switched on in place. Names, copies and pickles of a model keep working."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint


def autocast(model: nn.Module, device: str) -> None:
    model.forward = partial(_autocast, device, model.forward)


def recompute(module: nn.Module) -> None:
    if type(module).forward is nn.Module.forward:  # a list or dict of modules is never called
        for child in module.children():
            recompute(child)
    else:
        module.forward = partial(_recompute, module, module.forward)


def compile_whole(model: nn.Module) -> None:
    # The compiler starts at no frame of torch's own, so a Sequential needs one of ours around it.
    model.forward = partial(_compiled, model.forward)
    model.compile()


def forbid_inplace(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).get("inplace"):
            vars(module)["inplace"] = False


def fuse(optimizer: Optimizer) -> None:
    option = next((name for name in ("fused", "foreach") if name in optimizer.defaults), None)
    if option is None:
        kind = type(optimizer).__name__
        raise ValueError(
            f"fuse_all_optimizer_ops does not work with {kind}, which has no fused form."
        )
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update({"foreach": None, option: True})
    optimizer.load_state_dict(optimizer.state_dict())  # moves step counts to where fused ones lie


def describe(model: nn.Module) -> str:
    """The model as torch prints it, and what has been done to its modules' `forward`."""
    notes = [str(model)]
    for name, module in model.named_modules():
        forward = module.forward
        while isinstance(forward, partial) and forward.func in (_autocast, _compiled, _recompute):
            notes.append(f"{forward.func.__name__[1:]}: {name or 'the model'}")
            forward = forward.args[-1]
    return "\n".join(notes)


def _autocast(device: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, torch.float16):
        outputs = forward(*args, **kwargs)
    # The loss is computed outside, and needs the range.
    return tree_map_only(Tensor, lambda x: x.float() if x.dtype is torch.float16 else x, outputs)


def _compiled(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _recompute(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(inner, _NormBase) for inner in module.modules()):
        return _recompute_with_statistics(module, forward, *args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


@torch.compiler.disable  # the compiler takes no such context
def _recompute_with_statistics(
    module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    def contexts() -> tuple[Any, Any]:
        return nullcontext(), sparing_statistics(module)

    return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)


@contextmanager
def sparing_statistics(module: nn.Module) -> Iterator[None]:
    """Keeps an extra forward pass out of the running statistics."""
    kept = {norm: norm._buffers for norm in module.modules() if isinstance(norm, _NormBase)}
    for norm, buffers in kept.items():
        vars(norm)["_buffers"] = tree_map_only(Tensor, Tensor.clone, buffers)
    try:
        yield
    finally:
        for norm, buffers in kept.items():
            vars(norm)["_buffers"] = buffers
