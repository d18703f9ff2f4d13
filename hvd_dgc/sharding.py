"""Two levels: a host's ranks average their gradients, and each exchanges one shard of the model.

A shard is a set of whole tensors, so a host selects what a single worker would.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import cast

from hvd_dgc.exchange import Communicator, Kernels, Message, Seat, TwoLevel
from hvd_dgc.layout import WORD, Layout, TensorSpec
from hvd_dgc.native.abi import DType, Route, Row
from hvd_dgc.plan import Plan
from hvd_dgc.rules import Rule


def deal(sizes: Iterable[int], shards: int) -> list[int]:
    """The shard of each of an optimizer's parameters, frozen ones too.

    It depends only on the parameters before it, so none moves away from its residual when
    parameters are added or frozen.
    """
    loads, dealt = [0] * shards, []
    for size in sizes:
        dealt.append(lightest := loads.index(min(loads)))
        loads[lightest] += size
    return dealt


class ShardedPlan(Plan):
    """One plan of the given kind for each shard. A rank runs its own, and applies them all.

    Its bytes are those that the whole host trades with the other hosts.
    """

    def __init__(
        self,
        kind: type[Plan],
        rule: Rule,
        tensors: Sequence[TensorSpec],
        sparsity: float,
        seat: Seat,
    ) -> None:
        self.averaged = kind.averaged
        super().__init__(rule, tensors, sparsity, seat)
        self._plans = [
            kind(rule, tensors, sparsity, seat._replace(shard=shard))
            for shard in range(seat.shards)
        ]
        self._own = self._plans[seat.shard]
        self._results = [plan.layouts[-1] for plan in self._plans]
        self.layouts = (self._reading(), *self._own.layouts[1:-1], self._updating())

    @property
    def message_bytes(self) -> int:
        return sum(plan.message_bytes for plan in self._plans)

    @property
    def received_bytes(self) -> float:
        return sum(plan.received_bytes for plan in self._plans)

    @property
    def collective(self) -> str:
        name = max(self._plans, key=lambda plan: plan.message_bytes).collective
        return name if self.averaged else f"two-level {name}"

    def exchange(
        self, message: Message, kernels: Kernels, communicator: Communicator, channel: str
    ) -> Message:
        host = cast(TwoLevel, communicator).host
        received = self._own.exchange(message, kernels, communicator, channel)
        heads = [layout.head for layout in self._results]
        lengths = [
            (self.workers * head.payload_bytes // WORD, head.sum32_size, head.sum64_size)
            for head in heads
        ]
        waits = {
            part: host.join_shards(getattr(received, part), sizes, f"{channel}.shards.{part}")
            for part, sizes in zip(Message._fields, zip(*lengths, strict=True), strict=True)
            if any(sizes)
        }
        return received._replace(**{part: wait() for part, wait in waits.items()})

    def _reading(self) -> Layout:
        """Other shards keep their cuts and order, so that all ranks find the very same norms."""
        rows = tuple(
            row if plan is self._own else row._replace(route=Route.WATCHED)
            for plan in self._plans
            for row in plan.layouts[0].rows
        )
        return Layout(self._own.layouts[0].head._replace(rows=len(rows)), rows)

    def _updating(self) -> Layout:
        rows: list[Row] = []
        summed = {DType.float32: 0, DType.float64: 0}
        for shard, layout in enumerate(self._results):
            for row in layout.rows:
                state = row.dtype.state
                shift = summed[state] * state.itemsize if row.route is Route.SUMMED else 0
                rows.append(row._replace(shard=shard, values_at=row.values_at + shift))
            summed[DType.float32] += layout.head.sum32_size
            summed[DType.float64] += layout.head.sum64_size
        starts = (0, *accumulate(layout.head.payload_bytes for layout in self._results))
        head = self._head._replace(
            rows=len(rows),
            shards=len(self._results),
            payload_bytes=starts[-1],
            sum32_size=summed[DType.float32],
            sum64_size=summed[DType.float64],
        )
        return Layout(head, tuple(rows), starts[:-1])
