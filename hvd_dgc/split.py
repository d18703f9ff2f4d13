"""The exchange for many workers, whose traffic does not grow with their number.

As in Ok-Topk (Li and Hoefler, 2022), each rank owns a range of the model. It receives all ranks'
entries in that range, adds them to its own residual, selects there again and shares the result.
What the second selection leaves is thus ordinary residual, and needs no state of its own.
"""

from collections.abc import Iterable, Sequence
from math import ceil

from hvd_dgc.exchange import Communicator, Kernels, Message, Seat
from hvd_dgc.layout import WORD, Layout, TensorSpec, gathered_bytes, in_payload
from hvd_dgc.native.abi import Route, Row
from hvd_dgc.plan import Plan
from hvd_dgc.rules import Rule
from hvd_dgc.schedule import values_to_send

# The second selection takes this many times k. Accuracy follows the number of weights that a step
# updates, so bytes do more good here than in the first.
SECOND_SELECTION = 6
# All first selections together take at most this many times the second. More would only queue up at
# the owner, with their momentum masked already, which costs accuracy.
OVERSUPPLY = 5
# Percent. A value that has waited twice is likely to go on growing, so some of that is sent ahead.
OVERSHOOT = 60


class SplitPlan(Plan):
    collective = "split"

    def __init__(
        self, rule: Rule, tensors: Sequence[TensorSpec], sparsity: float, seat: Seat
    ) -> None:
        super().__init__(rule, tensors, sparsity, seat)
        # A dense tensor's trust ratio needs all of it in one row.
        cuttable = {
            row for row in self._rows if row.route is Route.ROUNDED and (row.k or not rule.adaptive)
        }
        summed = [row for row in self._rows if row not in cuttable]
        sparse, dense = (
            self._cut(sorted(row for row in cuttable if bool(row.k) is kind))
            for kind in (True, False)
        )
        ranges = [some + others for some, others in zip(sparse, dense, strict=True)]
        selected = [[row._replace(k=self._first_k(row)) for row in rows] for rows in ranges]
        block = max(WORD, *(sum(map(gathered_bytes, rows)) for rows in selected))
        outgoing = [
            row
            for owner, rows in enumerate(selected)
            for row in in_payload(rows, self._preamble + owner * block)[0]
        ]
        selected_again = [in_payload(map(_selected_again, rows), self._preamble) for rows in ranges]
        result_bytes = max(end for _, end in selected_again)
        results = [
            row._replace(sender=owner)
            for owner, (rows, _) in enumerate(selected_again)
            for row in rows
        ]
        self.layouts = (
            self._layout(outgoing, self._preamble + seat.workers * block, summed),
            self._relay(in_payload(selected[seat.worker], 0)[0], block),
            self._relay(selected_again[seat.worker][0], result_bytes),
            self._layout(results, result_bytes, summed),
        )

    @property
    def message_bytes(self) -> int:
        first, _, second, _ = self.layouts
        return (
            first.head.payload_bytes
            - self._preamble
            + second.head.payload_bytes
            + first.summed_bytes
        )

    @property
    def received_bytes(self) -> float:
        first, blocks, second, _ = self.layouts
        each = blocks.head.payload_bytes + second.head.payload_bytes
        return (self.workers - 1) * (each + 2 * first.summed_bytes / self.workers)

    def exchange(
        self, message: Message, kernels: Kernels, communicator: Communicator, channel: str
    ) -> Message:
        _, add, select_again, _ = self.layouts
        preamble = self._preamble // WORD
        blocks = communicator.alltoall(message.payload[preamble:], channel)
        sums = self._start_sums(message, communicator, channel)
        kernels.apply(add, message._replace(payload=blocks()))
        result = kernels.join(
            message.payload[:preamble], kernels.compress(select_again).payload[preamble:]
        )
        return Message(communicator.allgather(result, f"{channel}.results")(), *sums())

    def _first_k(self, row: Row) -> int:
        second = SECOND_SELECTION * row.k
        return row.k if second >= row.size else min(row.k, ceil(OVERSUPPLY * second / self.workers))

    def _cut(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Lays the rows end to end, and cuts them into one equal range for each rank."""
        ranges: list[list[Row]] = [[] for _ in range(self.workers)]
        length = ceil(sum(row.size for row in rows) / self.workers)
        position = 0
        for row in rows:
            first = 0
            while first < row.whole:
                owner, used = divmod(position, length)
                size = min(row.whole - first, length - used)
                k = row.k and values_to_send(size, self.sparsity)
                ranges[owner].append(row._replace(first=first, size=size, k=k))
                first, position = first + size, position + size
        return ranges

    def _relay(self, rows: Iterable[Row], payload_bytes: int) -> Layout:
        rows = [row._replace(dtype=row.dtype.state, sketch=0) for row in rows]
        return self._layout(rows, payload_bytes, relay=True, adam=False, adaptive=False, sketches=1)


def _selected_again(row: Row) -> Row:
    k = min(row.size, SECOND_SELECTION * row.k)
    return row._replace(k=k, overshoot=OVERSHOOT if 0 < k < row.size else 0)
