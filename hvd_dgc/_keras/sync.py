"""What `sync=...` puts before a Keras optimizer's own class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_dgc._keras.patches import unwrapped
from hvd_dgc._keras.replica import KerasReplica, Means
from hvd_dgc._keras.state import raw
from hvd_dgc._keras.wrapper import Aggregation, Wrapper
from hvd_dgc.courier import Courier
from hvd_dgc.options import Options
from hvd_dgc.sync import AsyncSGD, Sync, cadence_for
from hvd_dgc.sync.roles import Roles

SYNC_PREFIX = "hvd_dgc.sync."


def has_servers(optimizer: Any) -> bool:
    return isinstance(inner := unwrapped(optimizer), Synced) and inner.cadence.servers > 0


class Synced(Roles, Wrapper):
    """A step's graph calls back into Python before and after the update."""

    _loss: tf.Variable

    def connect(
        self,
        sync: Sync,
        dgc: Options | None,
        courier: Courier,
        aggregation: Aggregation,
        means: Means,
        attend_checkpoint: Callable[[str, Any, bool], None],
    ) -> None:
        self._aggregation = aggregation
        self._replica = KerasReplica(self, means, attend_checkpoint)
        self.cadence = cadence_for(sync, dgc, self._replica, courier)
        self._pushes_gradients = isinstance(sync, AsyncSGD)
        with tf.init_scope():
            # Set past Keras's tracking, which would save it. -inf stands for none.
            vars(self)["_loss"] = tf.Variable(-np.inf, trainable=False, dtype=tf.float64)
        self.step_as_server = tf.function(
            self._step_as_server, autograph=False, reduce_retracing=True
        )

    def record_loss(self, loss: Any) -> None:
        """For an adaptive period. `fit` and `scale_loss` record it by themselves."""
        if getattr(self.cadence.sync, "adaptive", False):
            self._loss.assign(tf.reduce_mean(tf.cast(loss, tf.float64)))

    def spread_warm_up(self, steps: int) -> None:
        self.cadence.spread_warm_up(steps)

    def skip_step(self) -> None:
        def count(learning_rate: tf.Tensor) -> None:
            self._replica.learning_rate, self._replica.sparse_rows = learning_rate, {}
            self.cadence.before_step()
            self.cadence.after_step(self._recorded_loss, skipped=True)

        passes = self.gradient_accumulation_steps or 1
        is_due = (self._iterations + 1) % passes == 0
        tf.cond(is_due, lambda: self._call_back(count, self.learning_rate), lambda: None)
        if passes > 1:
            self._iterations.assign_add(1)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)  # type: ignore[misc]
        for name, array in self.cadence.state().items():
            store[SYNC_PREFIX + name] = np.array(array)

    def load_own_variables(self, store: Any) -> None:
        arrays = {key: np.array(store[key]) for key in store.keys()}  # noqa: SIM118 (not a dict)
        ours = [key for key in arrays if key.startswith(SYNC_PREFIX)]
        if ours:
            self.cadence.load_state(
                {key.removeprefix(SYNC_PREFIX): arrays.pop(key) for key in ours}
            )
        super().load_own_variables(arrays)  # type: ignore[misc]

    def _saved_arguments(self) -> dict[str, Any]:
        sync, dgc = self.cadence.sync, self.cadence.dgc
        return {
            "sync": {"kind": type(sync).__name__, "options": asdict(sync)},
            "dgc": dgc and self._saved_options(dgc),
        }

    # Keras calls these three in this order. Here the last one also decays.

    def _clip_gradients(self, grads: Any) -> Any:
        if (gain := self._aggregation.pass_gain) != 1:
            grads = [tf.math.scalar_mul(gain, gradient) for gradient in grads]
        return super()._clip_gradients(grads)  # type: ignore[misc]

    def _apply_weight_decay(self, variables: Any) -> None:
        pass

    def _backend_update_step(
        self, grads: Any, trainable_variables: Any, learning_rate: Any
    ) -> None:
        replica = self._replica
        # A script may pass a Keras variable or the TensorFlow one inside it.
        known = (
            self._trainable_variables[self._get_variable_index(v)] for v in trainable_variables
        )
        by_variable = dict(zip(map(id, known), grads, strict=True))
        sparse = {key: g for key, g in by_variable.items() if isinstance(g, tf.IndexedSlices)}
        rows = {key: gradient.indices for key, gradient in sparse.items()}
        values = by_variable | {key: gradient.values for key, gradient in sparse.items()}

        def before(lr: tf.Tensor, rows: dict[int, Any], values: dict[int, Any]) -> None:
            replica.learning_rate, replica.gradients = lr, values
            replica.sparse_rows = dict.fromkeys(by_variable) | rows
            self.cadence.before_step()
            if self._pushes_gradients:
                after()

        def after() -> None:
            self.cadence.after_step(self._recorded_loss)
            replica.gradients = {}

        self._call_back(before, learning_rate, rows, values if self._pushes_gradients else {})
        if not self._pushes_gradients:
            self._update(grads, trainable_variables, learning_rate)
            self._call_back(after)

    def _update(self, grads: Sequence[Any], variables: Sequence[Any], learning_rate: Any) -> None:
        super()._apply_weight_decay(variables)  # type: ignore[misc]
        super()._backend_update_step(grads, variables, learning_rate)  # type: ignore[misc]

    def _step_as_server(self, gradients: Mapping[int, Any], learning_rate: tf.Tensor) -> None:
        """At the worker's rate, which also scales the decay. A server's own schedule runs ahead."""
        if not gradients:
            return
        variables = [self._trainable_variables[index] for index in gradients]
        vars(self)["_get_current_learning_rate"] = lambda: learning_rate
        try:
            self._update(list(gradients.values()), variables, learning_rate)
        finally:
            del vars(self)["_get_current_learning_rate"]
        for variable in variables:
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))
        self._iterations.assign_add(self.gradient_accumulation_steps or 1)

    def _recorded_loss(self) -> float | None:
        return None if (loss := float(self._loss)) == -np.inf else loss

    def _call_back(self, function: Callable[..., None], *arguments: Any) -> None:
        """Runs Python at this point of the step: after all earlier uses of the variables."""
        tensors = [tf.convert_to_tensor(x) for x in tf.nest.flatten(arguments)]

        def run(*inputs: Any) -> None:
            function(*tf.nest.pack_sequence_as(arguments, inputs[: len(tensors)]))

        if tf.executing_eagerly():
            run(*tensors)
            return
        # TensorFlow orders an op that takes a variable's handle with all other uses of it.
        handles = [raw(variable).handle for variable in (self._loss, *self._trainable_variables)]
        tf.py_function(run, [*tensors, *handles], [])
