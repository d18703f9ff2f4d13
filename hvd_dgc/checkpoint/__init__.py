"""Checkpoints of all ranks in one file, which only rank 0 needs to reach.

Rank 0 holds one other rank's array at a time. An array that is the same everywhere is stored once.
"""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvd_dgc.checkpoint import file
from hvd_dgc.checkpoint.courier import Bytes, Courier
from hvd_dgc.state import Resize

Arrays = dict[str, NDArray[Any]]


@dataclass
class Snapshot:
    """One rank's state. `structure` is JSON, and the same on all ranks."""

    structure: Any = None
    arrays: Arrays = field(default_factory=dict)
    resize: dict[str, Resize] = field(default_factory=dict)  # by default, Resize.COPY_BY_RANK


def save(
    path: str | PathLike[str],
    courier: Courier,
    framework: str,
    worker: int,
    take: Callable[[], Snapshot],
) -> None:
    """`worker` is this rank's number among the workers, which on two levels are hosts."""
    with courier.attempt("collect its state"):
        snapshot = take()
        entries = [
            {
                "name": name,
                "dtype": array.dtype.str,
                "shape": array.shape,
                "resize": snapshot.resize.get(name, Resize.COPY_BY_RANK).name,
            }
            for name, array in snapshot.arrays.items()
        ]
    courier.raise_failures()
    workers, outlines = zip(*courier.gather([worker, _digest(repr(entries).encode())]), strict=True)
    with courier.attempt("save"):
        if outlines[courier.rank] != outlines[0]:
            raise ValueError("its model or optimizer holds other arrays than rank 0's")
    courier.raise_failures()

    buffers = [np.ascontiguousarray(a).reshape(-1).view(np.uint8) for a in snapshot.arrays.values()]
    for entry, buffer in zip(entries, buffers, strict=True):
        differs = len(set(courier.gather(_digest(buffer.data)))) > 1
        holders = _holders(Resize[str(entry["resize"])], workers)
        entry["ranks"] = [ranks[0] for ranks in holders] if differs else [0]

    task = f"write {path}"
    with ExitStack() as stack:
        if courier.rank == 0:
            with courier.attempt(task):
                manifest = {
                    "framework": framework,
                    "structure": snapshot.structure,
                    "arrays": entries,
                }
                writer = stack.enter_context(closing(file.Writer(Path(path), manifest)))
        for index, (entry, own) in enumerate(zip(entries, buffers, strict=True)):
            for rank in entry["ranks"]:
                buffer = own if courier.rank == rank else np.empty_like(own)
                courier.send(buffer, rank, 0)
                if courier.rank == 0 and not courier.has_failed:
                    with courier.attempt(task):
                        writer.write(file.member(index, rank), buffer)
        if courier.rank == 0 and not courier.has_failed:
            with courier.attempt(task):
                writer.finish()
    courier.raise_failures()


def load(
    path: str | PathLike[str],
    courier: Courier,
    framework: str,
    worker: int,
    restore: Callable[[Snapshot], None],
) -> None:
    """Calls `restore` only when every rank has all of its arrays."""
    task, manifest = f"read {path}", None
    with ExitStack() as stack:
        if courier.rank == 0:
            with courier.attempt(task):
                reader = stack.enter_context(closing(file.Reader(Path(path), framework)))
                manifest = reader.manifest
        courier.raise_failures()
        workers, (manifest, *_) = zip(*courier.gather([worker, manifest]), strict=True)
        snapshot = Snapshot(manifest["structure"])
        for index, entry in enumerate(manifest["arrays"]):
            resize = Resize[entry["resize"]]
            holders = (
                _holders(resize, workers) if len(entry["ranks"]) > 1 else [range(courier.size)]
            )
            for holder, ranks in enumerate(holders):
                buffer = np.zeros(file.byte_count(entry), np.uint8)
                if courier.rank == 0:
                    with courier.attempt(task):
                        _fill(buffer, reader, index, holder, len(holders))
                if len(ranks) == courier.size:
                    courier.broadcast(buffer)
                for rank in ranks if len(ranks) < courier.size else ():
                    courier.send(buffer, 0, rank)
                if courier.rank in ranks:
                    snapshot.arrays[entry["name"]] = buffer.view(entry["dtype"]).reshape(
                        entry["shape"]
                    )
    courier.raise_failures()
    with courier.attempt(f"load {path}"):
        restore(snapshot)
    courier.raise_failures()


def _holders(resize: Resize, workers: tuple[int, ...]) -> list[Any]:
    """The ranks, in groups that hold the same array."""
    groups: dict[int, list[int]] = {}
    for rank, worker in enumerate(workers):
        groups.setdefault(worker if resize.by_worker else rank, []).append(rank)
    return list(groups.values())


def _fill(buffer: Bytes, reader: file.Reader, index: int, holder: int, holders: int) -> None:
    """What one of the new holders of an array takes from the saved ones."""
    entry = reader.manifest["arrays"][index]
    saved = entry["ranks"]
    if len(saved) == holders or not Resize[entry["resize"]].keeps_mean:
        buffer[:] = reader.read(index, saved[holder % len(saved)])
        return
    total = buffer.view(entry["dtype"])
    for rank in saved[holder::holders]:
        total += reader.read(index, rank).view(total.dtype)
    total *= holders / len(saved)


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()
