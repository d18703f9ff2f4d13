"""An asynchronous worker's queue of gradients, and the threads that push them and pull weights."""

import threading
from collections import deque
from collections.abc import Callable, Iterator

from hvd_dgc.sync.gradients import Queued
from hvd_dgc.sync.options import AsyncSGD
from hvd_dgc.sync.replica import Patch

WAIT_SECONDS = 0.01  # each of `send_wait_times`

News = list[Patch]


class Sender:
    """`push(steps, also_pull)` and `pull()` wait for the servers. Neither touches the model."""

    def __init__(
        self,
        sync: AsyncSGD,
        push: Callable[[list[Queued], bool], News | None],
        pull: Callable[[], News],
    ) -> None:
        self._sync, self._push, self._pull = sync, push, pull
        self._changed = threading.Condition()
        self._queue: deque[Queued] = deque()
        self._pulled: deque[News] = deque()
        self._queued = self._pushed = self._pushed_at_last_pull = 0
        self._stopping = False
        self._error: Exception | None = None
        jobs = [self._keep_pushing] + [self._keep_pulling] * sync.independent_recv_thread
        self._threads = [
            threading.Thread(target=self._guarded, args=[job], name="hvd-dgc", daemon=True)
            for job in jobs
        ]
        for thread in self._threads:
            thread.start()

    def put(self, step: Queued) -> None:
        with self._changed:
            self._wait_for(lambda: len(self._queue) < self._sync.send_queue_size)
            self._queue.append(step)
            self._queued += 1
            self._changed.notify_all()
            if self._sync.use_thread_barrier and self._queued % self._sync.max_merge_var_num == 0:
                self._wait_for(lambda: self._pushed == self._queued)

    def news(self) -> Iterator[News]:
        """What has been pulled since the last call, the oldest first."""
        if self._error:
            raise self._error
        while self._pulled:
            yield self._pulled.popleft()

    def close(self) -> None:
        """Returns when all that was put has been pushed."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _keep_pushing(self) -> None:
        while steps := self._next_steps():
            pushed = self._pushed + len(steps)
            pulls = not self._sync.independent_recv_thread and self._pull_is_due(pushed)
            if (news := self._push(steps, pulls)) is not None:
                self._pulled.append(news)
                self._pushed_at_last_pull = pushed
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
            self._pulled.append(self._pull())

    def _pull_is_due(self, pushed: int) -> bool:
        return pushed - self._pushed_at_last_pull >= self._sync.min_send_grad_num_before_recv

    def _next_steps(self) -> list[Queued]:
        steps: list[Queued] = []
        waits = 0
        with self._changed:
            while len(steps) < self._sync.max_merge_var_num and (self._queue or not self._stopping):
                if self._queue:
                    steps.append(self._queue.popleft())
                    self._changed.notify_all()
                elif not steps or self._sync.use_thread_barrier:
                    self._wait_for(lambda: self._queue or self._stopping)
                elif waits < self._sync.send_wait_times:
                    self._wait_for(lambda: self._queue or self._stopping, WAIT_SECONDS)
                    waits += not self._queue
                else:
                    break
        return steps

    def _wait_for(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        self._changed.wait_for(lambda: condition() or self._error, seconds)
        if self._error:
            raise self._error

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
