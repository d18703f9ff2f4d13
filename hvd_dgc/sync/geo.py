"""Geo-SGD: workers train locally, and servers add up their changes."""

from collections.abc import Callable

from hvd_dgc.errors import MalformedPayloadError
from hvd_dgc.sync.blocks import Block, RowLog, nonzero_rows
from hvd_dgc.sync.letters import Letter
from hvd_dgc.sync.options import GeoSGD
from hvd_dgc.sync.replica import ALL, Patch, Values
from hvd_dgc.sync.served import Served
from hvd_dgc.sync.shards import Shard, packed
from hvd_dgc.sync.sparsifier import Sparsifier


class Progress:
    """What a worker has trained of a block, and not yet pushed: the weights less the anchor."""

    def __init__(self, block: Block) -> None:
        self.block, self.touched = block, RowLog()
        self._anchor = block.read()

    def take(self) -> Patch:
        rows = self.touched.take() if self.block.is_table else ALL
        weights = self.block.read(rows)
        change = weights - self._anchor[rows]
        self._anchor[rows] = weights
        return nonzero_rows(change) if self.block.is_table and rows is ALL else Patch(rows, change)

    def rebase(self, news: Patch) -> None:
        """Puts it on top of the servers' values."""
        weights = self.block.read(news.rows)
        weights -= self._anchor[news.rows]
        self._anchor[news.rows] = anchor = self.block.narrowed(news.values)
        weights += anchor
        self.block.write(Patch(news.rows, weights))


class Geo(Served[GeoSGD]):
    collective = "geo"

    def after_step(self, loss: Callable[[], float | None], *, skipped: bool = False) -> None:
        super().after_step(loss)
        for progress in self._progress:
            if progress.block.is_table:
                progress.touched.add(self.replica.rows_stepped(progress.block.tensors[0]))
        if self._awaits_reply and self._post.has("reply", self.servers):
            self._take_reply()
        if self.steps >= self._due and not self._awaits_reply:
            self._push(self._schedule.sparsity(self.steps - 1))

    def _prepare(self) -> None:
        blocks = [] if self.is_server else [shards[0].block for shards in self._shards]
        self._progress = list(map(Progress, blocks))
        self._awaits_reply, self._due = False, self.steps + self.sync.k_step
        # A table's rows are few already, so only dense tensors are sparsified.
        self._sparsifiers = {
            shard: Sparsifier(self.dgc, shard.block, shard.rows)
            for shards in self._shards
            for shard in shards
            if self.dgc and shard.rows and not shard.block.is_table
        }

    def _push(self, sparsity: float) -> None:
        changes = [progress.take() for progress in self._progress]
        sent = 0
        for rank, *shards in zip(self._server_ranks, *self._shards, strict=True):
            pairs = [self._encode(x, y, sparsity) for x, y in zip(shards, changes, strict=True)]
            arrays = [array for pair in pairs for array in pair]
            sent += self._post.send(rank, Letter("server", {"sparsity": sparsity}, arrays))
        self._record(sparsity, sent)
        self._awaits_reply, self._due = True, self.steps + self.sync.k_step

    def _take_reply(self) -> None:
        for progress, news in zip(self._progress, self._receive_news("reply"), strict=True):
            progress.rebase(news)
        self._awaits_reply = False

    def _push_the_rest(self) -> None:
        if self._awaits_reply:
            self._take_reply()
        for progress in self._progress:
            progress.touched.add(ALL)  # also finds what was changed outside the optimizer
        self._push(sparsity=0.0)
        self._take_reply()
        self._progress = []

    def _answer(self, letter: Letter, workers_left: int) -> None:
        if letter.head.get("done"):
            return
        for store, pair in zip(self._stores, self._pairs(letter), strict=True):
            rows, change = self._decode(store.shard, *pair, sparsity=letter.head["sparsity"])
            store.update(Patch(rows, store.values[rows] + change / self.worker_num))
        self._send_news(letter.sender, "reply")

    def _encode(self, shard: Shard, change: Patch, sparsity: float) -> list[Values | None]:
        rows, values = shard.cut(change)
        if sparsifier := self._sparsifiers.get(shard):
            values = (
                sparsifier.encode(values, sparsity) if sparsity else values + sparsifier.drain()
            )
        return packed(Patch(rows, values))

    def _decode(
        self, shard: Shard, rows: Values | None, values: Values | None, *, sparsity: float
    ) -> Patch:
        if not (sparsity and shard in self._sparsifiers):
            return shard.checked(rows, values)
        if values is None or sparsity not in self._schedule.sparsities:
            raise MalformedPayloadError("A received push has no payload of a known sparsity.")
        return nonzero_rows(self._sparsifiers[shard].decode(values, sparsity))
