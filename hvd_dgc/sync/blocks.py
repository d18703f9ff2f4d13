"""Blocks: a model as a few arrays of rows, which is the form in which it travels."""

import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from hvd_dgc.layout import TensorSpec
from hvd_dgc.sync.replica import ALL, Patch, Replica, Rows, Survey, Values


@dataclass(frozen=True, eq=False)
class Block:
    """One embedding table, or dense tensors of one dtype laid end to end with a row a value."""

    replica: Replica
    positions: Sequence[int]  # among the survey's parameters
    specs: Sequence[TensorSpec]
    tensors: Sequence[object]
    is_table: bool

    @cached_property
    def bounds(self) -> list[int]:
        """Where each tensor starts among the values, and where the last ends."""
        return [0, *accumulate(spec.size for spec in self.specs)]

    @cached_property
    def shape(self) -> tuple[int, int]:
        rows = self.specs[0].shape[0] if self.is_table else self.bounds[-1]
        return rows, self.bounds[-1] // rows

    @property
    def dtype(self) -> str:
        return self.specs[0].dtype.state.name

    def read(self, rows: Rows = ALL) -> Values:
        """A copy."""
        if self.is_table:
            return np.array(self.replica.read(self.tensors[0], rows)).reshape(-1, self.shape[1])
        return self.joined(map(self.replica.read, self.tensors))[rows]

    def write(self, patch: Patch) -> None:
        rows, values = patch
        if not len(values):
            return
        if self.is_table:
            self.replica.write(self.tensors[0], values.reshape(-1, *self.specs[0].shape[1:]), rows)
            return
        if rows is not ALL:
            values = self.read()
            values[rows] = patch.values
        for tensor, part in zip(self.tensors, self.parts(values), strict=True):
            self.replica.write(tensor, part)

    def narrowed(self, values: Values) -> Values:
        return self.replica.narrowed(values, self.tensors[0])

    def joined(self, parts: Iterable[Values]) -> Values:
        return np.concatenate(list(parts), axis=None).reshape(self.shape)

    def parts(self, values: Values) -> list[Values]:
        """Views of a whole block's values in the shapes of its tensors."""
        flat, spans = values.reshape(-1), pairwise(self.bounds)
        return [flat[a:b].reshape(s.shape) for (a, b), s in zip(spans, self.specs, strict=True)]


def blocks_of(replica: Replica, survey: Survey, tables: Collection[int] = ()) -> list[Block]:
    groups: dict[object, list[int]] = {}
    for position, (spec, _) in enumerate(survey.parameters):
        groups.setdefault(position if position in tables else spec.dtype.name, []).append(position)
    blocks = []
    for positions in groups.values():
        specs, tensors = zip(*(survey.parameters[position] for position in positions), strict=True)
        blocks.append(Block(replica, positions, specs, tensors, positions[0] in tables))
    return blocks


def nonzero_rows(values: Values) -> Patch:
    rows = np.flatnonzero(values.any(axis=1))
    return Patch(rows, values[rows])


def summed_by_row(patch: Patch) -> Patch:
    """Adds up the values of rows that repeat."""
    order = np.argsort(patch.rows, kind="stable")  # type: ignore[arg-type]
    rows, starts = np.unique(np.asarray(patch.rows)[order], return_index=True)
    return Patch(rows, np.add.reduceat(patch.values[order], starts))


def checksum(values: Values) -> int:
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


class RowLog:
    """The rows that were touched since it was last taken. Its cost follows their number."""

    _parts: list[Values]
    _length: int

    def __init__(self) -> None:
        self._clear()

    def add(self, rows: Rows) -> None:
        if isinstance(rows, slice):
            self._all = True
        elif not self._all:
            self._parts.append(rows)
            self._length += len(rows) + 1
            if self._length > 4 * len(self._parts[0]) + 2**16:
                self._parts = [self._distinct()]
                self._length = len(self._parts[0])

    def take(self) -> Rows:
        rows = ALL if self._all else self._distinct()
        self._clear()
        return rows

    def _distinct(self) -> Values:
        rows = np.sort(np.concatenate(self._parts))
        return rows[np.diff(rows, prepend=-1) > 0]  # several times faster than np.unique's hashing

    def _clear(self) -> None:
        self._parts, self._length, self._all = [np.empty(0, np.int64)], 0, False
