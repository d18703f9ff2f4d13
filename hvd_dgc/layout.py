"""Layouts: the tables that tell the kernels what each tensor sends, and where it lies."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import ceil, prod

import numpy as np
from numpy.typing import NDArray

from hvd_dgc.native.abi import TILE, DType, Head, Route, Row

WORD = 8  # Payloads travel as 64-bit integers, and their sections start on such a boundary.
MAX_TENSOR_SIZE = 2**32 - 1  # The kernels count a tensor's values in 32 bits.


@dataclass(frozen=True)
class TensorSpec:
    """All that the methods know of a parameter."""

    name: str
    shape: tuple[int, ...]  # in memory order
    dtype: DType
    settings: int  # which of the step's Settings it follows
    note: int  # its row of the ledger
    shard: int = 0  # on two levels, which of a host's ranks sends it
    compressed: bool = False  # sparse steps select among its values
    rounded: bool = False  # sparse steps may send its values as one byte each

    def __post_init__(self) -> None:
        if self.size > MAX_TENSOR_SIZE:
            raise ValueError(f"{self.name} has {self.size:,} values; the limit is 2**32 - 1")

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True, eq=False)
class Layout:
    """The description of one kernel call."""

    head: Head
    rows: tuple[Row, ...]
    shard_starts: tuple[int, ...] = (0,)

    @cached_property
    def table(self) -> NDArray[np.int64]:
        bounds = *self.shard_starts, self.head.payload_bytes
        return np.fromiter(chain(self.head, *self.rows, bounds), np.int64)

    @property
    def summed_bytes(self) -> int:
        return 4 * self.head.sum32_size + 8 * self.head.sum64_size


def gathered_bytes(row: Row) -> int:
    """What a row takes of a payload."""
    return sum(_sections(row).values())


def in_payload(rows: Iterable[Row], start: int) -> tuple[list[Row], int]:
    """Gives the rows their places from `start` on. Returns them, and where they end."""
    placed = []
    for row in rows:
        offsets = {}
        for section, length in _sections(row).items():
            offsets[section] = start
            start += length
        placed.append(row._replace(**offsets))  # type: ignore[arg-type]
    return placed, start


def in_sums(rows: Iterable[Row]) -> tuple[list[Row], int, int]:
    """Gives the rows their places in the allreduce buffers. Returns them, and the two sizes."""
    placed, sizes = [], {DType.float32: 0, DType.float64: 0}
    for row in rows:
        state = row.dtype.state
        placed.append(row._replace(route=Route.SUMMED, values_at=sizes[state] * state.itemsize))
        sizes[state] += row.size
    return placed, sizes[DType.float32], sizes[DType.float64]


def fingerprint(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _sections(row: Row) -> dict[str, int]:
    width, rounded = row.dtype.state.itemsize, row.route is Route.ROUNDED
    lengths = {
        "ladder_at": 2 * width if rounded else 0,
        "values_at": (row.k or row.size) * (1 if rounded else width),
        "starts_at": 4 * (ceil(row.size / TILE) + 1) if row.k else 0,
        "indices_at": 2 * row.k,
    }
    return {section: ceil(length / WORD) * WORD for section, length in lengths.items()}
