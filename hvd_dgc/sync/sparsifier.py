"""DGC on a change of the weights."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from hvd_dgc import rules
from hvd_dgc.calls import Calls
from hvd_dgc.engine import classify, plan_for
from hvd_dgc.exchange import Communicator, Message, Seat, seat_in
from hvd_dgc.layout import TensorSpec
from hvd_dgc.native.abi import Note
from hvd_dgc.options import Options
from hvd_dgc.state import slots_of
from hvd_dgc.sync.blocks import Block
from hvd_dgc.sync.replica import Values


class Sparsifier:
    """The residual of a range of a dense block."""

    def __init__(self, options: Options, block: Block, rows: range) -> None:
        self._options = options
        self._specs: list[TensorSpec] = []
        whole = classify(list(zip(block.specs, block.tensors, strict=True)), options)
        for spec, (start, end) in zip(whole, pairwise(block.bounds), strict=True):
            if (size := min(end, rows.stop) - max(start, rows.start)) > 0:
                piece = replace(spec, shape=(size,), dtype=spec.dtype.state, settings=0)
                self._specs.append(replace(piece, note=len(self._specs) + 1))
        self.residual = np.zeros((len(rows), 1), block.dtype)
        self._ledger = np.zeros((1 + len(self._specs), len(Note)))
        self._sent = np.zeros_like(self.residual)
        self._stage: tuple[float, Seat] | None = None

    def exchange(
        self, change: Values, sparsity: float, communicator: Communicator
    ) -> tuple[Values, int]:
        """The mean of what all workers send of their changes, and the bytes that this one sent."""
        calls = self._prepared(change, sparsity, seat_in(communicator))
        self._sent.fill(0)
        calls.plan.run(calls, communicator, "dgc_change")
        return self._sent, calls.plan.message_bytes

    def encode(self, change: Values, sparsity: float) -> Values:
        calls = self._prepared(change, sparsity, Seat())
        return calls.compress(calls.plan.layouts[0]).payload  # type: ignore[no-any-return]

    def decode(self, payload: Values, sparsity: float) -> Values:
        calls = self._prepared(None, sparsity, Seat())
        self._sent.fill(0)
        calls.apply(calls.plan.layouts[0], Message(payload, None, None))
        return self._sent

    def drain(self) -> Values:
        """Empties the residual, and returns what it held."""
        held = self.residual.copy()
        self.residual.fill(0)
        return held

    def _prepared(self, change: Values | None, sparsity: float, seat: Seat) -> Calls:
        if self._stage != (sparsity, seat):
            self._stage, rule = (sparsity, seat), rules.WEIGHT_CHANGE
            state = [
                dict.fromkeys(slots_of(rule, spec), part)
                for spec, part in zip(self._specs, self._parts(self.residual), strict=True)
            ]
            plan = plan_for(rule, self._specs, self._options, sparsity, seat)
            self._calls = Calls(plan, self._parts(self._sent), state, self._ledger)
        parts = [None] * len(self._specs) if change is None else self._parts(change)
        self._calls.load(parts, rules.ADD_MEAN)
        return self._calls

    def _parts(self, values: Values) -> Sequence[Values]:
        return np.split(values, list(accumulate(spec.size for spec in self._specs[:-1])))
