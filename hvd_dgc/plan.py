"""Plans: the kernel calls and collectives of a step in one stage of the schedule.

A plan is a pure function of its arguments, so all ranks make matching ones. Running it never
looks at a value, so TensorFlow can trace it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

from hvd_dgc.exchange import Array, Communicator, Kernels, Message, Pending, Seat
from hvd_dgc.layout import (
    WORD,
    Layout,
    TensorSpec,
    fingerprint,
    gathered_bytes,
    in_payload,
    in_sums,
)
from hvd_dgc.native.abi import BUCKETS, HEADER_BYTES, TILE, Head, Route, Row
from hvd_dgc.rules import Rule
from hvd_dgc.schedule import values_to_send
from hvd_dgc.version import __version__

MAX_COLLECTIVE_SIZE = 2**31 - 1  # Horovod counts a collective's values in a signed int.


class Plan(ABC):
    """`layouts[0]` reads the gradients, and `layouts[-1]` updates the weights.

    It covers the tensors of the seat's shard, which on one level are all.
    """

    layouts: tuple[Layout, ...]
    averaged = False  # the gradients must be averaged before the step, as without compression
    is_one_allgather = False

    def __init__(
        self, rule: Rule, tensors: Sequence[TensorSpec], sparsity: float, seat: Seat
    ) -> None:
        self.sparsity, self.workers = sparsity, seat.workers
        self.dense_bytes = sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)
        rows = _whole_rows(rule, tensors, sparsity)
        self._rows = [row for row in rows if tensors[row.tensor].shard == seat.shard]
        sketches = 0 if self.averaged else 1 + max((row.sketch for row in rows), default=0)
        self._preamble = HEADER_BYTES + (0 if seat.shard else 2 * BUCKETS * sketches)
        shapes = [(tensor.shape, tensor.shard) for tensor in tensors]
        self._head = Head(
            tensors=len(tensors),
            workers=self.workers
            if self.workers > 1
            else 0,  # one rank's payloads may be joined freely
            adam=rule.adam,
            adaptive=rule.adaptive,
            settings=1 + max((tensor.settings for tensor in tensors), default=0),
            sketches=sketches,
            shard=seat.shard,
            fingerprint=fingerprint(__version__, rule.name, shapes, rows),
        )

    @property
    @abstractmethod
    def message_bytes(self) -> int:
        """What a rank hands to the collectives."""

    @property
    @abstractmethod
    def received_bytes(self) -> float:
        """What a rank gets from the others, which is also what it sends to them."""

    @property
    @abstractmethod
    def collective(self) -> str:
        """The one by which most of the model travels."""

    @abstractmethod
    def exchange(
        self, message: Message, kernels: Kernels, communicator: Communicator, channel: str
    ) -> Message:
        """Turns what the first layout wrote into what the last one reads."""

    def run(self, kernels: Kernels, communicator: Communicator, channel: str) -> None:
        message = kernels.compress(self.layouts[0])
        kernels.apply(self.layouts[-1], self.exchange(message, kernels, communicator, channel))

    def check_limits(self) -> None:
        first, last = self.layouts[0].head, self.layouts[-1].head
        gathered = self.workers * last.payload_bytes // WORD
        largest = max(gathered, first.payload_bytes // WORD, last.sum32_size, last.sum64_size)
        if largest > MAX_COLLECTIVE_SIZE:
            raise ValueError(
                f"At sparsity {self.sparsity:g}, a step of {self.workers} workers needs a "
                f"collective of {largest:,} values, and Horovod's limit is 2**31 - 1. Start at a "
                "higher sparsity."
            )

    def _layout(
        self, rows: Sequence[Row], payload_bytes: int, summed: Sequence[Row] = (), **head: int
    ) -> Layout:
        summed, sum32_size, sum64_size = in_sums(summed)
        sizes = {"payload_bytes": payload_bytes, "sum32_size": sum32_size, "sum64_size": sum64_size}
        return Layout(
            self._head._replace(rows=len(rows) + len(summed), **sizes, **head), (*rows, *summed)
        )

    def _start_sums(
        self, message: Message, communicator: Communicator, channel: str
    ) -> Callable[[], list[object]]:
        def start(array: Array, size: int, name: str) -> Pending:
            return communicator.allreduce(array, f"{channel}.{name}") if size else lambda: array

        head = self.layouts[0].head
        sum32 = start(message.sum32, head.sum32_size, "sum32")
        sum64 = start(message.sum64, head.sum64_size, "sum64")
        return lambda: [sum32(), sum64()]


class GatherPlan(Plan):
    """Every rank gets every payload. Tensors for which that would cost more go by allreduce."""

    def __init__(
        self, rule: Rule, tensors: Sequence[TensorSpec], sparsity: float, seat: Seat
    ) -> None:
        super().__init__(rule, tensors, sparsity, seat)
        self.layouts = (self._lay_out(),)
        self.is_one_allgather = not self.layouts[0].summed_bytes

    @cached_property
    def collective(self) -> str:
        rows = self.layouts[0].rows
        gathered = sum(row.size for row in rows if row.route in (Route.EXACT, Route.ROUNDED))
        return "allgather" if 2 * gathered > sum(row.size for row in rows) else "allreduce"

    @property
    def message_bytes(self) -> int:
        return self.layouts[0].head.payload_bytes + self.layouts[0].summed_bytes

    @property
    def received_bytes(self) -> float:
        layout, others = self.layouts[0], self.workers - 1
        return others * (layout.head.payload_bytes + 2 * layout.summed_bytes / self.workers)

    def exchange(
        self, message: Message, kernels: Kernels, communicator: Communicator, channel: str
    ) -> Message:
        return self.gather(message, communicator, channel)

    def gather(self, message: Message, communicator: Communicator, channel: str) -> Message:
        # A repeated name hits Horovod's cache, and collectives started together share a cycle.
        payloads = communicator.allgather(message.payload, channel)
        sums = self._start_sums(message, communicator, channel)
        return Message(payloads(), *sums())

    def _lay_out(self) -> Layout:
        gathered = (row for row in self._rows if not self._allreduce_is_cheaper(row))
        summed = [row for row in self._rows if self._allreduce_is_cheaper(row)]
        return self._layout(*in_payload(gathered, self._preamble), summed)

    def _allreduce_is_cheaper(self, row: Row) -> bool:
        """A rank sends N - 1 payloads in an allgather, and 2 (N - 1) / N tensors in an allreduce.

        A large tensor goes there on a tie too, to keep the gathered buffer small.
        """
        dense_bytes = row.size * row.dtype.state.itemsize
        margin = 0 if row.size > TILE else WORD * WORD  # no second collective for a few bytes
        return self.workers > 1 and gathered_bytes(row) * self.workers >= 2 * dense_bytes + margin


class DensePlan(GatherPlan):
    """The front end averages the gradients. The payload is a header, which the ranks compare."""

    averaged = True

    def _lay_out(self) -> Layout:
        return self._layout(
            [row._replace(route=Route.AVERAGED) for row in self._rows], self._preamble
        )


def _whole_rows(rule: Rule, tensors: Sequence[TensorSpec], sparsity: float) -> list[Row]:
    rows, sketches = [], 0
    for index, tensor in enumerate(tensors):
        k = values_to_send(tensor.size, sparsity) if sparsity and tensor.compressed else 0
        has_sketch = k > 0 and rule.sketches_each_tensor
        sketches += has_sketch
        rows.append(
            Row(
                tensor=index,
                size=tensor.size,
                whole=tensor.size,
                k=k,
                dtype=tensor.dtype,
                route=Route.ROUNDED if sparsity and tensor.rounded else Route.EXACT,
                overshoot=rule.overshoot if k else 0,
                settings=tensor.settings,
                note=tensor.note,
                sketch=sketches * has_sketch,
            )
        )
    return rows
