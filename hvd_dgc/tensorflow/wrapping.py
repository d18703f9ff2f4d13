"""`DistributedOptimizer` for Keras 3."""

from functools import cache
from typing import Any

import horovod.tensorflow as hvd
import keras

from hvd_dgc import checks
from hvd_dgc._keras import methods
from hvd_dgc._keras.optimizer import Fused, keras_variables, rebuilt, require_keras3
from hvd_dgc._keras.sync import Synced
from hvd_dgc._keras.wrapper import Aggregation
from hvd_dgc.compressor import DGC
from hvd_dgc.exchange import TwoLevel
from hvd_dgc.sync import Sync, check_arguments
from hvd_dgc.tensorflow import checkpoints
from hvd_dgc.tensorflow.communicator import HorovodCommunicator, KerasCourier, eager_means
from hvd_dgc.tensorflow.compressed import Compressed
from hvd_dgc.tensorflow.distributed import Dense, DenseFused, Distributed
from hvd_dgc.topology import Hosts


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = hvd.Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = hvd.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    scale_local_gradients: bool = True,
    sync: Sync | None = None,
) -> Any:
    """A copy of a Keras 3 optimizer that averages over the workers, with or without `DGC(...)`.

    All arguments but `sync` are Horovod's. No variable is local, so `scale_local_gradients` has
    none to scale.
    """
    arguments = dict(locals())
    require_keras3(optimizer)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = DistributedOptimizer(**arguments | {"optimizer": optimizer.inner_optimizer})
        return _scaled_like(optimizer, inner)
    if isinstance(optimizer, Distributed | Synced):
        raise TypeError("This optimizer is distributed already.")
    if num_groups or groups:
        raise ValueError("groups and num_groups are not supported with Keras 3.")
    passes = checks.whole_number("backward_passes_per_step", backward_passes_per_step, least=1)
    factor = checks.predivide_factor(hvd, op, gradient_predivide_factor)

    compresses = isinstance(compression, DGC)
    mixin: type = (
        Compressed if compresses else DenseFused if isinstance(optimizer, Fused) else Dense
    )
    if sync is not None:
        check_arguments(hvd, arguments)
        mixin = Synced
    accumulation = (optimizer.gradient_accumulation_steps or 1) * passes
    cls: type = type(optimizer)
    wrapped = rebuilt(
        _subclass(mixin, cls),
        optimizer,
        name=name or optimizer.name,
        gradient_accumulation_steps=accumulation if accumulation > 1 else None,
    )
    aggregation = Aggregation(op, passes, average_aggregated_gradients)
    if sync is not None:
        dgc = compression if compresses else None
        wrapped.connect(sync, dgc, KerasCourier(), aggregation, eager_means, checkpoints.attend)
    else:
        dense_compression = hvd.Compression.none if compresses else compression
        transport = (dense_compression, factor, sparse_as_dense, device_dense, device_sparse)
        two_level = None
        if compresses and (hosts := Hosts.find(hvd, process_set, compression.hierarchical)):
            host, across = (HorovodCommunicator(x, *transport) for x in (hosts.own, hosts.across))
            two_level = TwoLevel(host, across, hosts.seat)
        wrapped.connect(
            HorovodCommunicator(lambda: process_set, *transport), two_level, aggregation
        )
        if compresses:
            wrapped._method, wrapped._options = _method_of(optimizer), compression
    if optimizer.built:
        _continue(wrapped, optimizer)
    return wrapped


@cache
def _subclass(mixin: type, cls: type) -> type:
    """It keeps the name, so that Keras saves it as the class that it extends."""
    return type(cls.__name__, (mixin, cls), {"__module__": cls.__module__})


def _method_of(optimizer: Any) -> methods.Method:
    method = methods.of(optimizer)
    if method is None:
        kind = type(optimizer).__name__
        raise TypeError(
            f"DGC works with SGD, Adam, AdamW, LARS and LAMB, not with the step of {kind}."
        )
    return method


def _continue(wrapped: Any, optimizer: Any) -> None:
    if isinstance(wrapped, Fused):
        wrapped.continue_from(optimizer)
        return
    wrapped.build(optimizer._trainable_variables)
    ours, theirs = keras_variables(wrapped), keras_variables(optimizer)
    for name in ours.keys() & theirs.keys():
        ours[name].assign(theirs[name])
    slots = (
        [variable for variable in x.variables if all(variable is not v for v in common.values())]
        for x, common in ((wrapped, ours), (optimizer, theirs))
    )
    for target, source in zip(*slots, strict=True):
        target.assign(source)


def _scaled_like(scaler: Any, inner: Any) -> Any:
    result = keras.optimizers.LossScaleOptimizer(
        inner, scaler.initial_scale, scaler.dynamic_growth_steps, scaler.name
    )
    if scaler.built:
        result.build(scaler._trainable_variables)
        for target, source in zip(result._variables, scaler._variables, strict=True):
            target.assign(source)
    return result
