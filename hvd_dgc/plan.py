"""Plans: what each tensor sends in one stage of the schedule, and where it lies in the message."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import ceil, prod

import numpy as np
from numpy.typing import NDArray

from hvd_dgc.native.abi import BUCKETS, HEADER_BYTES, TILE, DType, Head, Route, Row
from hvd_dgc.rules import Rule
from hvd_dgc.schedule import values_to_send
from hvd_dgc.version import __version__

WORD = 8  # Payloads travel as 64-bit integers, and their sections start on such a boundary.
MAX_TENSOR_SIZE = 2**32 - 1  # The kernels count a tensor's values in 32 bits.
MAX_COLLECTIVE_SIZE = 2**31 - 1  # Horovod counts a collective's values in a signed int.


@dataclass(frozen=True)
class TensorSpec:
    """All that the methods know of a parameter."""

    name: str
    shape: tuple[int, ...]  # in memory order
    dtype: DType
    settings: int  # which of the step's Settings it follows
    note: int  # its row of the ledger
    compressed: bool = False  # sparse steps select among its values
    rounded: bool = False  # sparse steps may send its values as one byte each

    def __post_init__(self) -> None:
        if self.size > MAX_TENSOR_SIZE:
            raise ValueError(f"{self.name} has {self.size:,} values; the limit is 2**32 - 1")

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True, eq=False)
class Plan:
    """The same on every rank, since it depends on nothing but the arguments of `make_plan`."""

    sparsity: float
    head: Head
    rows: tuple[Row, ...]

    @cached_property
    def table(self) -> NDArray[np.int64]:
        """The plan as the kernels read it."""
        return np.fromiter(chain(self.head, *self.rows), np.int64)

    @property
    def averaged(self) -> bool:
        """Whether the gradients must be averaged before the step, as without compression."""
        return self.head.sketches == 0

    @property
    def message_bytes(self) -> int:
        return self.head.payload_bytes + 4 * self.head.sum32_size + 8 * self.head.sum64_size

    @cached_property
    def dense_bytes(self) -> int:
        return sum(row.size * row.dtype.itemsize for row in self.rows)

    @cached_property
    def collective(self) -> str:
        """The collective that carries most of the bytes."""
        mostly_gathered = 2 * self.head.payload_bytes > self.message_bytes
        return "allgather" if mostly_gathered and not self.averaged else "allreduce"


def make_plan(
    rule: Rule, tensors: Sequence[TensorSpec], sparsity: float, workers: int, *, averaged: bool
) -> Plan:
    own_sketches = [bool(sparsity) and t.compressed and rule.sketches_each_tensor for t in tensors]
    sketches = 0 if averaged else 1 + sum(own_sketches)
    payload_bytes = HEADER_BYTES + 2 * BUCKETS * sketches
    summed = {DType.float32: 0, DType.float64: 0}
    rows = []
    sketch = 0
    for tensor, own_sketch in zip(tensors, own_sketches, strict=True):
        sketch += own_sketch
        state = tensor.dtype.state
        k = values_to_send(tensor.size, sparsity) if sparsity and tensor.compressed else 0
        route = Route.ROUNDED if sparsity and tensor.rounded else Route.EXACT
        sections = _sections(tensor, k, route)
        offsets = {}
        if averaged:
            route = Route.AVERAGED
        elif _allreduce_is_cheaper(tensor, sum(sections.values()), workers):
            route = Route.SUMMED
            offsets["values_at"] = summed[state] * state.itemsize
            summed[state] += tensor.size
        else:
            for section, length in sections.items():
                offsets[section] = payload_bytes
                payload_bytes += ceil(length / WORD) * WORD
        identity = (tensor.settings, tensor.note, sketch if own_sketch else 0)
        rows.append(Row(tensor.size, k, tensor.dtype, route, *identity, **offsets))

    largest = max(workers * payload_bytes // WORD, *summed.values())
    if largest > MAX_COLLECTIVE_SIZE:
        raise ValueError(
            f"At sparsity {sparsity:g}, a step of {workers} workers needs a collective of "
            f"{largest:,} values, and Horovod's limit is 2**31 - 1. Start at a higher sparsity."
        )
    head = Head(
        rows=len(rows),
        adam=rule.adam,
        adaptive=rule.adaptive,
        settings=1 + max((tensor.settings for tensor in tensors), default=0),
        sketches=sketches,
        payload_bytes=payload_bytes,
        sum32_size=summed[DType.float32],
        sum64_size=summed[DType.float64],
        fingerprint=fingerprint(__version__, rule.name, [t.shape for t in tensors], rows),
    )
    return Plan(sparsity, head, tuple(rows))


def fingerprint(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _sections(tensor: TensorSpec, k: int, route: Route) -> dict[str, int]:
    """The lengths in bytes of a tensor's sections of the payload."""
    width = tensor.dtype.state.itemsize
    rounded = route is Route.ROUNDED
    return {
        "ladder_at": 2 * width if rounded else 0,
        "values_at": (k or tensor.size) * (1 if rounded else width),
        "starts_at": 4 * (ceil(tensor.size / TILE) + 1) if k else 0,
        "indices_at": 2 * k,
    }


def _allreduce_is_cheaper(tensor: TensorSpec, gathered_bytes: int, workers: int) -> bool:
    """Whether a rank would send less by allreduce.

    It sends N - 1 payloads in an allgather, and 2 (N - 1) / N dense tensors in an allreduce.
    A tensor that is large and dense goes there on a tie too, to keep the gathered buffer small.
    """
    dense_bytes = tensor.size * tensor.dtype.state.itemsize
    margin = 0 if tensor.size > TILE else WORD * WORD  # no second collective for a few bytes
    return workers > 1 and gathered_bytes * workers >= 2 * dense_bytes + margin
