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


class TwoLevel:
    """Makes each host one worker. Its ranks must have averaged their gradients among themselves.

    They then all compress the same gradient. The first speaks for the host, and passes on what
    it receives.
    """

    def __init__(self, host: Any, leaders: Communicator, rank: int, size: int) -> None:
        self.host, self._leaders = host, leaders
        self.rank, self.size = rank, size

    def allgather(self, array: Array, name: str) -> Pending:
        return self._through_leader(self._leaders.allgather, array, name, copies=self.size)

    def alltoall(self, array: Array, name: str) -> Pending:
        return self._through_leader(self._leaders.alltoall, array, name)

    def allreduce(self, array: Array, name: str) -> Pending:
        return self._through_leader(self._leaders.allreduce, array, name)

    def _through_leader(
        self, collective: Callable[[Array, str], Pending], array: Array, name: str, copies: int = 1
    ) -> Pending:
        """The result is `copies` times as long as `array`."""
        if self.host.rank:
            return lambda: self.host.from_first(array, copies, f"{name}.host")
        result = collective(array, name)
        return lambda: self.host.from_first(result(), 1, f"{name}.host")
