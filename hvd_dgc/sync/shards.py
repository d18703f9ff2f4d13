"""Which server holds which rows of a block, and how patches are cut and joined to match."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hvd_dgc.errors import MalformedPayloadError
from hvd_dgc.sync.blocks import Block, RowLog
from hvd_dgc.sync.replica import ALL, Patch, Rows, Values


@dataclass(frozen=True, eq=False)
class Shard:
    """One server's rows of a block. Its patches number them from 0."""

    block: Block
    rows: range

    def in_block(self, rows: Rows) -> Values:
        if isinstance(rows, slice):
            return np.arange(self.rows.start, self.rows.stop, self.rows.step)
        return self.rows.start + self.rows.step * rows

    def cut(self, patch: Patch) -> Patch:
        """This shard's part of a patch of the block."""
        if isinstance(patch.rows, slice):
            return Patch(ALL, patch.values[self.rows.start : self.rows.stop : self.rows.step])
        rows, rest = np.divmod(patch.rows - self.rows.start, self.rows.step)
        ours = (rest == 0) & (rows >= 0) & (rows < len(self.rows))
        return Patch(rows[ours], patch.values[ours])

    def checked(self, rows: Values | None, values: Values | None) -> Patch:
        """A patch from the two arrays that `packed` made of it."""
        count = len(self.rows) if rows is None else rows.size
        form = (count, self.block.shape[1]), self.block.dtype
        if values is None or (values.shape, values.dtype.name) != form:
            raise MalformedPayloadError("A received patch has the wrong shape.")
        if rows is None:
            return Patch(ALL, values)
        numbers = rows.astype(np.int64).reshape(-1)
        if (np.diff(numbers, prepend=-1, append=len(self.rows)) <= 0).any():
            raise MalformedPayloadError("A received patch has rows out of order or out of range.")
        return Patch(numbers, values)


def packed(patch: Patch) -> list[Values | None]:
    return [None if isinstance(patch.rows, slice) else patch.rows.astype(np.uint32), patch.values]


def shards_of(block: Block, servers: int, *, cut_tensors: bool) -> list[Shard]:
    """Tables are dealt out row by row, since popular ids tend to be neighbours."""
    size = block.shape[0]
    if block.is_table:
        return [Shard(block, range(server, size, servers)) for server in range(servers)]
    cuts = [size * server // servers for server in range(servers + 1)]
    if not cut_tensors:
        cuts = [min(block.bounds, key=lambda bound: abs(bound - cut)) for cut in cuts]
    return [Shard(block, range(*span)) for span in pairwise(cuts)]


def joined(shards: Sequence[Shard], patches: Sequence[Patch]) -> Patch:
    """One patch of the block, from one of each shard."""
    values = np.concatenate([patch.values for patch in patches])
    if not shards[0].block.is_table and len(values) == shards[0].block.shape[0]:
        return Patch(ALL, values)
    rows = [shard.in_block(patch.rows) for shard, patch in zip(shards, patches, strict=True)]
    return Patch(np.concatenate(rows), values)


class Store:
    """A server's values of a shard, and for each rank the rows that it has yet to see."""

    def __init__(self, shard: Shard, ranks: int) -> None:
        self.shard = shard
        self.values = shard.cut(Patch(ALL, shard.block.read())).values.copy()
        self._unseen = [RowLog() for _ in range(ranks)]

    def update(self, patch: Patch) -> None:
        self.values[patch.rows] = patch.values
        for log in self._unseen:
            log.add(patch.rows)

    def news_for(self, rank: int) -> Patch:
        rows = self._unseen[rank].take()
        if not (isinstance(rows, slice) or self.shard.block.is_table) and 2 * len(rows) > len(
            self.values
        ):
            rows = ALL  # costs less than their numbers
        return Patch(rows, self.values[rows])
