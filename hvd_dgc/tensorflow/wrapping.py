"""`DistributedOptimizer` for Keras 3, and `load_model`."""

import json
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module
from os import PathLike
from typing import Any

import horovod.tensorflow as hvd
import keras

from hvd_dgc import checks
from hvd_dgc._keras import methods
from hvd_dgc._keras.optimizer import Fused, keras_variables, rebuilt, require_keras3
from hvd_dgc.compressor import DGC
from hvd_dgc.exchange import TwoLevel
from hvd_dgc.state import check_version
from hvd_dgc.tensorflow.communicator import HorovodCommunicator
from hvd_dgc.tensorflow.optimizers import ASSET, Compressed, Dense, DenseFused, Distributed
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
) -> Any:
    """A copy of a Keras 3 optimizer that averages over the workers, with or without `DGC(...)`.

    The arguments are Horovod's. No variable is local, so `scale_local_gradients` has none to scale.
    """
    arguments = dict(locals())
    require_keras3(optimizer)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = DistributedOptimizer(**arguments | {"optimizer": optimizer.inner_optimizer})
        return _scaled_like(optimizer, inner)
    if isinstance(optimizer, Distributed):
        raise TypeError("This optimizer is distributed already.")
    if num_groups or groups:
        raise ValueError("groups and num_groups are not supported with Keras 3.")
    passes = checks.whole_number("backward_passes_per_step", backward_passes_per_step, least=1)
    factor = checks.predivide_factor(hvd, op, gradient_predivide_factor)

    compresses = isinstance(compression, DGC)
    mixin = Compressed if compresses else DenseFused if isinstance(optimizer, Fused) else Dense
    accumulation = (optimizer.gradient_accumulation_steps or 1) * passes
    cls: type = type(optimizer)
    wrapped = rebuilt(
        _subclass(mixin, cls),
        optimizer,
        name=name or optimizer.name,
        gradient_accumulation_steps=accumulation if accumulation > 1 else None,
    )
    dense_compression = hvd.Compression.none if compresses else compression
    transport = (dense_compression, factor, sparse_as_dense, device_dense, device_sparse)
    two_level = None
    if compresses and (hosts := Hosts.find(hvd, process_set, compression.hierarchical)):
        levels = (HorovodCommunicator(level, *transport) for level in (hosts.own, hosts.leaders))
        two_level = TwoLevel(next(levels), next(levels), hosts.index, hosts.count)
    wrapped.connect(
        HorovodCommunicator(lambda: process_set, *transport),
        two_level,
        {
            "op": op,
            "backward_passes_per_step": passes,
            "average_aggregated_gradients": average_aggregated_gradients,
        },
    )
    if compresses:
        wrapped._method, wrapped._options = _method_of(optimizer), compression
    if optimizer.built:
        _continue(wrapped, optimizer)
    return wrapped


def load_model(
    filepath: str | PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = None,
) -> Any:
    """Loads a `.keras` file and makes its optimizer distributed. It is not a collective.

    By default the optimizer has the DGC options that it was saved with, or no compression.
    """
    objects = {cls.__name__: cls for cls in custom_optimizers or ()} | dict(custom_objects or {})
    import_module("hvd_dgc._keras.layerwise")  # registers LARS and LAMB with Keras
    record = _read_record(filepath)
    with warnings.catch_warnings():
        if record:
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        model = keras.saving.load_model(filepath, custom_objects=objects)
    if not getattr(model, "optimizer", None):
        return model

    options = record.get("dgc")
    if options and compression is None:
        flagged = zip(model.trainable_variables, options["exclude"] or (), strict=False)
        excluded = {id(variable) for variable, flag in flagged if flag}
        compression = DGC(**options | {"exclude": lambda _, variable: id(variable) in excluded})
    elif options and not isinstance(compression, DGC):
        raise ValueError(
            "This file's optimizer state is DGC's. Pass compression=DGC(...), or none."
        )
    arguments = record.get("arguments", {})
    model.optimizer = DistributedOptimizer(
        model.optimizer, compression=compression or hvd.Compression.none, **arguments
    )
    if record:
        model.load_weights(filepath)
    return model


def _read_record(filepath: str | PathLike[str]) -> dict[str, Any]:
    """What a distributed optimizer saved of its arguments, if the file has one."""
    if not zipfile.is_zipfile(filepath):
        return {}
    with zipfile.ZipFile(filepath) as archive:
        for folder in ("assets/optimizer", "assets/optimizer/inner_optimizer"):
            if f"{folder}/{ASSET}" in archive.namelist():
                record: dict[str, Any] = json.loads(archive.read(f"{folder}/{ASSET}"))
                check_version(record["version"])
                return record
    return {}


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
