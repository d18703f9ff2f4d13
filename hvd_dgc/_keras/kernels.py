"""Calls the kernels on TensorFlow variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from hvd_dgc._keras.op import kernel_op
from hvd_dgc.exchange import Message
from hvd_dgc.layout import Layout
from hvd_dgc.native.abi import Column
from hvd_dgc.plan import Plan
from hvd_dgc.state import Slot


@dataclass(frozen=True)
class Kernels:
    """One step's calls. The tables are tensors, so one trace serves all stages like `plan`."""

    plan: Plan
    tables: Sequence[Any]
    weights: Sequence[tf.Variable]
    state: Sequence[Mapping[Slot, tf.Variable]]
    ledger: tf.Variable
    gradients: Sequence[tf.Tensor]
    settings: tf.Tensor
    step: tf.Tensor
    audit: tf.Tensor
    gain: float
    clip_norm: float

    def compress(self, layout: Layout) -> Message:
        return self._run("compress", layout, [] if self.plan.averaged else self.gradients, None)

    def apply(self, layout: Layout, received: Message | None) -> None:
        self._run("apply", layout, self.gradients if self.plan.averaged else [], received)

    def join(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return tf.concat([first, second], 0)

    def _run(
        self, kernel: str, layout: Layout, gradients: Sequence[tf.Tensor], received: Message | None
    ) -> Message:
        count = len(self.weights)
        arrays = {Column.WEIGHTS * count + i: weight for i, weight in enumerate(self.weights)}
        for i, slots in enumerate(self.state):
            arrays |= {slot.column(self.plan.averaged) * count + i: x for slot, x in slots.items()}
        outputs = kernel_op()(
            self.tables[self.plan.layouts.index(layout)],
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
