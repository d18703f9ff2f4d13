"""`load_model`."""

import json
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import horovod.tensorflow as hvd
import keras

from hvd_dgc._keras import layerwise
from hvd_dgc._keras.wrapper import ASSET
from hvd_dgc.compressor import DGC
from hvd_dgc.state import check_version
from hvd_dgc.sync.options import KINDS
from hvd_dgc.tensorflow.wrapping import DistributedOptimizer


def load_model(
    filepath: str | PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = None,
) -> Any:
    """Loads a `.keras` file and makes its optimizer distributed. It is not a collective.

    By default the optimizer has the `sync` and the DGC options that it was saved with.
    """
    objects = {cls.__name__: cls for cls in custom_optimizers or ()} | dict(custom_objects or {})
    record = _read_record(filepath)
    if record and layerwise.__name__.encode() in zipfile.Path(filepath, "config.json").read_bytes():
        # A distributed class is saved under its bare name, which Keras's registry lacks.
        objects |= {"Lars": layerwise.Lars, "Lamb": layerwise.Lamb}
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
    if sync := record.get("sync"):
        arguments["sync"] = KINDS[sync["kind"]](**sync["options"])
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
