"""The two things that a front end supplies to a step: kernels and collectives."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from hvd_dgc.layout import Layout

Array = Any  # a one-dimensional tensor of the front end's framework
Pending = Callable[[], Array]


class Message(NamedTuple):
    """The payload is for allgather or alltoall, and the sums are for allreduce."""

    payload: Array
    sum32: Array
    sum64: Array


class Kernels(Protocol):
    """The kernels, bound to this step's tensors and settings."""

    def compress(self, layout: Layout) -> Message: ...

    def apply(self, layout: Layout, received: Message | None) -> None: ...

    def join(self, first: Array, second: Array) -> Array: ...


class Communicator(Protocol):
    """Collectives among the workers. Each starts at once, and returns a function that waits."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def allgather(self, array: Array, name: str) -> Pending:
        """Joins all ranks' arrays in rank order."""

    def alltoall(self, array: Array, name: str) -> Pending:
        """Cuts each array into `size` equal parts, and joins this rank's part of all."""

    def allreduce(self, array: Array, name: str) -> Pending:
        """Sums, and may overwrite `array`."""


class Seat(NamedTuple):
    """Where a rank sits. On two levels a worker is a host, whose ranks have a shard each."""

    worker: int = 0
    workers: int = 1
    shard: int = 0
    shards: int = 1


class TwoLevel:
    """A communicator among the ranks that have the same shard, one on each host.

    `host` is the communicator of this rank's host. Its `join_shards` is an allgather of arrays
    whose lengths differ, and are known to all.
    """

    def __init__(self, host: Any, across: Communicator, seat: Seat) -> None:
        self.host, self.seat = host, seat
        self.rank, self.size = seat.worker, seat.workers
        self.allgather, self.alltoall = across.allgather, across.alltoall
        self.allreduce = across.allreduce


def seat_in(communicator: Communicator) -> Seat:
    if isinstance(communicator, TwoLevel):
        return communicator.seat
    return Seat(communicator.rank, communicator.size)
