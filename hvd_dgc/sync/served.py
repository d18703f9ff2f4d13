"""What the two kinds of training with parameter servers share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import numpy as np

from hvd_dgc.courier import Courier
from hvd_dgc.errors import MalformedPayloadError
from hvd_dgc.options import Options
from hvd_dgc.sync.blocks import blocks_of
from hvd_dgc.sync.cadence import Cadence, Task
from hvd_dgc.sync.letters import Letter
from hvd_dgc.sync.options import AsyncSGD, GeoSGD
from hvd_dgc.sync.post import Post
from hvd_dgc.sync.replica import Patch, Replica, Survey, Values
from hvd_dgc.sync.shards import Shard, Store, joined, packed, shards_of
from hvd_dgc.topology import is_elastic

S = TypeVar("S", bound=GeoSGD | AsyncSGD)


class Served(Cadence[S]):
    """Training runs from one meeting to the next. At both, all ranks hold the same model."""

    cuts_tensors = True
    _survey: Survey | None
    _posts: ClassVar[dict[int, Post]] = {}  # by rank; all of a rank's optimizers share one

    def __init__(self, sync: S, dgc: Options | None, replica: Replica, courier: Courier) -> None:
        super().__init__(sync, dgc, replica, courier)
        self.servers = sync.servers
        if self.worker_num < 1:
            raise ValueError(
                f"servers={sync.servers} leaves no worker among {courier.size} ranks. Start at "
                f"least {sync.servers + 1}."
            )
        if is_elastic():
            raise ValueError("An elastic job cannot have servers, since it renumbers its ranks.")
        self._server_ranks = range(self.worker_num, courier.size)
        self._shards: list[list[Shard]] = []  # by block, then by server
        self._stores: list[Store] = []
        self._is_finished = False
        self._open_post()  # now, so that a server can wait long for the first step

    def finish(self) -> None:
        if not self._is_finished:
            with self._telling_the_others():
                super().finish()

    def serve(self) -> None:
        super().serve()
        self._is_finished = False
        self.finish()

    def before_step(self) -> None:
        if self._survey:
            self._post.check()
        super().before_step()

    def load_state(self, state: Mapping[str, Values]) -> None:
        if self._survey:
            raise RuntimeError("Training with servers is under way. Use hvd.load_checkpoint.")
        super().load_state(state)

    def _before_meeting(self) -> None:
        if self._survey:
            self._wind_up()
        self._open_post()
        if self._post.in_use:  # a server can wait at only one optimizer
            raise RuntimeError(
                "Another optimizer is training with the servers. Put all parameters into one, or "
                "call finish() on that one first."
            )
        self._post.barrier()  # a collective would spin while it waits, and warn of a stall

    def _do(self, task: Task, details: Sequence[Any]) -> None:
        if task is Task.START:
            self._start()
        elif task is Task.FINISH or self._is_finished:
            self._is_finished = True
            self._post.close("has finished")

    def _survey_outdated(self) -> None:
        raise RuntimeError("The trainable parameters changed, which servers cannot follow.")

    def _start(self) -> None:
        survey = self._agreed_survey()
        self._survey = survey
        self._is_finished, self._post.in_use = False, True
        weights = [tensor for _, tensor in survey.parameters]
        differing = self._differing(weights)
        # After a broadcast, the workers' buffers differ only by their first batches, which count.
        if self._differing(differing, self.worker_num):
            differing += self._differing(survey.buffers)
        self._take_rank_zeros(differing)
        tables = set().union(*self.courier.gather(survey.embeddings))
        self._shards = [
            shards_of(block, self.servers, cut_tensors=self.cuts_tensors)
            for block in blocks_of(self.replica, survey, tables)
        ]
        if self.is_server:
            server = self.courier.rank - self.worker_num
            self._stores = [Store(shards[server], self.courier.size) for shards in self._shards]
        self._prepare()

    def _wind_up(self) -> None:
        """Takes all progress to the servers, and the result to every rank."""
        if self.is_server:
            self._answer_workers()
            for rank in range(self.courier.size):
                self._send_news(rank, "final")
        else:
            self._push_the_rest()
            for rank in self._server_ranks:
                self._post.send(rank, Letter("server", {"done": True}))
        for shards, patch in zip(self._shards, self._receive_news("final"), strict=True):
            shards[0].block.write(patch)
        self._post.barrier()
        self._survey, self._stores, self._post.in_use = None, [], False
        self._share_buffers()
        # A rank may have changed weights where no server saw it, as a constraint does.
        weights = [tensor for shards in self._shards for tensor in shards[0].block.tensors]
        self._take_rank_zeros(self._differing(weights))

    def _answer_workers(self) -> None:
        working = set(range(self.worker_num))
        while working:
            (letter,) = self._post.receive("server", 1)
            if letter.head.get("done"):
                working.remove(letter.sender)
            self._answer(letter, len(working))

    @abstractmethod
    def _prepare(self) -> None:
        """Makes this rank's own state, once the shards are known."""

    @abstractmethod
    def _answer(self, letter: Letter, workers_left: int) -> None: ...

    @abstractmethod
    def _push_the_rest(self) -> None:
        """Returns with all of this worker's progress sent, and no reply still to come."""

    def _send_news(self, rank: int, box: str) -> None:
        arrays = [array for store in self._stores for array in packed(store.news_for(rank))]
        self._post.send(rank, Letter(box, {}, arrays))

    def _receive_news(self, box: str) -> list[Patch]:
        """For each block, the rows that all servers have changed."""
        by_server = map(self._pairs, self._post.receive(box, self.servers))
        return [
            joined(shards, [x.checked(*pair) for x, pair in zip(shards, pairs, strict=True)])
            for shards, *pairs in zip(self._shards, *by_server, strict=True)
        ]

    def _pairs(self, letter: Letter) -> list[Sequence[Values | None]]:
        """A letter's two arrays for each block."""
        if len(letter.arrays) != 2 * len(self._shards):
            raise MalformedPayloadError(
                f"A message from rank {letter.sender} is for another model."
            )
        return [letter.arrays[i : i + 2] for i in range(0, len(letter.arrays), 2)]

    def _take_rank_zeros(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            values = np.array(self.replica.read(tensor), order="C")
            self.courier.broadcast(values.reshape(-1).view(np.uint8))
            self.replica.write(tensor, values)

    def _open_post(self) -> None:
        rank = self.courier.rank
        if not (rank in self._posts and self._posts[rank].is_open):
            self._posts[rank] = Post(self.courier)
        self._post = self._posts[rank]

    @contextmanager
    def _telling_the_others(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._post.close(f"failed with {type(error).__name__}: {str(error).rstrip('.')}")
            raise
