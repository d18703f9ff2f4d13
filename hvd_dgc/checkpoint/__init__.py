"""Checkpoints of all ranks in one file, which only rank 0 needs to reach.

Rank 0 holds one other rank's array at a time. An array that is the same everywhere is stored once.
"""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvd_dgc.checkpoint import file
from hvd_dgc.courier import Bytes, Courier
from hvd_dgc.errors import CheckpointError
from hvd_dgc.state import Resize

Arrays = dict[str, NDArray[Any]]


@dataclass
class Snapshot:
    """One rank's state. `structure` is JSON, and the same on all workers."""

    structure: Any = None
    arrays: Arrays = field(default_factory=dict)
    resize: dict[str, Resize] = field(default_factory=dict)  # by default, Resize.COPY_BY_RANK
    shards: dict[str, int] = field(default_factory=dict)  # which of a host's ranks has the array
    server_structure: Any = None  # in a loaded one, what this rank saved as a server


class Place(NamedTuple):
    """A rank that is neither a worker nor a server with state of its own saves nothing."""

    worker: int | None  # on two levels, the workers are hosts
    server: int | None = None
    servers: int = 0  # the number that have state of their own


def save(
    path: str | PathLike[str],
    courier: Courier,
    framework: str,
    place: Place,
    take: Callable[[], Snapshot],
) -> None:
    """The workers' snapshots must hold the same arrays. A server's holds its optimizer alone."""
    snapshot = Snapshot()
    entries: list[dict[str, Any]] = []
    with courier.attempt("collect its state"):
        if place.worker is not None or place.server is not None:
            snapshot = take()
        entries = [
            {
                "name": name,
                "dtype": array.dtype.str,
                "shape": array.shape,
                "resize": snapshot.resize.get(name, Resize.COPY_BY_RANK).name,
                "server": place.server,
                "shard": snapshot.shards.get(name, 0),
            }
            for name, array in snapshot.arrays.items()
        ]
    courier.raise_failures(CheckpointError)
    reports = courier.gather([place, _digest(repr(entries).encode())])
    places = [Place(*theirs) for theirs, _ in reports]
    workers = {rank: p.worker for rank, p in enumerate(places) if p.worker is not None}
    servers = [rank for rank, p in enumerate(places) if p.server is not None]
    first = min(workers)
    with courier.attempt("save"):
        if courier.rank in workers and reports[courier.rank][1] != reports[first][1]:
            raise ValueError(f"its model or optimizer holds other arrays than rank {first}'s")
    courier.raise_failures(CheckpointError)

    speaks = courier.rank in (first, *servers)
    outlines = courier.gather([snapshot.structure, entries] if speaks else None)
    buffers = {
        (place.server, name): np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for name, array in snapshot.arrays.items()
    }
    entries = [entry for rank in (first, *servers) for entry in outlines[rank][1]]
    digests = courier.gather([_digest(buffer.data) for buffer in buffers.values()])
    for index, entry in enumerate(entries):
        shard = entry.pop("shard")
        if entry["server"] is not None:
            entry["ranks"] = [servers[entry["server"]]]
        elif len({digests[rank][index] for rank in workers}) > 1:
            entry["ranks"] = [ranks[shard] for ranks in _holders(Resize[entry["resize"]], workers)]
        else:
            entry["ranks"] = [first]
    manifest = {
        "framework": framework,
        "structure": outlines[first][0],
        "servers": [outlines[rank][0] for rank in servers],
        "arrays": entries,
    }
    _write(Path(path), courier, manifest, buffers)


def load(
    path: str | PathLike[str],
    courier: Courier,
    framework: str,
    place: Place,
    restore: Callable[[Snapshot], None],
) -> None:
    """Calls `restore` only when every rank has all of its arrays.

    A server gets a worker's snapshot, in which its own arrays replace those of the same name.
    """
    task, manifest = f"read {path}", None
    with ExitStack() as stack:
        if courier.rank == 0:
            with courier.attempt(task):
                reader = stack.enter_context(closing(file.Reader(Path(path), framework)))
                manifest = reader.manifest
                if courier.size > 1:  # one rank may load any, to evaluate it
                    _check_servers(manifest, place.servers)
        courier.raise_failures(CheckpointError)
        places, (manifest, *_) = zip(*courier.gather([place, manifest]), strict=True)
        workers = {rank: rank if w is None else w for rank, (w, _, _) in enumerate(places)}
        snapshot = Snapshot(manifest["structure"])
        if place.server in range(len(manifest["servers"])):
            snapshot.server_structure = manifest["servers"][place.server]
        for index, entry in enumerate(manifest["arrays"]):
            if entry["server"] is not None:
                holders = [
                    [r for r, (_, server, _) in enumerate(places) if server == entry["server"]]
                ]
            elif len(entry["ranks"]) > 1:
                holders = _holders(Resize[entry["resize"]], workers)
            else:
                holders = [list(workers)]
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
    courier.raise_failures(CheckpointError)
    with courier.attempt(f"load {path}"):
        restore(snapshot)
    courier.raise_failures(CheckpointError)


def _write(
    path: Path, courier: Courier, manifest: dict[str, Any], buffers: dict[Any, Bytes]
) -> None:
    task = f"write {path}"
    with ExitStack() as stack:
        if courier.rank == 0:
            with courier.attempt(task):
                writer = stack.enter_context(closing(file.Writer(path, manifest)))
        for index, entry in enumerate(manifest["arrays"]):
            for rank in entry["ranks"]:
                if courier.rank == rank:
                    buffer = buffers[entry["server"], entry["name"]]
                else:
                    buffer = np.empty(file.byte_count(entry), np.uint8)
                courier.send(buffer, rank, 0)
                if courier.rank == 0 and not courier.has_failed:
                    with courier.attempt(task):
                        writer.write(file.member(index, rank), buffer)
        if courier.rank == 0 and not courier.has_failed:
            with courier.attempt(task):
                writer.finish()
    courier.raise_failures(CheckpointError)


def _check_servers(manifest: dict[str, Any], servers: int) -> None:
    """An optimizer's moments cannot be dealt out again. One without any has nothing to lose."""
    saved = len(manifest["servers"])
    held = any(entry["server"] is not None and entry["shape"] for entry in manifest["arrays"])
    if held and saved != servers:
        raise ValueError(f"its optimizer state needs sync=AsyncSGD(servers={saved})")


def _holders(resize: Resize, workers: Mapping[int, int]) -> list[list[int]]:
    """The ranks, in groups that share one array."""
    groups: dict[int, list[int]] = {}
    for rank, worker in workers.items():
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
