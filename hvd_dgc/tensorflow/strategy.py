"""`distribute`."""

from collections.abc import Callable
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from hvd_dgc._keras import methods, techniques
from hvd_dgc._keras.optimizer import require_keras3
from hvd_dgc.strategy import DistributedStrategy
from hvd_dgc.strategy.builder import Builder
from hvd_dgc.tensorflow.broadcasting import broadcast_variables
from hvd_dgc.tensorflow.communicator import HorovodCommunicator, KerasCourier
from hvd_dgc.tensorflow.elastic import TensorFlowKerasState
from hvd_dgc.tensorflow.trials import Trials
from hvd_dgc.tensorflow.wrapping import DistributedOptimizer
from hvd_dgc.topology import is_elastic


def distribute(model: Any, optimizer: Any, strategy: DistributedStrategy) -> tuple[Any, Any]:
    """Applies a strategy, and gives every rank rank 0's weights. Call it on all ranks.

    The model is changed in place. Compile it with the returned optimizer and call `fit`, or call
    `optimizer.minimize` in a loop of your own.
    """
    require_keras3(optimizer)
    if not model.built:
        raise ValueError("Build the model first: give it a keras.Input, or call it on a batch.")
    builder = Builder(strategy, "tensorflow", hvd, KerasCourier(), techniques.layers_of(model))
    strategy = builder.strategy
    given = f"{type(optimizer).__name__}({optimizer.get_config()})", techniques.describe(model)
    if strategy.fuse_all_optimizer_ops and not builder.uses_kernels:
        raise ValueError(
            "fuse_all_optimizer_ops needs dgc, lars or lamb: Keras fuses no optimizer."
        )
    if not is_elastic():  # or else the elastic state does it
        has_state = any(KerasCourier().gather(optimizer.built))
        if has_state and not optimizer.built:
            optimizer.build(model.trainable_variables)
        broadcast_variables([*model.weights, *optimizer.variables * has_state], root_rank=0)

    optimizer = builder.layerwise(optimizer)
    if strategy.auto:
        method, forms = (
            methods.of(optimizer),
            [(w.shape, w.dtype) for w in model.trainable_variables],
        )
        builder.resolve_auto(method.rule(optimizer) if method else None, Trials(forms))
    optimizer = DistributedOptimizer(
        optimizer,
        compression=builder.compression(),
        backward_passes_per_step=builder.passes,
        average_aggregated_gradients=True,
        sync=builder.sync(),
    )
    if strategy.amp:
        techniques.mix_precision(model)
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, strategy.amp_loss_scaling)
    if not optimizer.built:
        optimizer.build(model.trainable_variables)
    if strategy.sync_batch_norm:
        workers = HorovodCommunicator(lambda: hvd.global_process_set)
        techniques.synchronize_batch_norm(model, lambda x, name: workers.allreduce(x, name)())
    for layer in builder.recomputed:
        techniques.recompute(layer)
    techniques.set_compile_options(model, **_compile_options(builder))
    if model.compiled:
        model.optimizer = optimizer

    # Set past Keras's tracking, which would try to save them.
    vars(optimizer).update(
        minimize=_Minimize(model, optimizer, compiles=builder.compiles),
        job_info=builder.job_info(*given, techniques.describe(model)),
    )
    if strategy.elastic:
        vars(optimizer)["elastic_state"] = TensorFlowKerasState(model, optimizer, epoch=0, batch=0)
    return model, optimizer


class _Minimize:
    def __init__(self, model: Any, optimizer: Any, *, compiles: bool) -> None:
        self._model, self._optimizer, self._compiles = model, optimizer, compiles
        self._differentiate = (
            tf.function(self._gradients, jit_compile=True) if compiles else self._gradients
        )

    def __call__(self, loss: Any, *inputs: Any, tape: tf.GradientTape | None = None) -> Any:
        """Scales, differentiates and applies `loss(*inputs)`, or a loss that `tape` has recorded.

        Returns the loss.
        """
        if callable(loss):
            loss, gradients = self._differentiate(loss, *inputs)
        elif tape is None or self._compiles:
            raise TypeError(
                "Give minimize a function that computes the loss. Without fusion, a loss and the "
                "tape that recorded it will do too."
            )
        else:
            gradients = self._scaled_gradients(loss, tape)
        self._optimizer.apply(gradients, self._model.trainable_variables)
        return loss

    def _gradients(self, function: Callable[..., tf.Tensor], *inputs: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = function(*inputs)
        return loss, self._scaled_gradients(loss, tape)

    def _scaled_gradients(self, loss: tf.Tensor, tape: tf.GradientTape) -> Any:
        scale = self._optimizer.scale_loss(tf.ones_like(loss))
        return tape.gradient(loss, self._model.trainable_variables, output_gradients=scale)


def _compile_options(builder: Builder) -> dict[str, Any]:
    strategy, options = builder.strategy, dict[str, Any]()
    if builder.compiles or strategy.sync_batch_norm or strategy.sequential_execution:
        options["jit_compile"] = builder.compiles
    if strategy.sequential_execution:
        options["run_eagerly"] = True
    if strategy.num_iteration_per_drop_scope > 1:
        options["steps_per_execution"] = strategy.num_iteration_per_drop_scope
    return options
