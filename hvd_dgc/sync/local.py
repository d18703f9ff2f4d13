"""Local SGD: workers train on their own, and average their weights from time to time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from statistics import fmean
from typing import Any

import numpy as np

from hvd_dgc.courier import Courier
from hvd_dgc.options import Options
from hvd_dgc.state import THIS_PROCESS, is_own
from hvd_dgc.sync.blocks import Block, blocks_of, checksum
from hvd_dgc.sync.cadence import Cadence, Task
from hvd_dgc.sync.options import LocalSGD
from hvd_dgc.sync.replica import ALL, Patch, Replica, Values
from hvd_dgc.sync.sparsifier import Sparsifier

LONGEST_PERIOD = 16


@dataclass
class Period:
    """When the next average is due."""

    due: float
    first_loss: float = 0.0
    first_lr: float = 0.0

    def advance(self, sync: LocalSGD, steps: int, loss: float, lr: float) -> None:
        usable = 0 < loss < math.inf and lr > 0
        if usable and not self.first_lr:
            self.first_loss, self.first_lr = loss, lr
        length = sync.k_step
        if steps < sync.begin_step:
            length = 1
        elif sync.adaptive:
            ratio = self.first_lr / lr * loss / self.first_loss if usable else 1
            length = max(1, math.ceil(min(math.sqrt(sync.k_step * ratio), LONGEST_PERIOD)))
        self.due = steps + length


class Local(Cadence[LocalSGD]):
    """Under DGC, workers send part of how far they have come from the anchor, the last average."""

    collective = "local"

    def __init__(
        self, sync: LocalSGD, dgc: Options | None, replica: Replica, courier: Courier
    ) -> None:
        super().__init__(sync, dgc, replica, courier)
        self._period = Period(1 if sync.begin_step else sync.k_step)
        self._blocks: list[Block] = []
        self._anchors: list[Values] = []
        self._sparsifiers: list[Sparsifier] = []
        self._loaded: dict[str, Values] = {}  # arrays of the state, until training starts
        self._for_other_sizes: dict[str, Values] = {}

    def after_step(self, loss: Callable[[], float | None], *, skipped: bool = False) -> None:
        super().after_step(loss)
        if self.steps < self._period.due:
            return
        if (value := loss() if self.sync.adaptive else 0.0) is None:
            raise ValueError(
                "LocalSGD(adaptive=True) needs the loss. Call optimizer.record_loss(loss) before "
                "each step."
            )
        self._attend(Task.AVERAGE, [self.steps, value, self.replica.hyperparameters()[0]["lr"]])

    def restart(self) -> None:
        """Takes rank 0's position and the present weights at the next step, as new workers do."""
        self._loaded = {k: v for k, v in self._arrays().items() if k.startswith("residual")}
        self._survey = None

    def state(self) -> dict[str, Values]:
        extra, self._for_other_sizes = self._for_other_sizes, {}
        return {
            **super().state(),
            "period": np.array(astuple(self._period), np.float64),
            "rank": np.array(self.courier.rank),
            "process": np.frombuffer(THIS_PROCESS.encode(), np.uint8).copy(),
            **self._arrays(),
            **extra,
        }

    def load_state(self, state: Mapping[str, Values]) -> None:
        super().load_state(state)
        self._survey, self._loaded = None, {}
        if "period" not in state:  # from training with servers
            self._period = Period(self.steps + 1)
            return
        self._period = Period(*state["period"].tolist())
        if state.get("workers", self.courier.size) != self.courier.size:
            self._loaded = {key: array for key, array in state.items() if key.startswith("mean")}
            return
        own = is_own(int(state["rank"]), state["process"].tobytes().decode(), self.courier.rank)
        kinds = ("anchor", "residual") if own else ("anchor",)
        self._loaded = {key: array.copy() for key, array in state.items() if key.startswith(kinds)}

    def after_loading(self) -> None:
        if "mean0" in self._loaded:
            for index, block in enumerate(blocks_of(self.replica, self.replica.survey())):
                block.write(Patch(ALL, self._loaded.pop(f"mean{index}")))

    def _before_meeting(self) -> None:
        """Nothing is under way between meetings."""

    def _do(self, task: Task, details: Sequence[Any]) -> None:
        if task is Task.LOAD:
            return
        if task is Task.START or not self._survey:  # then no rank has started
            self._start()
        if task is Task.AVERAGE:
            steps, losses, rates = zip(*details, strict=True)
            self._average(self._schedule.sparsity(max(steps) - 1))
            self._period.advance(self.sync, self.steps, fmean(losses), fmean(rates))
        elif task is Task.SAVE:
            # Each worker resumes from its own weights, but another number of them needs the mean.
            means = {f"mean{index}": self._mean(index) for index in range(len(self._blocks))}
            self._for_other_sizes = {"workers": np.array(len(details)), **means}
        elif task is Task.FINISH:
            self._average(sparsity=0.0)
            self._share_buffers()
            self._survey = None

    def _survey_outdated(self) -> None:
        self.finish()

    def _start(self) -> None:
        arrays = self._arrays()
        self._survey = self._agreed_survey()
        self._blocks = blocks_of(self.replica, self._survey)
        self._anchors, self._sparsifiers, self._loaded = [], [], {}
        for index, block in enumerate(self._blocks if self.dgc else ()):
            sparsifier = Sparsifier(self.dgc or Options(), block, range(block.shape[0]))
            anchor = block.read()
            for name, array in (("anchor", anchor), ("residual", sparsifier.residual)):
                saved = arrays.get(f"{name}{index}", array)
                array[:] = saved if saved.shape == array.shape else array
            self._anchors.append(anchor)
            self._sparsifiers.append(sparsifier)
        reports = self.courier.gather(
            [self.steps, astuple(self._period), list(map(checksum, self._anchors))]
        )
        self.steps, period, checksums = reports[0]
        self._period = Period(*period)
        if any(report[2] != checksums for report in reports):
            self._anchors = []  # the next average is dense, and makes common ones

    def _average(self, sparsity: float) -> None:
        sparsity *= bool(self._anchors) and self.courier.size > 1
        sent = sum(block.bounds[-1] * np.dtype(block.dtype).itemsize for block in self._blocks)
        if sparsity:
            sent = sum(self._move_anchor(index, sparsity) for index in range(len(self._blocks)))
        elif self.dgc:
            self._anchors = [self._mean(index) for index in range(len(self._blocks))]
            for sparsifier in self._sparsifiers:
                sparsifier.residual.fill(0)
        else:
            for block in self._blocks:
                self.replica.average(block.tensors)
        for block, anchor in zip(self._blocks, self._anchors, strict=False):
            block.write(Patch(ALL, anchor))
        self._record(sparsity, sent * (self.courier.size > 1))

    def _move_anchor(self, index: int, sparsity: float) -> int:
        """Returns the number of bytes sent."""
        block, anchor = self._blocks[index], self._anchors[index]
        change = block.read()
        change -= block.narrowed(anchor)
        step, sent = self._sparsifiers[index].exchange(change, sparsity, self.courier)
        anchor += step
        return sent

    def _mean(self, index: int) -> Values:
        """The workers' mean of a block, with all that their residuals hold."""
        values = self._blocks[index].read()
        if self.dgc:
            values += self._sparsifiers[index].residual
        self.courier.allreduce(values.reshape(-1), f"dgc_weights{index}")()
        values /= self.courier.size
        return values

    def _arrays(self) -> dict[str, Values]:
        if not self._survey:
            return self._loaded
        anchors = {f"anchor{index}": anchor for index, anchor in enumerate(self._anchors)}
        return anchors | {f"residual{i}": x.residual for i, x in enumerate(self._sparsifiers)}
