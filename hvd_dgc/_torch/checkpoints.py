"""A torch model and optimizer as a checkpoint's snapshot, and back."""

from collections import OrderedDict
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvd_dgc import checkpoint
from hvd_dgc._torch import state_dicts
from hvd_dgc._torch.binding import shards_of
from hvd_dgc.checkpoint import Place, Snapshot
from hvd_dgc.courier import Courier
from hvd_dgc.errors import CheckpointError
from hvd_dgc.exchange import Seat
from hvd_dgc.state import THIS_PROCESS, Resize, resize_of
from hvd_dgc.sync.cadence import check_fit

Path = str | PathLike[str]


def save(path: Path, model: nn.Module | None, optimizer: Optimizer, courier: Courier) -> None:
    """A rank that takes part from `serve` or `finish` has no model, and has met the others."""
    if model is not None:
        _meet(path, optimizer, saving=True)

    def take() -> Snapshot:
        snapshot = Snapshot()
        state = {} if model is None or place.worker is None else {"model": model.state_dict()}
        state["optimizer"] = optimizer.state_dict()
        if hasattr(optimizer, "window_state"):
            state["window"] = optimizer.window_state(with_gradients=any(accumulating))
        snapshot.structure = _encode(state, snapshot, (), shards_of(optimizer, _seat(optimizer)))
        return snapshot

    place = _place(optimizer, model, courier)
    accumulating = courier.gather(getattr(optimizer, "is_accumulating", False))
    checkpoint.save(path, courier, "torch", place, take)


def load(path: Path, model: nn.Module | None, optimizer: Optimizer, courier: Courier) -> None:
    if model is not None:
        _meet(path, optimizer, saving=False)

    def restore(snapshot: Snapshot) -> None:
        state = _decode(snapshot.structure, snapshot)
        state |= _decode(snapshot.server_structure, snapshot) or {}
        cadence = getattr(optimizer, "cadence", None)
        check_fit(state["optimizer"].get(state_dicts.SYNC_KEY, ()), cadence, courier.size)
        if model is not None:
            _check_shapes(state["model"], model.state_dict())
        if extra := state["optimizer"].get(state_dicts.KEY):
            if extra["local"] and not getattr(optimizer, "holds_residuals", False):
                raise ValueError("it holds DGC's state, and this optimizer has no DGC")
            extra["process"] = THIS_PROCESS  # each rank has been given its own share
        optimizer.load_state_dict(state["optimizer"])
        if model is not None:
            model.load_state_dict(state["model"])
        if hasattr(optimizer, "load_window_state") and "window" in state:
            optimizer.load_window_state(state["window"])
        if cadence:
            cadence.after_loading()

    checkpoint.load(path, courier, "torch", _place(optimizer, model, courier), restore)


def _meet(path: Path, optimizer: Optimizer, *, saving: bool) -> None:
    if hasattr(optimizer, "pipeline"):
        raise CheckpointError(
            "With pipeline, the ranks hold different stages. Save each one's state_dict."
        )
    if cadence := getattr(optimizer, "cadence", None):
        cadence.before_checkpoint(str(path), saving=saving)


def _place(optimizer: Optimizer, model: nn.Module | None, courier: Courier) -> Place:
    if cadence := getattr(optimizer, "cadence", None):
        place: Place = cadence.place
        return place._replace(worker=None) if model is None else place
    seat = _seat(optimizer)
    return Place(seat.worker if seat.shards > 1 else courier.rank)


def _seat(optimizer: Optimizer) -> Seat:
    return getattr(optimizer, "seat", Seat())


def _check_shapes(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Torch would find this out only after it has overwritten some of the weights."""
    for name in sorted(saved.keys() | current.keys()):
        theirs, ours = (
            list(getattr(x[name], "shape", ())) if name in x else "missing"
            for x in (saved, current)
        )
        if theirs != ours:
            raise ValueError(f"{name} is {theirs} in the file, but {ours} in the model")


def _encode(value: Any, snapshot: Snapshot, path: tuple[Any, ...], shards: list[int]) -> Any:
    """JSON that keeps tuples and integer keys. Tensors go to the snapshot's arrays."""
    if isinstance(value, Tensor):
        name, tensor = "/".join(map(str, path)), value.detach().to_dense().cpu()
        snapshot.arrays[name] = (
            tensor.float() if tensor.dtype is torch.bfloat16 else tensor
        ).numpy()
        if path[:2] == ("window", "gradients"):
            snapshot.resize[name] = Resize.MEAN_BY_RANK
        elif path[:3] == ("optimizer", state_dicts.KEY, "local"):
            snapshot.resize[name] = resize_of(path[-1])
            snapshot.shards[name] = shards[path[3]]
        return {"tensor": name, "bfloat16": tensor.dtype is torch.bfloat16}
    if isinstance(value, dict):
        items = [
            [key, _encode(item, snapshot, (*path, key), shards)] for key, item in value.items()
        ]
        # A module's state dict carries the versions of its layers' formats.
        return {"dict": items, "metadata": getattr(value, "_metadata", None)}
    if isinstance(value, list | tuple):
        items = [
            _encode(item, snapshot, (*path, index), shards) for index, item in enumerate(value)
        ]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, str | int | float | np.generic | None):
        return value.item() if isinstance(value, np.generic) else value
    raise TypeError(
        f"{'/'.join(map(str, path))} is a {type(value).__name__}, which only pickle can hold"
    )


def _decode(value: Any, snapshot: Snapshot) -> Any:
    match value:
        case {"tensor": name, "bfloat16": is_bfloat16}:
            tensor = torch.from_numpy(snapshot.arrays[name])
            return tensor.bfloat16() if is_bfloat16 else tensor
        case {"dict": items, "metadata": metadata}:
            result = OrderedDict((key, _decode(item, snapshot)) for key, item in items)
            result._metadata = metadata  # type: ignore[attr-defined]
            return result
        case {"tuple": items}:
            return tuple(_decode(items, snapshot))
        case list():
            return [_decode(item, snapshot) for item in value]
    return value
