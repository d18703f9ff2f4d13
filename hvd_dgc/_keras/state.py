"""The variables that the kernels keep for a Keras optimizer, and their saved form."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_dgc.engine import Engine
from hvd_dgc.native.abi import Note
from hvd_dgc.state import (
    FORMAT_VERSION,
    THIS_PROCESS,
    Scope,
    Slot,
    check_version,
    is_estimate,
    is_own,
)

VERSION_KEY = "hvd_dgc.version"


def raw(variable: Any) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


class State:
    """Replicated slots are among `optimizer.variables`. Local ones are known only here, so that
    no broadcast of those and no shared checkpoint can copy one rank's residual to another.
    """

    def __init__(self, optimizer: Any, engine: Engine, weights: Sequence[Any]) -> None:
        def make(slot: Slot, index: int, dtype: str) -> tf.Variable:
            weight, name = weights[index], f"{slot.name}_{index}"
            if slot.scope is Scope.REPLICATED:
                return raw(optimizer.add_variable(weight.shape, dtype=dtype, name=name))
            return tf.Variable(tf.zeros(weight.shape, dtype), trainable=False, name=name)

        with tf.init_scope():
            with tf.device("CPU"):
                self.step = raw(optimizer.add_variable((), dtype="int64", name="dgc_step"))
            shape = (1 + len(weights), len(Note))
            self.ledger = raw(optimizer.add_variable(shape, dtype="float64", name="dgc_ledger"))
            self.slots = {
                tensor.note - 1: {
                    s: make(s, tensor.note - 1, tensor.dtype.state.name) for s in slots
                }
                for tensor, slots in zip(engine.tensors, engine.slots, strict=True)
            }
        # Seen by tf.train.Checkpoint alone, which would otherwise restore their age without them.
        optimizer._dgc_estimates = [
            variable for slot, variable in self.local_slots() if is_estimate(slot.name)
        ]

    def local_slots(self) -> list[tuple[Slot, tf.Variable]]:
        return [
            (slot, variable) for _, slot, variable in self._all_slots() if slot.scope is Scope.LOCAL
        ]

    def adopt(self, arrays: dict[str, list[Any]], age: int, lr: float) -> None:
        """Continues from the slots of a dense Keras optimizer."""
        for index, slots in self.slots.items():
            for slot, variable in slots.items():
                source = arrays.get(slot.name)
                variable.assign(tf.cast(source[index], variable.dtype) if source else 0 * variable)
        ledger = np.zeros(self.ledger.shape)
        ledger[1:, Note.AGE], ledger[1:, Note.UNIT] = age, lr
        self.ledger.assign(ledger)
        self.step.assign(0)

    def save(self, store: Any, engine: Engine, rank: int) -> None:
        diverged = engine.has_diverged(int(self.step))
        store[VERSION_KEY] = np.array(FORMAT_VERSION)
        store["hvd_dgc.rank"] = np.array(rank)
        store["hvd_dgc.process"] = np.frombuffer(THIS_PROCESS.encode(), np.uint8)
        store["hvd_dgc.step"] = self.step.numpy()
        store["hvd_dgc.ledger"] = self.ledger.numpy()
        for index, slot, variable in self._all_slots():
            private = diverged and slot.scope is Scope.LOCAL
            store[f"{'own' if private else 'shared'}.{index}.{slot.name}"] = variable.numpy()

    def load(self, store: Any, engine: Engine, rank: int) -> None:
        check_version(int(np.array(store[VERSION_KEY])))
        step, keys = int(np.array(store["hvd_dgc.step"])), set(store.keys())
        process = np.array(store["hvd_dgc.process"]).tobytes().decode()
        own = is_own(int(np.array(store["hvd_dgc.rank"])), process, rank)
        sources, restarted = {self.ledger.ref(): "hvd_dgc.ledger"}, []
        for index, slot, variable in self._all_slots():
            key = f"{index}.{slot.name}"
            if f"shared.{key}" in keys:
                sources[variable.ref()] = f"shared.{key}"
            elif f"own.{key}" in keys and (own or is_estimate(slot.name)):
                if engine.tolerates_own(slot.scope, step):
                    sources[variable.ref()] = f"own.{key}"
                elif is_estimate(slot.name):
                    restarted.append(index + 1)
        for reference, key in sources.items():
            if (shape := reference.deref().shape) != store[key].shape:
                raise ValueError(f"The saved {key} has the shape {store[key].shape}, not {shape}.")
        for variable in (self.ledger, *(variable for _, _, variable in self._all_slots())):
            saved = sources.get(variable.ref())
            value = np.array(store[saved]) if saved else tf.zeros_like(variable)
            variable.assign(tf.cast(value, variable.dtype))
        for note in restarted:  # so that Adam's bias correction suits moments that start as zeros
            self.ledger[note, Note.AGE].assign(0)
        self.step.assign(step)

    def _all_slots(self) -> list[tuple[int, Slot, tf.Variable]]:
        return [
            (index, slot, variable)
            for index, slots in self.slots.items()
            for slot, variable in slots.items()
        ]
