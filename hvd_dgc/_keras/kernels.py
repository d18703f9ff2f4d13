"""Calls the kernels on TensorFlow variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from hvd_dgc._keras.op import kernel_op
from hvd_dgc.exchange import Message
from hvd_dgc.native.abi import Column
from hvd_dgc.plan import Plan
from hvd_dgc.state import Slot


@dataclass(frozen=True)
class Kernels:
    """One step's calls. `table` is a tensor, so one trace serves all sparse stages like `plan`."""

    plan: Plan
    table: tf.Tensor
    weights: Sequence[tf.Variable]
    state: Sequence[Mapping[Slot, tf.Variable]]
    ledger: tf.Variable
    gradients: Sequence[tf.Tensor]
    settings: tf.Tensor
    step: tf.Tensor
    audit: tf.Tensor
    gain: float
    clip_norm: float

    def compress(self) -> Message:
        return self._run("compress", [] if self.plan.averaged else self.gradients, None)

    def apply(self, received: Message | None) -> None:
        self._run("apply", self.gradients if self.plan.averaged else [], received)

    def _run(
        self, kernel: str, gradients: Sequence[tf.Tensor], received: Message | None
    ) -> Message:
        rows = len(self.plan.rows)
        arrays = {Column.WEIGHTS * rows + i: weight for i, weight in enumerate(self.weights)}
        for i, (row, slots) in enumerate(zip(self.plan.rows, self.state, strict=True)):
            arrays |= {slot.column(sparse=row.k > 0) * rows + i: x for slot, x in slots.items()}
        outputs = kernel_op()(
            self.table,
            self.step,
            self.audit,
            self.settings,
            *(received or ([], [], [])),
            [variable.handle for variable in (self.ledger, *arrays.values())],
            gradients,
            kernel=kernel,
            places=list(arrays),
            gain=self.gain,
            clip_norm=self.clip_norm,
        )
        return Message(*outputs)
