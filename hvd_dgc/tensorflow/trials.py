"""Steps to time, for `auto` and `hvd-dgc bench`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from hvd_dgc.compressor import DGC
from hvd_dgc.engine import Stats
from hvd_dgc.tensorflow.communicator import KerasCourier
from hvd_dgc.tensorflow.wrapping import DistributedOptimizer


class Trials:
    """`forms` has the shape and the dtype of each parameter. Reading a result waits for a GPU."""

    def __init__(self, forms: Sequence[tuple[Sequence[int], str]]) -> None:
        self._forms, self.courier = forms, KerasCourier()
        gpus = tf.config.list_logical_devices("GPU")
        self.device = f"GPU:{hvd.local_rank() % len(gpus)}" if gpus else "CPU"
        self.dense_bytes = sum(math.prod(shape) * tf.as_dtype(dtype).size for shape, dtype in forms)

    def allreduce(self, size: int) -> Callable[[], object]:
        with tf.device(self.device):
            values = tf.zeros(size)
        return lambda: hvd.allreduce(values, op=hvd.Sum)[0].numpy()

    def local_step(self) -> Callable[[], object]:
        optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
        step = self._graph(optimizer)
        return lambda: (step(), tf.reshape(optimizer.variables[-1], [-1])[:1].numpy())

    def step(self, dgc: DGC) -> Callable[[], Stats]:
        optimizer = DistributedOptimizer(keras.optimizers.SGD(0.01, momentum=0.9), compression=dgc)
        step = self._graph(optimizer)
        return lambda: (step(), optimizer.stats())[1]

    def _graph(self, optimizer: Any) -> Callable[[], object]:
        with tf.device(self.device):
            weights = [keras.Variable("zeros", shape, dtype) for shape, dtype in self._forms]
            noise = tf.random.Generator.from_seed(hvd.rank())
            gradients = [noise.normal(shape, dtype=dtype) for shape, dtype in self._forms]
            optimizer.build(weights)
            apply = tf.function(lambda values: optimizer.apply(values, weights), autograph=False)
            graph = apply.get_concrete_function(gradients)
        return lambda: graph(gradients)
