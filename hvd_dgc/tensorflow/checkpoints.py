"""`save_checkpoint` and `load_checkpoint`."""

from functools import partial
from os import PathLike
from typing import Any

import horovod.tensorflow as hvd
import numpy as np

from hvd_dgc import checkpoint
from hvd_dgc._keras.optimizer import Fused
from hvd_dgc._keras.patches import unwrapped
from hvd_dgc._keras.replica import compiled_with
from hvd_dgc._keras.state import VERSION_KEY
from hvd_dgc._keras.sync import SYNC_PREFIX, Synced
from hvd_dgc.checkpoint import Place, Snapshot
from hvd_dgc.state import THIS_PROCESS, Resize, resize_of
from hvd_dgc.sync.cadence import check_fit
from hvd_dgc.tensorflow.communicator import KerasCourier


def save_checkpoint(path: str | PathLike[str], model: Any, optimizer: Any) -> None:
    """Saves every rank's model and optimizer to one file on rank 0. Call it on all ranks."""
    _meet(path, model, optimizer, saving=True)
    _save(path, model, optimizer)


def load_checkpoint(path: str | PathLike[str], model: Any, optimizer: Any) -> None:
    """Loads what `save_checkpoint` wrote, at any number of ranks. Call it on all ranks."""
    _meet(path, model, optimizer, saving=False)
    _load(path, model, optimizer)


def attend(path: str, optimizer: Any, saving: bool) -> None:
    """The part of a rank that is in `serve` or `finish`."""
    (_save if saving else _load)(path, None, optimizer)


def _meet(path: str | PathLike[str], model: Any, optimizer: Any, *, saving: bool) -> None:
    if isinstance(inner := unwrapped(optimizer), Synced):
        _optimizers(model, optimizer)
        inner.cadence.before_checkpoint(str(path), saving=saving)


def _save(path: str | PathLike[str], model: Any, optimizer: Any) -> None:
    place = _place(optimizer, model)
    model = None if place.worker is None else model
    checkpoint.save(path, KerasCourier(), "tensorflow", place, lambda: take(model, optimizer))


def _load(path: str | PathLike[str], model: Any, optimizer: Any) -> None:
    place = _place(optimizer, model)
    checkpoint.load(
        path,
        KerasCourier(),
        "tensorflow",
        place,
        partial(restore, model, optimizer, ranks=hvd.size()),
    )


def take(model: Any, optimizer: Any) -> Snapshot:
    snapshot = Snapshot()
    variables = [] if model is None else model.variables
    arrays = {f"model/{index}": variable.numpy() for index, variable in enumerate(variables)}
    for part, owner in _optimizers(model, optimizer).items():
        store: dict[str, Any] = {}
        owner.save_own_variables(store)
        arrays |= {f"{part}/{key}": array for key, array in store.items()}
    shards = inner.shards() if isinstance(inner := unwrapped(optimizer), Fused) else []
    for name, array in arrays.items():
        snapshot.arrays[name] = np.asarray(
            array, np.float32 if array.dtype.name == "bfloat16" else None
        )
        if name.startswith("optimizer/own."):
            _, index, slot = name.split(".")
            snapshot.resize[name], snapshot.shards[name] = resize_of(slot), shards[int(index)]
        elif name.startswith("optimizer/accumulated_gradients."):
            snapshot.resize[name] = Resize.MEAN_BY_RANK
    return snapshot


def restore(model: Any, optimizer: Any, snapshot: Snapshot, ranks: int = 1) -> None:
    def part(folder: str) -> dict[str, Any]:
        named = ((name.partition("/"), array) for name, array in snapshot.arrays.items())
        return {key: array for (head, _, key), array in named if head == folder}

    variables, weights = ([], []) if model is None else (model.variables, part("model").values())
    if len(weights) != len(variables):
        raise ValueError(f"it has {len(weights)} variables, and the model {len(variables)}")
    for variable, array in zip(variables, weights, strict=True):
        if array.shape != tuple(variable.shape):
            raise ValueError(
                f"{variable.path} is {array.shape} in the file, but {variable.shape} in the model"
            )
    cadence = getattr(unwrapped(optimizer), "cadence", None)
    of_sync = [key for key in part("optimizer") if key.startswith(SYNC_PREFIX)]
    check_fit([key.removeprefix(SYNC_PREFIX) for key in of_sync], cadence, ranks)
    for name, owner in _optimizers(model, optimizer).items():
        store = {key: array for key, array in part(name).items() if cadence or key not in of_sync}
        if VERSION_KEY in store:
            # Each rank has been given its own share.
            store["hvd_dgc.process"] = np.frombuffer(THIS_PROCESS.encode(), np.uint8)
        if (
            name == "optimizer"
            and not isinstance(owner, Fused)
            and len(store.keys() - of_sync) != len(owner.variables)
        ):
            raise ValueError("it holds the state of another kind of optimizer")
        owner.load_own_variables(store)
    for variable, array in zip(variables, weights, strict=True):
        variable.assign(array)
    if cadence:
        cadence.after_loading()


def _optimizers(model: Any, optimizer: Any) -> dict[str, Any]:
    """The optimizer and its loss scaler, built. `compile` may have added the scaler unasked."""
    inner = unwrapped(optimizer)
    outer = model.optimizer if unwrapped(getattr(model, "optimizer", None)) is inner else optimizer
    if not outer.built:
        outer.build((model or compiled_with(inner)).trainable_variables)
    return {"optimizer": inner} | ({} if outer is inner else {"scaler": outer})


def _place(optimizer: Any, model: Any) -> Place:
    if isinstance(inner := unwrapped(optimizer), Synced):
        place = inner.cadence.place
        return place._replace(worker=None) if model is None else place
    two_level = getattr(inner, "_two_level", None)
    return Place(two_level.seat.worker if two_level else hvd.rank())
