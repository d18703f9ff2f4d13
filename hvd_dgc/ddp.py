"""DGC for `DistributedDataParallel`, with no Horovod."""

import os
import socket
import sys
from functools import cache, partial
from os import PathLike
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvd_dgc._torch import checkpoints
from hvd_dgc._torch.distributed import Compressing, method_of
from hvd_dgc._torch.names import parameters_of
from hvd_dgc._torch.process_group import ProcessGroupCommunicator, ProcessGroupCourier
from hvd_dgc._torch.state_dicts import KEY, StateDict
from hvd_dgc.compressor import DGC
from hvd_dgc.exchange import TwoLevel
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
        _Reducer.check(ddp)
    method, state = method_of(optimizer), optimizer.state_dict() if optimizer.state else {}
    for settings in optimizer.param_groups:
        method.check(settings)
    two_level = _two_level(group, dgc.hierarchical)

    optimizer.__class__ = _registered(type(optimizer))  # type: ignore[arg-type]
    assert isinstance(optimizer, _Registered)
    optimizer._patch_step_function()  # makes it call the step hooks
    if vars(optimizer).pop("step", None):
        # That was a scheduler's wrapper around the old step, and it warns if it finds none.
        vars(optimizer)["step"] = marked = partial(type(optimizer).step, optimizer)
        vars(marked)["_wrapped_by_lr_sched"] = True
    communicator = ProcessGroupCommunicator(group)
    optimizer.start(method, dgc, communicator, model.named_parameters(), state, two_level=two_level)
    optimizer.set_backward_passes_per_step(sys.maxsize)
    if ddp is not None:
        _Reducer.of(ddp).optimizers.append(optimizer)
    else:
        _adopt_later(model, optimizer)


def save_checkpoint(path: str | PathLike[str], model: nn.Module, optimizer: Optimizer) -> None:
    """Saves every rank's model and optimizer to one file on rank 0. Call it on all ranks."""
    checkpoints.save(path, _unwrapped(model), optimizer, ProcessGroupCourier())


def load_checkpoint(path: str | PathLike[str], model: nn.Module, optimizer: Optimizer) -> None:
    """Loads what any `save_checkpoint` wrote, at any number of ranks. Call it on all ranks."""
    checkpoints.load(path, _unwrapped(model), optimizer, ProcessGroupCourier())


class _Registered(Compressing):
    """A DDP script clips without calling `synchronize`, and preparing for that costs a pass.

    So it is done once a script has been seen to change `.grad` between backward and step. Before
    the first sparse step there is nothing to prepare.
    """

    _edits_gradients = False
    _versions: list[int] | None = None

    def expect_last_pass(self) -> None:
        self._window.passes_per_step, self._window.after_last_pass = 1, self._after_last_pass

    def state_dict(self) -> StateDict:
        state_dict = super().state_dict()
        state_dict[KEY]["edits_gradients"] = self._edits_gradients
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        self._edits_gradients = state_dict.get(KEY, {}).get("edits_gradients", False)

    def _after_last_pass(self) -> None:
        self._window.passes_per_step = sys.maxsize
        if self._edits_gradients:
            self.synchronize()
        else:
            self._versions = self._gradient_versions()

    def _before_step(self) -> None:
        self._opt_called = True
        if self._versions is not None:
            self._edits_gradients = self._gradient_versions() != self._versions
            self._versions = None

    def _gradient_versions(self) -> list[int]:
        return [p.grad._version for p in parameters_of(self) if p.grad is not None]


@cache
def _registered(cls: type) -> type:
    return type(cls.__name__, (_Registered, cls), {"__module__": cls.__module__})


class _Reducer:
    """Stands in for DDP's, which would copy every gradient into a bucket and back."""

    def __init__(self, ddp: Any) -> None:
        self.check(ddp)
        self.optimizers: list[_Registered] = []
        self._own, self._unchecked = ddp.reducer, dict(ddp.module.named_parameters())
        self._ignored = ddp.parameters_to_ignore
        ddp._remove_autograd_hooks()
        ddp.static_graph = ddp.find_unused_parameters = False  # a missing gradient counts as zeros

    @staticmethod
    def check(ddp: Any) -> None:
        if ddp._comm_hooks or ddp._delay_all_reduce_params or ddp.mixed_precision:
            raise ValueError("DGC takes the place of a communication hook, and this DDP has one.")

    @classmethod
    def of(cls, ddp: Any) -> "_Reducer":
        if not isinstance(ddp.reducer, cls):
            ddp.reducer = cls(ddp)
        return ddp.reducer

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
        for optimizer in self.optimizers:
            optimizer.expect_last_pass()

    def _check_coverage(self) -> None:
        covered = {p for optimizer in self.optimizers for p in parameters_of(optimizer)}
        for name, parameter in self._unchecked.items():
            if parameter.requires_grad and parameter not in covered and name not in self._ignored:
                raise ValueError(
                    f"Nothing would average the gradient of {name}. Register its optimizer too, or "
                    "freeze it with requires_grad_(False)."
                )
        self._unchecked = {}


def _adopt_later(model: nn.Module, optimizer: _Registered) -> None:
    def adopt(*_: object) -> None:
        if (ddp := DistributedDataParallel._get_active_ddp_module()) is not None:
            handle.remove()
            _Reducer.of(ddp).optimizers.append(optimizer)

    handle = model.register_forward_pre_hook(adopt)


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
    leaders = dist.new_group([ranks[0] for ranks in hosts])
    index = next(index for index, ranks in enumerate(hosts) if dist.get_rank() in ranks)
    return TwoLevel(
        ProcessGroupCommunicator(host), ProcessGroupCommunicator(leaders), index, len(hosts)
    )


def _unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model
