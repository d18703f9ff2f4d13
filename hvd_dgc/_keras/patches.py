"""Changes to Keras that its optimizer interface has no hook for.

They are made when the first of our optimizers is, and act on our optimizers only.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from operator import attrgetter
from typing import Any

import keras
import tensorflow as tf

# What a loss scaler passes on to the optimizer inside it.
_PUBLIC = ("is_server", "worker_rank", "worker_num", "serve", "finish", "stats", "record_loss")


class OutsideXla:
    """A Keras optimizer whose step holds ops that XLA cannot compile."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _install()

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        if tf.__internal__.get_enclosing_xla_context():
            raise RuntimeError(
                f"{type(self).__name__} cannot step inside a function with jit_compile=True. "
                "Compile the part that computes the gradients, and apply them outside it."
            )
        return super().apply(grads, trainable_variables)  # type: ignore[misc]

    def true_everywhere(self, flag: tf.Tensor) -> tf.Tensor:
        return flag

    def record_loss(self, loss: Any) -> None:
        """Keras passes each step's loss to `scale_loss`, and that passes it here."""

    def skip_step(self) -> None:
        """Called in place of `apply` when a loss scaler finds an overflow."""

    def scale_loss(self, loss: Any) -> Any:
        self.record_loss(loss)
        return super().scale_loss(loss)  # type: ignore[misc]


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside a LossScaleOptimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)


@cache
def _install() -> None:
    scaler = keras.optimizers.LossScaleOptimizer
    _override(scaler, "check_finite", _check_on_all_ranks)
    _override(scaler, "scale_loss", _show_loss)
    _override(scaler, "_stateful_handle_non_finite_grads", _show_overflow)
    _override(scaler, "save_own_variables", _save_scaler_alone)
    _override(scaler, "load_own_variables", _load_scaler_alone)
    for name in _PUBLIC:
        setattr(scaler, name, property(attrgetter(f"inner_optimizer.{name}")))
    _override(keras.Model, "make_train_function", _make_split_function)


def _override(cls: type, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets Keras's method first. It is used by owners of one of our optimizers."""
    original = getattr(cls, name)

    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(unwrapped(getattr(self, "optimizer", self)), OutsideXla):
            return replacement(original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    setattr(cls, name, tf.autograph.experimental.do_not_convert(method))


def _check_on_all_ranks(check_finite: Any, scaler: Any, grads: Any) -> Any:
    """A rank that overflowed skips the step, and would leave the others waiting in it."""
    return scaler.inner_optimizer.true_everywhere(check_finite(scaler, grads))


def _show_loss(scale_loss: Any, scaler: Any, loss: Any) -> Any:
    scaler.inner_optimizer.record_loss(loss)
    return scale_loss(scaler, loss)


def _show_overflow(lower_scale: Any, scaler: Any) -> None:
    lower_scale(scaler)
    scaler.inner_optimizer.skip_step()


def _save_scaler_alone(_: Any, scaler: Any, store: Any) -> None:
    """Keras saves the inner variables a second time here, by position, which ours do not keep."""
    for index, variable in enumerate(scaler._variables):
        store[str(index)] = variable.numpy()


def _load_scaler_alone(_: Any, scaler: Any, store: Any) -> None:
    for index, variable in enumerate(scaler._variables[: len(store.keys())]):
        variable.assign(store[str(index)])


def _make_split_function(make_train_function: Any, model: Any, force: bool = False) -> Any:
    if not model.jit_compile:
        return make_train_function(model, force)
    with _replaced(model, "train_step", _split(model)), _replaced(model, "_jit_compile", False):
        return make_train_function(model, force)


def _split(model: Any) -> Callable[[Any], Any]:
    """The model's `train_step` under XLA, with the optimizer's step moved out and after it."""
    train_step, optimizer = model.train_step, model.optimizer
    variables: list[Any] = []

    def until_the_step(data: Any) -> Any:
        gradients = []

        def record(grads: Any, trainable_variables: Any = None) -> None:
            gradients.append(list(grads))
            variables.append(trainable_variables)

        variables.clear()
        with _replaced(optimizer, "apply", record):
            return train_step(data), gradients

    @tf.autograph.experimental.do_not_convert
    def split_step(data: Any) -> Any:
        if not optimizer.built:
            # An unbuilt LossScaleOptimizer would be traced with its first scale as a constant.
            tf.function(until_the_step).get_concrete_function(data)
            optimizer.build(list(variables[0] or model.trainable_variables))
        logs, gradients = tf.function(until_the_step, jit_compile=True)(data)
        for grads, trainable_variables in zip(gradients, variables, strict=True):
            optimizer.apply(grads, trainable_variables)
        return logs

    return split_step  # type: ignore[no-any-return]


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
