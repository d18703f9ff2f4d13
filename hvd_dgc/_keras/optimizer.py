"""The base of the Keras optimizers that step through the kernels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_dgc import native
from hvd_dgc._keras.kernels import Kernels
from hvd_dgc._keras.methods import Method
from hvd_dgc._keras.op import kernel_op
from hvd_dgc._keras.patches import OutsideXla
from hvd_dgc._keras.state import VERSION_KEY, State, raw
from hvd_dgc.engine import AUDIT_PERIOD, Engine
from hvd_dgc.exchange import Seat
from hvd_dgc.layout import TensorSpec
from hvd_dgc.native.abi import Column, DType, Note, Settings
from hvd_dgc.options import Options
from hvd_dgc.plan import Plan
from hvd_dgc.sharding import deal

_VARIANTS = list(product((False, True), repeat=2))  # (decays, excluded)


def name_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))


def spec_of(variable: Any, *, settings: int = 0, note: int = 1, shard: int = 0) -> TensorSpec:
    dtype = keras.backend.standardize_dtype(variable.dtype)
    if dtype not in DType.__members__:
        raise TypeError(f"{name_of(variable)} is {dtype}, for which there are no kernels")
    return TensorSpec(name_of(variable), tuple(variable.shape), DType[dtype], settings, note, shard)


def require_keras3(optimizer: Any) -> None:
    kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"hvd-dgc takes Keras 3 optimizers, not legacy tf_keras ones such as {kind}."
        )
    if keras.config.backend() != "tensorflow":
        raise TypeError(f"hvd-dgc needs Keras's tensorflow backend, not {keras.config.backend()}.")


def rebuilt(cls: Any, optimizer: Any, **changes: Any) -> Any:
    """An unbuilt optimizer of the class `cls`, with the settings of another."""
    config = optimizer.get_config()
    if callable(optimizer._learning_rate):
        config["learning_rate"] = optimizer._learning_rate
    result = cls(**config | changes)
    for name, value in vars(optimizer).items():
        if name.startswith("_exclude_from_weight_decay"):
            vars(result)[name] = value
    return result


class Fused(OutsideXla, keras.optimizers.Optimizer):
    """Goes before a Keras optimizer among the bases of a class, and replaces its update.

    Keras still accumulates, unscales, averages weights and applies constraints. On its own this
    takes dense, local steps.
    """

    _method: Method
    _options: Options | None = None
    _rank, _gain = 0, 1.0
    _seat = Seat()

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        keras.optimizers.Optimizer.build(self, variables)
        if any("GPU" in raw(variable).device for variable in variables):
            native.library("cuda")  # says how to build it, if it is missing
        kernel_op()
        # Set past Keras's tracking, which would try to save and wrap them.
        self.__dict__.update(_engines={}, _flags=self._excluded(variables))
        self.__dict__["_state"] = State(self, self._engine(), variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        raise RuntimeError(f"Keras {keras.__version__} steps in a way that hvd-dgc does not know.")

    def continue_from(self, optimizer: Any) -> None:
        """Takes over the state of a built optimizer: one of ours, or a Keras one of this kind."""
        self.build(optimizer._trainable_variables)
        if isinstance(optimizer, Fused):
            store: dict[str, Any] = {}
            optimizer.save_own_variables(store)
            self.load_own_variables(store)
            return
        self._state.adopt(
            self._method.plain_state(optimizer),
            int(optimizer.iterations),
            float(optimizer.learning_rate),
        )
        saved = keras_variables(optimizer)
        for name, variable in keras_variables(self).items():
            if name in saved:
                variable.assign(saved[name])

    def save_own_variables(self, store: Any) -> None:
        if self.built:
            self._state.save(store, self._engine(), self._rank)
        for name, variable in keras_variables(self).items():
            store[name] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        keys = set(store.keys())
        if VERSION_KEY in keys:
            if not self.built:
                raise ValueError("Call optimizer.build(model.trainable_variables) before loading.")
            self._state.load(store, self._engine(), self._rank)
        for name, variable in keras_variables(self).items():
            if name in keys:
                variable.assign(np.array(store[name]))

    def rescale_velocity(self, ratio: tf.Tensor) -> None:
        """Horovod's momentum correction. The momentum of sparse steps holds no learning rate."""
        if not self._method.settings(self, decays=False, excluded=False).velocity:
            return
        ledger = self._state.ledger
        factors = tf.where(ledger[:, Note.COMPRESSED] > 0, tf.constant(1, tf.float64), ratio)

        def rescale(variable: tf.Variable, factor: tf.Tensor) -> None:
            factor = tf.cast(factor, variable.dtype)
            tf.cond(factor != 1, lambda: tf.group(variable.assign(variable * factor)), tf.no_op)

        for index, slots in self._state.slots.items():
            for slot, variable in slots.items():
                if slot.column(averaged=True) is Column.MOMENTUM:
                    rescale(variable, factors[index + 1])
        ledger[:, Note.UNIT].assign(ledger[:, Note.UNIT] * factors)

    def shards(self) -> list[int]:
        """For each variable, which of this host's ranks sends it."""
        sizes = (variable.shape.num_elements() for variable in self._trainable_variables)
        return deal(sizes, self._seat.shards)

    def _excluded(self, variables: Sequence[Any]) -> Sequence[bool]:
        """Which variables get no trust ratio."""
        return [False] * len(variables)

    def _engine(self, variables: Sequence[Any] | None = None) -> Engine:
        """The engine for a step on these variables; by default, on all."""
        known = self._trainable_variables
        indices = tuple(map(self._get_variable_index, known if variables is None else variables))
        if indices not in self._engines:
            shards = self.shards()
            parameters = [
                (self._spec(i, shards[i]), known[i])
                for i in indices
                if known[i].shape.num_elements()
            ]
            rule = self._method.rule(self)
            self._engines[indices] = Engine(rule, parameters, self._options, self._seat)
        return self._engines[indices]  # type: ignore[no-any-return]

    def _spec(self, index: int, shard: int) -> TensorSpec:
        variable = self._trainable_variables[index]
        variant = _VARIANTS.index((self._use_weight_decay(variable), self._flags[index]))
        return spec_of(variable, settings=variant, note=index + 1, shard=shard)

    # Keras calls these three in this order. The last one does the work of all.

    def _clip_gradients(self, grads: Any) -> Any:
        return grads

    def _apply_weight_decay(self, variables: Any) -> None:
        pass

    def _backend_update_step(
        self, grads: Any, trainable_variables: Any, learning_rate: Any
    ) -> None:
        engine = self._engine(trainable_variables)
        gradients = [
            tf.cast(tf.convert_to_tensor(gradient), variable.dtype)
            for gradient, variable in zip(grads, trainable_variables, strict=True)
            if variable.shape.num_elements()
        ]
        self._take_step(engine, gradients, self._settings(learning_rate))
        self._state.step.assign_add(1)

    def _take_step(self, engine: Engine, gradients: list[tf.Tensor], settings: tf.Tensor) -> None:
        plan = engine.plan(0)
        engine.step(
            plan, self._kernels(engine, plan, [plan.layouts[0].table], gradients, settings), None
        )

    def _settings(self, learning_rate: Any) -> tf.Tensor:
        fixed = [self._method.settings(self, decays=d, excluded=e) for d, e in _VARIANTS]
        at_lr = np.array([name == "lr" for name in Settings._fields], np.float64)
        return np.array(fixed, np.float64) + tf.cast(learning_rate, tf.float64) * at_lr

    def _kernels(
        self,
        engine: Engine,
        plan: Plan,
        tables: Sequence[Any],
        gradients: list[tf.Tensor],
        settings: tf.Tensor,
    ) -> Kernels:
        state, indices = self._state, [tensor.note - 1 for tensor in engine.tensors]
        step = state.step.read_value()
        kernels = Kernels(
            plan,
            tables,
            [raw(self._trainable_variables[index]) for index in indices],
            [state.slots[index] for index in indices],
            state.ledger,
            gradients,
            settings,
            step,
            # Not at step 0, after which Horovod's custom loops make their broadcast.
            audit=tf.equal(step % AUDIT_PERIOD, 1),
            gain=self._gain,
            clip_norm=min(filter(None, (engine.clip_norm, self.global_clipnorm)), default=0.0),
        )
        if not (self.clipnorm or self.clipvalue):
            return kernels
        # As for the global norm, a local gradient may be larger than the mean by the spread.
        spread = 1.0 if plan.averaged else tf.maximum(state.ledger[0, Note.SPREAD], 1)
        limit = (self.clipnorm or self.clipvalue) * spread / self._gain
        return replace(
            kernels, gradients=[self._clipped(g, tf.cast(limit, g.dtype)) for g in gradients]
        )

    def _clipped(self, gradient: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
        if self.clipnorm:
            return tf.clip_by_norm(gradient, limit)
        return tf.clip_by_value(gradient, -limit, limit)


def keras_variables(optimizer: Any) -> dict[str, Any]:
    """The variables that every Keras optimizer has, by name."""
    named = {"iterations": optimizer._iterations, "learning_rate": optimizer._learning_rate}
    for kind in ("_model_variables_moving_average", "_accumulated_gradients"):
        named |= {f"{kind[1:]}.{i}": x for i, x in enumerate(getattr(optimizer, kind, ()))}
    return {name: x for name, x in named.items() if isinstance(x, keras.Variable)}
