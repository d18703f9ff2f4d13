"""Horovod's functions, extended to DGC, bfloat16 and channels-last."""

from collections.abc import Iterable, Mapping
from typing import Any

import horovod.torch as hvd
import torch
from torch import Tensor
from torch.optim import Optimizer

from hvd_dgc.compressor import DGC
from hvd_dgc.torch.communicator import HorovodCommunicator, as_words


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = hvd.Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: hvd.ProcessSet = hvd.global_process_set,
) -> Any:
    """Horovod's `allreduce`. With DGC, what is not sent waits for the next call of that name."""
    if not isinstance(compression, DGC):
        return hvd.allreduce(
            tensor, average, name, compression, op, prescale_factor, postscale_factor, process_set
        )
    op = hvd.mpi_ops.handle_average_backwards_compatibility(op, average)
    if op not in (hvd.Average, hvd.Sum):
        raise ValueError("DGC supports op=Average and op=Sum only.")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError("An allreduce with DGC has no gradient. Detach the tensor.")
    communicator = HorovodCommunicator(lambda: process_set)
    scaled = tensor if prescale_factor == 1 else tensor * prescale_factor
    message, context = compression.named(tensor, name).prepare(scaled, communicator.size)
    mean = context.mean_of(context.plan.gather(message, communicator, f"dgc.named.{name}"))
    factor = postscale_factor * (communicator.size if op == hvd.Sum else 1)
    return mean if factor == 1 else mean.mul_(factor)


def broadcast_parameters(params: Mapping[str, Tensor] | Iterable[Any], root_rank: int) -> None:
    """Broadcasts a state dict, named parameters or parameters, in place."""
    entries = sorted(params.items()) if isinstance(params, Mapping) else params
    named = (entry if isinstance(entry, tuple) else (None, entry) for entry in entries)
    hvd.broadcast_parameters([(name, as_words(x)) for name, x in named if x.numel()], root_rank)


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Broadcasts an optimizer's state. Under DGC, each rank keeps its own residual."""
    if hasattr(optimizer, "broadcast_state"):
        optimizer.broadcast_state(root_rank)
    else:
        hvd.broadcast_optimizer_state(optimizer, root_rank, model)
