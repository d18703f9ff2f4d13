"""What `DistributedOptimizer` puts before a Keras optimizer's own class."""

from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from hvd_dgc._keras.optimizer import Fused
from hvd_dgc._keras.wrapper import Aggregation, Wrapper
from hvd_dgc.engine import Engine
from hvd_dgc.exchange import TwoLevel, seat_in
from hvd_dgc.roles import OnlyWorkers
from hvd_dgc.tensorflow import broadcasting
from hvd_dgc.tensorflow.communicator import HorovodCommunicator


class Distributed(OnlyWorkers, Wrapper):
    """What the dense and the compressed optimizer share."""

    def connect(
        self,
        communicator: HorovodCommunicator,
        two_level: TwoLevel | None,
        aggregation: Aggregation,
    ) -> None:
        self._communicator, self._two_level = communicator, two_level
        self._aggregation, self._gain = aggregation, aggregation.pass_gain
        if aggregation.op == hvd.Sum:
            self._gain *= communicator.size
        self._rank = communicator.rank
        self.__dict__["_seat"] = seat_in(two_level or communicator)  # Keras would wrap a tuple

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        # Another rank may have a gradient where this one has none.
        variables = (
            self._trainable_variables if trainable_variables is None else list(trainable_variables)
        )
        if any(gradient is not None for gradient in grads):
            pairs = zip(grads, variables, strict=True)
            grads = [_zeros_for(v) if g is None else g for g, v in pairs]
        self._communicator.check_size()
        return super().apply(grads, variables)

    def follow_resize(self) -> None:
        """Takes the job's present size for the steps that are traced from now on."""
        self.connect(self._communicator.renewed(), self._two_level, self._aggregation)

    def true_everywhere(self, flag: tf.Tensor) -> tf.Tensor:
        if self._communicator.size == 1:
            return flag
        objections = self._communicator.allreduce(tf.cast(~flag, tf.float32), "vote")()
        return tf.equal(objections, 0)

    def broadcast_before_first_step(self, model: Any, root_rank: int) -> None:
        """Takes over from Horovod's own BroadcastGlobalVariablesCallback."""
        broadcasting.before_first_step(model, root_rank)


class Dense(Distributed):
    """Averages the gradients after Keras has accumulated them, and before it clips them."""

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        self._averaged = False
        result = super().apply(grads, trainable_variables)
        # Eagerly, Keras does not visit the update in the passes that only accumulate.
        if len(grads) and not (self._averaged or self.gradient_accumulation_steps):
            raise RuntimeError(f"{type(self).__name__} stepped without averaging its gradients.")
        return result

    def _clip_gradients(self, grads: Any) -> Any:
        self._averaged = True
        means = self._communicator.average(grads)
        if self._gain != 1:
            means = [tf.math.scalar_mul(self._gain, mean) for mean in means]
        return super()._clip_gradients(means)  # type: ignore[misc]


class DenseFused(Distributed, Fused):
    """For LARS and LAMB, whose kernels scale and clip."""

    def _take_step(self, engine: Engine, gradients: list[tf.Tensor], settings: tf.Tensor) -> None:
        super()._take_step(engine, self._communicator.average(gradients), settings)


def _zeros_for(variable: Any) -> tf.Tensor:
    """Computed, since TensorFlow would fold or merge the collectives of constant zeros."""
    return tf.cast(tf.math.is_nan(variable), variable.dtype)
