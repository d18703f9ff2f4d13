"""DGC for `DistributedDataParallel`, with no Horovod."""

import os
import socket
from os import PathLike
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvd_dgc._torch import checkpoints
from hvd_dgc._torch.distributed import method_of
from hvd_dgc._torch.names import parameters_of
from hvd_dgc._torch.process_group import ProcessGroupCommunicator, ProcessGroupCourier
from hvd_dgc._torch.reducer import Reducer, Registered, adopt_later
from hvd_dgc.compressor import DGC
from hvd_dgc.exchange import Seat, TwoLevel
from hvd_dgc.topology import two_levels_work

__all__ = ["load_checkpoint", "register", "save_checkpoint"]


def register(ddp_model: nn.Module, optimizer: Optimizer, dgc: DGC) -> None:
    """Makes a DDP script train with DGC. It changes the model and the optimizer in place.

    Call it on all ranks, before loading the optimizer's state. `ddp_model` may also be a model
    that a trainer is yet to wrap in DDP over all ranks.
    """
    if not isinstance(dgc, DGC):
        raise TypeError(f"Pass an instance, such as DGC(), not {dgc!r}.")
    if not dist.is_initialized():
        raise RuntimeError("Start torch.distributed first, as torchrun's scripts do.")
    ddp = next((m for m in ddp_model.modules() if isinstance(m, DistributedDataParallel)), None)
    model = ddp_model if ddp is None else ddp.module
    group = None if ddp is None else ddp.process_group
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner  # Lightning and Accelerate wrap it
    if not set(model.parameters()).issuperset(parameters_of(optimizer)):
        raise ValueError("The optimizer has parameters that are not in the model.")
    if ddp is not None:
        Reducer.check(ddp)
    method, state = method_of(optimizer), optimizer.state_dict() if optimizer.state else {}
    for settings in optimizer.param_groups:
        method.check(settings)
    two_level = _two_level(group, dgc.hierarchical)

    registered = Registered.made_of(optimizer)
    communicator = ProcessGroupCommunicator(group)
    registered.start(
        method, dgc, communicator, model.named_parameters(), state, two_level=two_level
    )
    if ddp is None:
        adopt_later(model, registered)
    else:
        Reducer.of(ddp).add(registered)


def save_checkpoint(path: str | PathLike[str], model: nn.Module, optimizer: Optimizer) -> None:
    """Saves every rank's model and optimizer to one file on rank 0. Call it on all ranks."""
    checkpoints.save(path, _unwrapped(model), optimizer, ProcessGroupCourier())


def load_checkpoint(path: str | PathLike[str], model: nn.Module, optimizer: Optimizer) -> None:
    """Loads what any `save_checkpoint` wrote, at any number of ranks. Call it on all ranks."""
    checkpoints.load(path, _unwrapped(model), optimizer, ProcessGroupCourier())


def _two_level(group: Any, hierarchical: bool | str) -> TwoLevel | None:
    if not hierarchical:
        return None
    names: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(names, (socket.gethostname(), os.environ.get("GROUP_RANK")), group)
    hosts = [[r for r, name in enumerate(names) if name == host] for host in dict.fromkeys(names)]
    if len(hosts) in (1, len(names)):
        return None
    obstacles = {
        "it needs the default process group": len(names) != dist.get_world_size(),
        "the hosts have different numbers of ranks": len(set(map(len, hosts))) > 1,
    }
    if not two_levels_work(obstacles, hierarchical):
        return None
    host, _ = dist.new_subgroups_by_enumeration(hosts)
    across, _ = dist.new_subgroups_by_enumeration(list(zip(*hosts, strict=True)))
    inside, between = ProcessGroupCommunicator(host), ProcessGroupCommunicator(across)
    return TwoLevel(inside, between, Seat(between.rank, between.size, inside.rank, inside.size))


def _unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model
