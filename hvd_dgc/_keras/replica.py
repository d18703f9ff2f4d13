"""A Keras optimizer and its model, as `sync` sees them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_dgc._keras.optimizer import spec_of
from hvd_dgc._keras.patches import unwrapped
from hvd_dgc._keras.state import raw
from hvd_dgc.owners import instances, owners
from hvd_dgc.sync.replica import ALL, Gradient, Hyperparameters, Patch, Rows, Survey, Values

Means = Callable[[list[tf.Tensor]], list[tf.Tensor]]  # over the ranks, of tensors of one dtype


def compiled_with(optimizer: Any) -> Any:
    """A server never trains, so its optimizer learns of the variables only in this way."""
    for model in instances(keras.Model):
        if unwrapped(getattr(model, "optimizer", None)) is optimizer and model.built:
            return model
    raise ValueError(
        "The optimizer knows no variables yet. Compile a built model with it, or call "
        "optimizer.build(model.trainable_variables)"
    )


class KerasReplica:
    """Its methods run eagerly, between the ops of a step's graph or outside it."""

    def __init__(
        self, optimizer: Any, means: Means, attend: Callable[[str, Any, bool], None]
    ) -> None:
        self._optimizer, self._means, self._attend = optimizer, means, attend
        self._variables: list[Any] = []
        # Of the step that is under way, by the variable's id.
        self.gradients: dict[int, Any] = {}
        self.sparse_rows: dict[int, Any] = {}
        self.learning_rate: Any = 0.0

    def survey(self) -> Survey:
        optimizer = self._optimizer
        if not optimizer.built:
            optimizer.build(compiled_with(optimizer).trainable_variables)
        self._variables = [v for v in optimizer._trainable_variables if v.shape.num_elements()]
        # A half-built layer, left by a constructor that raised, has no lists yet.
        models = owners(
            keras.Layer, self._variables, lambda x: x.weights if "_layers" in vars(x) else ()
        )
        layers = (layer for model in models for layer in model._flatten_layers())
        tables = {id(v) for x in layers if isinstance(x, keras.layers.Embedding) for v in x.weights}
        tables |= {key for key, rows in self.sparse_rows.items() if rows is not None}
        buffers = {id(v): v for model in models for v in model.non_trainable_weights}
        for variable in self._variables:
            buffers.pop(id(variable), None)
        return Survey(
            [(spec_of(variable), variable) for variable in self._variables],
            [index for index, variable in enumerate(self._variables) if id(variable) in tables],
            list(buffers.values()),
        )

    def is_current(self) -> bool:
        return True  # a built optimizer keeps its variables

    def read(self, tensor: Any, rows: Rows = ALL) -> Values:
        tensor = raw(tensor)
        tensor = (
            tf.convert_to_tensor(tensor) if isinstance(rows, slice) else tensor.sparse_read(rows)
        )
        return np.asarray(_widened(tensor))

    def write(self, tensor: Any, values: Values, rows: Rows = ALL) -> None:
        variable = raw(tensor)
        source = tf.cast(tf.constant(values), variable.dtype)
        if isinstance(rows, slice):
            variable.assign(source, read_value=False)
        else:
            variable.scatter_update(tf.IndexedSlices(source, tf.constant(rows)))

    def narrowed(self, values: Values, tensor: Any) -> Values:
        return values.astype(raw(tensor).dtype.as_numpy_dtype, copy=False).astype(
            values.dtype, copy=False
        )

    def average(self, tensors: Sequence[Any]) -> None:
        variables = list(map(raw, tensors))
        means = self._means([_widened(variable.read_value()) for variable in variables])
        for variable, mean in zip(variables, means, strict=True):
            variable.assign(
                mean if mean.dtype == variable.dtype else tf.cast(mean, variable.dtype),
                read_value=False,
            )

    def gradient(self, parameter: Any) -> Gradient:
        values, rows = self.gradients.get(id(parameter)), self.sparse_rows.get(id(parameter))
        if values is None:
            return None
        return self.read(values) if rows is None else Patch(self.read(rows), self.read(values))

    def rows_stepped(self, parameter: Any) -> Rows:
        optimizer, rows = self._optimizer, self.sparse_rows.get(id(parameter), ())
        plain = (keras.optimizers.SGD, keras.optimizers.Adagrad)
        moves_others = (
            getattr(optimizer, "momentum", 0) or optimizer.weight_decay or optimizer.use_ema
        )
        if (
            rows is None
            or type(optimizer).__bases__[-1] not in plain
            or moves_others
            or parameter.constraint
        ):
            return ALL
        return np.array(rows, np.int64).reshape(-1)

    def hyperparameters(self) -> Hyperparameters:
        return [{"lr": float(self.learning_rate)}]

    def step(self, gradients: Mapping[int, Gradient], hyperparameters: Hyperparameters) -> None:
        tensors, self.sparse_rows = {}, {}
        for position, gradient in gradients.items():
            variable = self._variables[position]
            rows, values = gradient if isinstance(gradient, Patch) else (None, gradient)
            self.sparse_rows[id(variable)] = rows
            tensor = tf.cast(tf.constant(values), raw(variable).dtype)
            tensors[self._optimizer._get_variable_index(variable)] = (
                tensor
                if rows is None
                else tf.IndexedSlices(
                    tensor, tf.constant(rows), tf.constant(list(variable.shape), tf.int64)
                )
            )
        self._optimizer.step_as_server(tensors, tf.constant(hyperparameters[0]["lr"]))

    def attend_checkpoint(self, path: str, *, saving: bool) -> None:
        self._attend(path, self._optimizer, saving)


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor
