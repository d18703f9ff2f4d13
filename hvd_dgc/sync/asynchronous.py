"""Asynchronous SGD: workers push gradients and pull weights, and servers run the optimizer."""

import threading
from collections import deque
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
from hvd_dgc.sync.served import Served
from hvd_dgc.sync.shards import Store, packed

WAIT_SECONDS = 0.01  # each of `send_wait_times`


class Asynchronous(Served[AsyncSGD]):
    """A worker's threads push and pull. Only its training thread touches the model."""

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
            step = Queued.of(self._blocks)
            with self._changed:
                self._wait_for(lambda: len(self._queue) < self.sync.send_queue_size)
                self._queue.append(step)
                self._queued += 1
                self._changed.notify_all()
                if self.sync.use_thread_barrier and self._queued % self.sync.max_merge_var_num == 0:
                    self._wait_for(lambda: self._pushed == self._queued)
        self._take_pulled()

    def _prepare(self) -> None:
        self._blocks = [shards[0].block for shards in self._shards]
        self._held: list[Letter] = []  # on a server: pushes that wait at the barrier
        self._changed = threading.Condition()
        self._queue: deque[Queued] = deque()
        self._pulled: deque[list[Patch]] = deque()
        self._queued = self._pushed = self._pushed_at_last_pull = 0
        self._stopping = False
        self._error: BaseException | None = None
        jobs = [self._keep_pushing] + [self._keep_pulling] * self.sync.independent_recv_thread
        self._threads = [
            threading.Thread(target=self._guarded, args=[job], name="hvd-dgc", daemon=True)
            for job in ([] if self.is_server else jobs)
        ]
        for thread in self._threads:
            thread.start()

    def _push_the_rest(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        self._take_pulled()

    def _take_pulled(self) -> None:
        if self._error:
            raise self._error
        while self._pulled:
            for block, patch in zip(self._blocks, self._pulled.popleft(), strict=True):
                block.write(patch)

    def _wait_for(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        self._changed.wait_for(lambda: condition() or self._error, seconds)
        if self._error:
            raise self._error

    # A worker's threads.

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _keep_pushing(self) -> None:
        with ThreadPoolExecutor(self.sync.thread_pool_size) as pool:
            while steps := self._next_steps():
                pushed = self._pushed + len(steps)
                pulls = not self.sync.independent_recv_thread and self._pull_is_due(pushed)
                self._push(steps, pool.map if self.sync.thread_pool_size > 1 else map, pulls)
                if pulls:
                    self._pulled.append(self._receive_news("reply"))
                    self._pushed_at_last_pull = pushed
                else:
                    self._post.receive("receipt", self.servers)
                with self._changed:
                    self._pushed = pushed
                    self._changed.notify_all()

    def _keep_pulling(self) -> None:
        while True:
            with self._changed:
                self._wait_for(lambda: self._stopping or self._pull_is_due(self._pushed))
                self._pushed_at_last_pull = self._pushed
            if self._stopping:
                return
            for rank in self._server_ranks:
                self._post.send(rank, Letter("server", {"pull": True}))
            self._pulled.append(self._receive_news("reply"))

    def _pull_is_due(self, pushed: int) -> bool:
        return pushed - self._pushed_at_last_pull >= self.sync.min_send_grad_num_before_recv

    def _next_steps(self) -> list[Queued]:
        steps: list[Queued] = []
        waits = 0
        with self._changed:
            while len(steps) < self.sync.max_merge_var_num and (self._queue or not self._stopping):
                if self._queue:
                    steps.append(self._queue.popleft())
                    self._changed.notify_all()
                elif not steps or self.sync.use_thread_barrier:
                    self._wait_for(lambda: self._queue or self._stopping)
                elif (waits := waits + 1) <= self.sync.send_wait_times:
                    self._wait_for(lambda: self._queue or self._stopping, WAIT_SECONDS)
                    waits -= bool(self._queue)
                else:
                    break
        return steps

    def _push(self, steps: list[Queued], for_each: Any, pulls: bool) -> None:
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

    # A server.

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
