"""Timed steps through each of the Keras interfaces. Horovod's own dense one does not average."""

import gc
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import horovod.tensorflow.keras
import keras
import numpy as np
import tensorflow as tf

import hvd_dgc.keras as hvd
from hvd_dgc import LAMB, LARS
from hvd_dgc.bench.shapes import Shape

DENSE = "custom loop"
OFFSETS = 2**16


class Shapes(keras.Model):
    """Its gradients are windows of one pool of noise, at the offset that it is given."""

    def __init__(self, shapes: Sequence[Shape], dtype: str) -> None:
        super().__init__()
        for shape in shapes:
            self.add_weight(shape, keras.initializers.Constant(0.02), dtype=dtype, autocast=False)
        size = max(map(math.prod, shapes)) + OFFSETS
        self.pool = tf.cast(tf.random.normal([size], stddev=0.01, seed=hvd.rank()), dtype)
        self.built = True

    def gradients(self, offset: tf.Tensor) -> list[tf.Tensor]:
        windows = (tf.slice(self.pool, offset, [w.shape.num_elements()]) for w in self.weights)
        return [tf.reshape(x, w.shape) for x, w in zip(windows, self.weights, strict=True)]

    def train_step(self, offset: tf.Tensor) -> dict[str, Any]:
        self.optimizer.apply(self.gradients(offset), self.trainable_variables)
        return {}


def start(threads: int) -> int:
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    hvd.init()
    return hvd.rank()


def interfaces(feature: Any) -> list[str]:
    return [
        "custom loop",
        "fit",
        "strategy",
        *(["Horovod"] if feature.arguments().keys() == {"compression"} else []),
    ]


def steps(interface: str, shapes: Sequence[Shape], dtype: str, feature: Any) -> Iterator[float]:
    gc.collect()
    model = Shapes(shapes, dtype)
    optimizer = keras.optimizers.AdamW() if feature.adam else keras.optimizers.SGD(0.01, 0.9)
    if interface == "strategy":
        model, optimizer = hvd.distribute(model, optimizer, feature.strategy())
    else:
        if {"lars", "lamb"} & feature.options.keys():
            optimizer = (LAMB if feature.adam else LARS)(optimizer)
        module = horovod.tensorflow.keras if interface == "Horovod" else hvd
        optimizer = module.DistributedOptimizer(optimizer, **feature.arguments())
    model.compile(optimizer)
    offsets = np.random.default_rng(0).integers(
        OFFSETS, size=feature.steps * len(feature.sparsities)
    )

    marks: list[float] = []
    if interface == "custom loop":
        step = tf.function(model.train_step, autograph=False)
        for offset in offsets:
            marks.append(time.perf_counter())
            step(tf.constant([offset]))
        marks.append(time.perf_counter())
    else:

        def mark(*_: object, **__: object) -> None:
            marks.append(time.perf_counter())

        clock = keras.callbacks.LambdaCallback(on_train_batch_begin=mark, on_epoch_end=mark)
        model.fit(
            tf.data.Dataset.from_tensor_slices(offsets).batch(1),
            callbacks=[clock],
            shuffle=False,
            verbose=0,
        )
    return iter(np.diff(marks))
