"""Cadences: when ranks talk, and what they do when they meet."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any, Generic, TypeVar

import numpy as np

from hvd_dgc import agreement, exclusion, rules
from hvd_dgc.checkpoint import Place
from hvd_dgc.courier import Courier
from hvd_dgc.engine import Stats, classify, describe, say_once
from hvd_dgc.errors import ExchangeError
from hvd_dgc.options import Options
from hvd_dgc.roles import NOT_A_SERVER
from hvd_dgc.schedule import DENSE
from hvd_dgc.state import FORMAT_VERSION, check_version
from hvd_dgc.sync.blocks import checksum
from hvd_dgc.sync.options import Sync
from hvd_dgc.sync.replica import Replica, Survey, Values
from hvd_dgc.version import __version__

S = TypeVar("S", bound=Sync)


class Task(IntEnum):
    """What a rank comes to a meeting for. All ranks do the first that any of them wants."""

    START = auto()
    AVERAGE = auto()
    SAVE = auto()
    LOAD = auto()
    FINISH = auto()


@dataclass(frozen=True)
class SyncStats(Stats):
    """The bytes are those of this rank's last exchange."""

    exchanges: int


def check_fit(saved: Collection[str], cadence: "Cadence[Any] | None", ranks: int) -> None:
    """`saved` names the arrays of a checkpoint's cadence. One rank may load any, to evaluate it.

    Its workers' weights or momenta differ, and another cadence would not bring them together.
    """
    kind = "LocalSGD" if "period" in saved else "GeoSGD or AsyncSGD"
    fits = cadence is not None and (cadence.servers == 0) == ("period" in saved)
    if saved and ranks > 1 and not fits:
        raise ValueError(f"it was saved with sync={kind}, and needs that again")


class Cadence(ABC, Generic[S]):
    """A rank that is done keeps attending meetings, so ranks may take any numbers of steps."""

    servers = 0
    collective: str

    def __init__(self, sync: S, dgc: Options | None, replica: Replica, courier: Courier) -> None:
        self.sync, self.dgc, self.replica, self.courier = sync, dgc, replica, courier
        self.steps = self._exchanges = 0
        self._schedule = dgc.schedule(rules.WEIGHT_CHANGE) if dgc else DENSE
        self._survey: Survey | None = None  # while training is under way
        self._last_exchange = (0.0, 0, 0)
        self._has_stepped = False
        if dgc and dgc.sparsity is None and courier.rank == 0:
            say_once(f"DGC's sparsity for a change of the weights is {self._schedule}.")

    @property
    def worker_num(self) -> int:
        return self.courier.size - self.servers

    @property
    def is_server(self) -> bool:
        return self.courier.rank >= self.worker_num

    @property
    def place(self) -> Place:
        """This rank's part in a checkpoint."""
        return Place(worker=None if self.is_server else self.courier.rank)

    def stats(self) -> SyncStats:
        return SyncStats(self.steps, *self._last_exchange, self.collective, self._exchanges)

    def before_step(self) -> None:
        if self.is_server:
            raise RuntimeError(
                "This rank is a server. Call optimizer.serve() if optimizer.is_server."
            )
        if self._survey and not self.replica.is_current():
            self._survey_outdated()
        if not self._survey:
            self._attend(Task.START)

    def after_step(self, loss: Callable[[], float | None], *, skipped: bool = False) -> None:
        """A step that a loss scaler skipped counts too, so that ranks stay in time."""
        self.steps += 1
        self._has_stepped = True

    def spread_warm_up(self, steps: int) -> None:
        """Sets DGC's `rampup_step` anew."""
        if self.dgc:
            self.dgc = replace(self.dgc, rampup_step=steps)
            self._schedule = self.dgc.schedule(rules.WEIGHT_CHANGE)

    def finish(self) -> None:
        """Gives every rank the same model, with all workers' progress in it."""
        self._attend(Task.FINISH)

    def serve(self) -> None:
        if not self.is_server:
            raise RuntimeError(NOT_A_SERVER)

    def before_checkpoint(self, path: str, *, saving: bool) -> None:
        self._attend(Task.SAVE if saving else Task.LOAD, path)

    def state(self) -> dict[str, Values]:
        return {"version": np.array(FORMAT_VERSION), "steps": np.array(self.steps)}

    def load_state(self, state: Mapping[str, Values]) -> None:
        check_version(int(state["version"]))
        self.steps = int(state["steps"])

    def after_loading(self) -> None:
        """Called by `load_checkpoint`, once the model has its weights."""

    def restart(self) -> None:
        """Called when rank 0's state has been broadcast."""

    def _attend(self, wish: Task, detail: Any = None) -> None:
        while True:
            self._before_meeting()
            wishes = self.courier.gather([wish, detail])
            task = Task(min(wanted for wanted, _ in wishes))
            details = [detail for wanted, detail in wishes if wanted == task]
            self._do(task, details)
            if task is wish:
                return
            if task in (Task.SAVE, Task.LOAD):
                self.replica.attend_checkpoint(details[0], saving=task is Task.SAVE)

    @abstractmethod
    def _before_meeting(self) -> None: ...

    @abstractmethod
    def _do(self, task: Task, details: Sequence[Any]) -> None:
        """`details` are from the ranks that came for this task."""

    @abstractmethod
    def _survey_outdated(self) -> None: ...

    def _agreed_survey(self) -> Survey:
        with self.courier.attempt("find its model"):
            survey = self.replica.survey()
        self.courier.raise_failures(ExchangeError)
        if self.dgc:
            names = [spec.name for spec, _ in survey.parameters]
            exclusion.warn_of_idle_patterns(self.dgc.exclude, names)
        facts = {
            "the hvd-dgc version": __version__,
            "sync": repr(self.sync),
            "the list of sparsities": str(self._schedule.sparsities),
            **describe(classify(survey.parameters, self.dgc), with_names=False),
            "the number of buffers": str(len(survey.buffers)),
        }
        if difference := agreement.first_difference(self.courier.gather(facts)):
            raise ExchangeError(difference)
        return survey

    def _record(self, sparsity: float, bytes_sent: int) -> None:
        parameters = self._survey.parameters if self._survey else ()
        dense_bytes = sum(spec.size * spec.dtype.itemsize for spec, _ in parameters)
        self._last_exchange = (sparsity, bytes_sent, dense_bytes)
        self._exchanges += 1

    def _differing(self, tensors: Sequence[Any], first_ranks: int | None = None) -> list[Any]:
        """Those that are not the same on all ranks, or on that many."""
        arrays = map(self.replica.read, tensors)
        marks = self.courier.gather([[array.shape, checksum(array)] for array in arrays])
        if any([shape for shape, _ in own] != [shape for shape, _ in marks[0]] for own in marks):
            raise ExchangeError("The ranks differ in the shapes of the model's buffers.")
        by_tensor = zip(tensors, *marks[:first_ranks], strict=True)
        return [tensor for tensor, first, *others in by_tensor if any(x != first for x in others)]

    def _share_buffers(self) -> None:
        """Floats become the mean over the workers that have trained, and counters the first's."""
        trained = np.flatnonzero(self.courier.gather(self._has_stepped)).tolist() or [0]
        self._has_stepped = False
        # Found anew, since a module may replace a buffer as it updates it.
        if not (differing := self._differing(self.replica.survey().buffers)):
            return
        arrays = [self.replica.read(buffer) for buffer in differing]
        sources = [trained if array.dtype.kind == "f" else trained[:1] for array in arrays]
        shares = [
            array.astype(np.float64) / len(ranks)
            if self.courier.rank in ranks
            else np.zeros(array.shape)
            for array, ranks in zip(arrays, sources, strict=True)
        ]
        means = self.courier.allreduce(np.concatenate(shares, axis=None), "dgc_buffers")()
        for buffer, array in zip(differing, arrays, strict=True):
            mean, means = np.split(means, [array.size])
            self.replica.write(buffer, mean.reshape(array.shape).astype(array.dtype))
