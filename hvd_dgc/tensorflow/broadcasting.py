"""Makes all ranks start from the root's state."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from hvd_dgc._keras.state import raw
from hvd_dgc._keras.sync import has_servers
from hvd_dgc.errors import ExchangeError

Companion = Callable[[int, hvd.ProcessSet], None]


def register(variable: tf.Variable, companion: Companion) -> None:
    """Has a method called before any broadcast that includes this variable."""
    variable.dgc_companion = weakref.WeakMethod(companion)


@tf.autograph.experimental.do_not_convert
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    inplace: bool = False,
) -> Any:
    """Horovod's function, which also takes Keras 3 variables, bfloat16 and unsigned seeds.

    It matches variables by position, since a loaded model's names differ from a new one's.
    """
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return hvd.broadcast_variables(variables, root_rank, process_set, inplace)
    for index, variable in enumerate(map(raw, variables)):
        if (reference := getattr(variable, "dgc_companion", None)) and (companion := reference()):
            companion(root_rank, process_set)
        name = f"dgc_variable{index}"
        if variable.dtype in (tf.bfloat16, tf.uint32, tf.uint64):
            words = roots_value(tf.bitcast(variable, tf.uint8), name, root_rank, process_set)
            variable.assign(tf.bitcast(words, variable.dtype))
        elif inplace:
            hvd.broadcast_([variable], root_rank, name, process_set)
        elif variable.shape.num_elements():
            variable.assign(roots_value(variable, name, root_rank, process_set))
    return None


def roots_value(value: Any, name: str, root_rank: int, process_set: hvd.ProcessSet) -> tf.Tensor:
    return hvd.broadcast(value, root_rank, name, ignore_name_scope=True, process_set=process_set)


def before_first_step(
    model: Any, root_rank: int, local: Iterable[Any] = (), device: str = ""
) -> None:
    """Arranges the broadcast of a model and its optimizers. Call it when `fit` begins.

    It waits for the first batch: other callbacks may still load weights, and a model may need
    data to make its variables.
    """
    if has_servers(model.optimizer):
        return  # they are not in `fit`, and training with them starts from rank 0's model anyway
    # BackupAndRestore has set this already if it comes first among the callbacks.
    model._initial_epoch = hvd.broadcast_object(model._initial_epoch, root_rank, name="dgc_epoch")
    train_function = model.train_function

    def first_step(batches: Any) -> Any:
        model.train_function = train_function
        if len(set(hvd.allgather_object(model._initial_epoch, name="dgc_epochs"))) > 1:
            raise ExchangeError(
                "The ranks start at different epochs. Put BackupAndRestore before "
                "BroadcastGlobalVariablesCallback in the list of callbacks."
            )
        if not model.built:
            batch = next(batches)
            batches = itertools.chain([batch], batches)
            with suppress(NotImplementedError):  # a model may have no `call`, only a `train_step`
                model(keras.utils.unpack_x_y_sample_weight(batch)[0])
        skipped = {id(raw(variable)) for variable in local}
        with tf.device(device):
            broadcast_variables(
                [v for v in _variables_of(model) if id(raw(v)) not in skipped], root_rank
            )
        return train_function(batches)

    model.train_function = first_step


def _variables_of(model: Any) -> list[Any]:
    """Without the seeds of dropout layers, which should differ between ranks."""
    optimizer = model.optimizer
    # After loading on the root alone, only its optimizer would have variables.
    if any(hvd.allgather_object(optimizer.built, name="dgc_built")) and not optimizer.built:
        optimizer.build(model.trainable_variables)
    return [*model.weights, *optimizer.variables]
