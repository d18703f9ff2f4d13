"""Asynchronous SGD: workers push gradients and pull weights, and servers run the optimizer."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from hvd_dgc.checkpoint import Place
from hvd_dgc.sync.gradients import Queued, common_hyperparameters, for_optimizer, merged
from hvd_dgc.sync.letters import Letter
from hvd_dgc.sync.options import AsyncSGD
from hvd_dgc.sync.replica import ALL, Gradient, Patch
from hvd_dgc.sync.sender import News, Sender
from hvd_dgc.sync.served import Served
from hvd_dgc.sync.shards import Store, packed


class Asynchronous(Served[AsyncSGD]):
    collective = "async"

    @property
    def cuts_tensors(self) -> bool:  # type: ignore[override]
        return self.sync.runtime_split_send_recv

    @property
    def place(self) -> Place:
        server = self.courier.rank - self.worker_num
        return (
            Place(None, server, self.servers)
            if self.is_server
            else Place(self.courier.rank, None, self.servers)
        )

    def after_step(self, loss: Callable[[], float | None], *, skipped: bool = False) -> None:
        super().after_step(loss)
        if not skipped:
            self._sender.put(Queued.of(self._blocks))
        self._take_news()

    def _prepare(self) -> None:
        self._blocks = [shards[0].block for shards in self._shards]
        self._held: list[Letter] = []  # on a server: pushes that wait at the barrier
        if not self.is_server:
            self._pool = ThreadPoolExecutor(self.sync.thread_pool_size)
            self._sender = Sender(self.sync, self._push, self._pull)

    def _push_the_rest(self) -> None:
        self._sender.close()
        self._pool.shutdown()
        self._take_news()

    def _take_news(self) -> None:
        for news in self._sender.news():
            for block, patch in zip(self._blocks, news, strict=True):
                block.write(patch)

    def _pull(self) -> News:
        for rank in self._server_ranks:
            self._post.send(rank, Letter("server", {"pull": True}))
        return self._receive_news("reply")

    def _push(self, steps: list[Queued], pulls: bool) -> News | None:
        for_each: Any = self._pool.map if self.sync.thread_pool_size > 1 else map
        common = common_hyperparameters(steps)
        merge = partial(merged, steps=steps, common=common)
        sums = list(for_each(merge, range(len(self._blocks)), self._blocks))
        forms = np.max([step.forms for step in steps], axis=0).tolist()
        head = {"hyperparameters": common, "forms": forms, "pull": pulls}
        sent = 0
        for rank, *shards in zip(self._server_ranks, *self._shards, strict=True):
            arrays = [
                x for s, patch in zip(shards, sums, strict=True) for x in packed(s.cut(patch))
            ]
            sent += self._post.send(rank, Letter("server", head, arrays))
        self._record(0.0, sent)
        if pulls:
            return self._receive_news("reply")
        self._post.receive("receipt", self.servers)
        return None

    def _answer(self, letter: Letter, workers_left: int) -> None:
        if not letter.head.get("done"):
            self._held.append(letter)
        if self.sync.use_thread_barrier and len(self._held) < workers_left:
            return
        letters, self._held = sorted(self._held, key=lambda held: held.sender), []
        for held in letters:
            if "hyperparameters" in held.head:
                self._step(held)
        for held in letters:
            if held.head["pull"]:
                self._send_news(held.sender, "reply")
            else:
                self._post.send(held.sender, Letter("receipt", {}))

    def _step(self, push: Letter) -> None:
        gradients: dict[int, Gradient] = {}
        for store, pair, form in zip(
            self._stores, self._pairs(push), push.head["forms"], strict=True
        ):
            rows, values = store.shard.checked(*pair)
            gradients |= for_optimizer(store.shard, Patch(rows, values / self.worker_num), form)
        self.replica.step(gradients, push.head["hyperparameters"])
        self.steps += 1
        for store in self._stores:
            self._publish(store)

    def _publish(self, store: Store) -> None:
        block = store.shard.block
        rows = self.replica.rows_stepped(block.tensors[0]) if block.is_table else ALL
        news = store.shard.cut(Patch(rows, block.read(rows)))
        if block.is_table and rows is ALL:
            changed = np.flatnonzero((news.values != store.values).any(axis=1))
            news = Patch(changed, news.values[changed])
        store.update(news)
