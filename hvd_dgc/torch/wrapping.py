"""`DistributedOptimizer`."""

from collections.abc import Iterable
from typing import Any

import horovod.torch as hvd
from torch import Tensor
from torch.optim import Optimizer

from hvd_dgc import checks
from hvd_dgc._torch.distributed import DGCOptimizer
from hvd_dgc._torch.sync import SyncOptimizer
from hvd_dgc.compressor import DGC
from hvd_dgc.exchange import TwoLevel
from hvd_dgc.roles import OnlyWorkers
from hvd_dgc.sync import Sync, check_arguments
from hvd_dgc.topology import Hosts
from hvd_dgc.torch.communicator import HorovodCommunicator, TorchCourier


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = hvd.Compression.none,
    backward_passes_per_step: int = 1,
    op: int = hvd.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    sync: Sync | None = None,
) -> Any:
    """Horovod's `DistributedOptimizer`, which also takes `compression=DGC(...)` and `sync`.

    With DGC, sparse gradients are always made dense, as `sparse_as_dense=True` asks: they are
    added to a dense residual, and only its largest values travel.
    """
    if compression is DGC:
        raise TypeError("Pass an instance: compression=DGC().")
    if sync is not None:
        check_arguments(hvd, locals())
        checks.whole_number("backward_passes_per_step", backward_passes_per_step, least=1)
        dgc = compression if isinstance(compression, DGC) else None
        transports = TorchCourier(), HorovodCommunicator(lambda: process_set)
        return SyncOptimizer(optimizer, sync, dgc, *transports, named_parameters)
    if not isinstance(compression, DGC):
        dense = hvd.DistributedOptimizer(
            optimizer,
            named_parameters,
            compression,
            backward_passes_per_step,
            op,
            gradient_predivide_factor,
            num_groups,
            groups,
            sparse_as_dense,
            process_set,
        )
        _accept_set_to_none(type(dense))
        _give_roles(dense, HorovodCommunicator(lambda: process_set))
        return dense

    if num_groups or groups:
        raise ValueError("DGC sends one message a step, so groups and num_groups do not apply.")
    factor = checks.predivide_factor(hvd, op, gradient_predivide_factor)
    two_level = None
    if hosts := Hosts.find(hvd, process_set, compression.hierarchical):
        levels = HorovodCommunicator(hosts.own, factor), HorovodCommunicator(hosts.across)
        two_level = TwoLevel(*levels, hosts.seat)
    return DGCOptimizer(
        optimizer,
        compression,
        HorovodCommunicator(lambda: process_set, factor),
        named_parameters,
        backward_passes_per_step=backward_passes_per_step,
        two_level=two_level,
        sums=op == hvd.Sum,
    )


def _accept_set_to_none(cls: Any) -> None:
    """Horovod makes a class for each optimizer, whose `zero_grad` predates that argument."""
    checked_zero_grad = cls.zero_grad

    def zero_grad(self: Any, set_to_none: bool = True) -> None:
        if self._handles:
            checked_zero_grad(self)  # raises, since allreduces are under way
        super(cls, self).zero_grad(set_to_none)

    cls.zero_grad = zero_grad


def _give_roles(optimizer: Any, communicator: HorovodCommunicator) -> None:
    optimizer._communicator = communicator
    for name, member in vars(OnlyWorkers).items():
        if not name.startswith("_"):
            setattr(type(optimizer), name, member)
