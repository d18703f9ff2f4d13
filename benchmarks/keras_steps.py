"""A Keras optimizer's step as one graph, on gradients that are supplied beforehand."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def keras_step(optimizer: Any, arrays: Sequence[np.ndarray]) -> tuple[Callable, Callable]:
    """A function that sets the gradients, and one that applies them."""
    weights = [keras.Variable(array) for array in arrays]
    gradients = [tf.Variable(array) for array in arrays]
    optimizer.build(weights)

    def feed(values: Sequence[Any]) -> None:
        for gradient, value in zip(gradients, values, strict=True):
            gradient.assign(value.numpy())

    step = tf.function(lambda: optimizer.apply([g.read_value() for g in gradients], weights))
    graph = step.get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert not any("PyFunc" in node.op for node in nodes), "the graph calls Python"
    return feed, step
