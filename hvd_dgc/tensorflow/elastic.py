"""`horovod.tensorflow.elastic`, with a state for Keras 3."""

from typing import Any

import horovod.tensorflow as hvd
from horovod.common.elastic import ObjectState
from horovod.tensorflow.elastic import TensorFlowState as TensorFlowState
from horovod.tensorflow.elastic import run as run

from hvd_dgc._keras.patches import unwrapped
from hvd_dgc._keras.sync import Synced
from hvd_dgc.tensorflow import checkpoints
from hvd_dgc.tensorflow.broadcasting import broadcast_variables
from hvd_dgc.tensorflow.distributed import Distributed


class TensorFlowKerasState(ObjectState):
    """After a reset, each survivor has its own residual, and each new worker starts without.

    `fit` is traced again for the new size. Make any `tf.function` of your own inside the function
    that `run` calls.
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("The model must be built first.")
        self.model, self.optimizer = model, optimizer or model.optimizer
        self._snapshot = checkpoints.take(self.model, self.optimizer)
        super().__init__(bcast_object=hvd.broadcast_object, get_rank=hvd.rank, **kwargs)

    def save(self) -> None:
        self._snapshot = checkpoints.take(self.model, self.optimizer)
        super().save()

    def restore(self) -> None:
        checkpoints.restore(self.model, self.optimizer, self._snapshot)
        super().restore()

    def sync(self) -> None:
        broadcast_variables([*self.model.weights, *self.optimizer.variables], root_rank=0)
        if isinstance(optimizer := unwrapped(self.optimizer), Synced):
            optimizer.cadence.restart()
        self._snapshot = checkpoints.take(self.model, self.optimizer)
        super().sync()

    def reset(self) -> None:
        if isinstance(optimizer := unwrapped(self.optimizer), Distributed):
            optimizer.follow_resize()
        self.model.train_function = None
