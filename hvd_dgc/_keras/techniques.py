"""Keras's and TensorFlow's own features, switched on in a model that is already made."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

AddUp = Callable[[tf.Tensor, str], tf.Tensor]

_NOTES = {"call": "recomputed", "_moments": "synchronized"}


def layers_of(model: Any) -> dict[str, Any]:
    return {layer.name: layer for layer in model._flatten_layers()}


def mix_precision(model: Any) -> None:
    """The last layer stays in float32, as Keras advises for the sake of the loss."""
    last = model
    while isinstance(last, keras.Model) and last.layers:
        last = last.layers[-1]
    for layer in model._flatten_layers():
        if (
            layer.variable_dtype == "float32"
            and layer is not last
            and not isinstance(layer, keras.layers.InputLayer)
        ):
            layer.dtype_policy = "mixed_float16"


def set_compile_options(model: Any, **options: Any) -> None:
    """For a model that is compiled already, and as the defaults of a later `compile`."""
    vars(model)["compile"] = partial(model.compile, **options)
    if model.compiled:
        for name, value in options.items():
            setattr(model, name, value)
        model.train_function = model.test_function = model.predict_function = None


def recompute(layer: Any) -> None:
    """Keras's own would draw new dropout masks in the second pass, and count its batch again."""
    call = layer.call
    is_recomputing = False

    def recomputing_call(*args: Any, **kwargs: Any) -> Any:
        if is_recomputing:
            return call(*args, **kwargs)
        leaves = tf.nest.flatten((args, kwargs))
        places = [i for i, x in enumerate(leaves) if tf.is_tensor(x) and x.dtype.is_floating]
        state = [(x, tf.identity(x.value)) for x in layer.non_trainable_variables]
        training = layer._get_call_context().get_value("training")
        is_first = True

        def forward(*tensors: tf.Tensor) -> Any:
            nonlocal is_first, is_recomputing
            given = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
            own_args, own_kwargs = tf.nest.pack_sequence_as((args, kwargs), list(given.values()))
            if is_first:
                is_first = False
                return call(*own_args, **own_kwargs)
            is_recomputing = True
            try:
                with keras.StatelessScope(state):
                    return layer(*own_args, **{"training": training, **own_kwargs})
            finally:
                is_recomputing = False

        if not places:  # it has nothing to hang a gradient on, and ids take little memory
            return call(*args, **kwargs)
        return tf.recompute_grad(forward)(*(leaves[i] for i in places))

    vars(layer)["call"] = tf.autograph.experimental.do_not_convert(recomputing_call)


def synchronize_batch_norm(model: Any, add_up: AddUp) -> None:
    """Keras's `synchronized` knows only tf.distribute."""
    norms = (x for x in model._flatten_layers() if isinstance(x, keras.layers.BatchNormalization))
    for index, layer in enumerate(norms):
        vars(layer)["_moments"] = _Moments(layer, add_up, f"batch_norm{index}")


def describe(model: Any) -> str:
    lines = []
    for layer in model._flatten_layers():
        facts = [type(layer).__name__, layer.dtype_policy.name]
        facts += [f"{list(weight.shape)}" for weight in layer._trainable_variables]
        facts += [note for name, note in _NOTES.items() if name in vars(layer)]
        lines.append(f"{layer.name}: {', '.join(facts)}")
    return "\n".join(lines)


class _Moments:
    def __init__(self, layer: Any, add_up: AddUp, name: str) -> None:
        self._layer, self._add_up, self._name = layer, add_up, name
        self._uses: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        axes = self._layer._reduction_axes
        weights = tf.ones_like(inputs) * (
            1 if mask is None else tf.cast(mask[..., None], inputs.dtype)
        )
        count = tf.reduce_sum(weights, axes, keepdims=True)
        mean = tf.math.divide_no_nan(tf.reduce_sum(weights * inputs, axes, keepdims=True), count)
        deviations = tf.reduce_sum(weights * tf.square(inputs - mean), axes)
        # In float64, where the difference of two large squares keeps enough digits.
        count, mean, deviations = (
            tf.cast(tf.reshape(x, [-1]), tf.float64) for x in (count, mean, deviations)
        )
        count, total, squares = tf.unstack(
            self._sum(tf.stack([count, count * mean, deviations + count * mean**2])), 3
        )
        moments = total / count, tf.maximum(squares / count - (total / count) ** 2, 0)
        mean, variance = (tf.cast(x, inputs.dtype) for x in moments)
        return mean, variance

    def _sum(self, own: tf.Tensor) -> tf.Tensor:
        # A layer may serve several branches of one graph, whose collectives need their own names.
        graph = tf.compat.v1.get_default_graph()
        self._uses[graph] = self._uses.get(graph, 0) + 1
        name = f"{self._name}_{self._uses[graph]}"

        @tf.custom_gradient
        def total(x: tf.Tensor) -> Any:
            return self._add_up(x, name), lambda gradient: self._add_up(
                gradient, f"{name}_gradient"
            )

        return total(own)
