"""How a step's message reaches the other ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from hvd_dgc.plan import Plan

Array = Any  # a tensor of the front end's framework
Pending = Callable[[], Array]


class Communicator(Protocol):
    """Collectives among the workers. Each starts at once, and returns a function that waits."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def allgather(self, array: Array, name: str) -> Pending: ...

    def allreduce(self, array: Array, name: str) -> Pending:
        """Sums, and may overwrite `array`."""


class Message(NamedTuple):
    """The payload is for allgather, and the sums are for allreduce."""

    payload: Array
    sum32: Array
    sum64: Array


def exchange(message: Message, plan: Plan, communicator: Communicator, channel: str) -> Message:
    """Returns all ranks' payloads in rank order, and the totals of their sums."""

    def start_sum(array: Array, size: int, name: str) -> Pending:
        return communicator.allreduce(array, f"{channel}.{name}") if size else lambda: array

    # Repeated names hit Horovod's response cache, and collectives started together share a cycle.
    payloads = communicator.allgather(message.payload, channel)
    sum32 = start_sum(message.sum32, plan.head.sum32_size, "sum32")
    sum64 = start_sum(message.sum64, plan.head.sum64_size, "sum64")
    return Message(payloads(), sum32(), sum64())
