"""One model's training under one rule: its plans, its state table and its step."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any

from hvd_dgc import exclusion
from hvd_dgc.exchange import Communicator, Kernels, Seat
from hvd_dgc.layout import TensorSpec, fingerprint
from hvd_dgc.options import Options
from hvd_dgc.plan import DensePlan, GatherPlan, Plan
from hvd_dgc.rules import Rule
from hvd_dgc.schedule import DENSE
from hvd_dgc.sharding import ShardedPlan
from hvd_dgc.split import SplitPlan
from hvd_dgc.state import Scope, Slot, slots_of
from hvd_dgc.version import __version__

AUDIT_PERIOD = 256  # steps between comparisons of the ranks' weights
MIN_WORKERS_TO_SPLIT = 16

_log = logging.getLogger("hvd_dgc")


@dataclass(frozen=True)
class Stats:
    """This rank's last step. `step` is the number of steps taken."""

    step: int
    sparsity: float
    bytes_sent: int
    dense_bytes: int
    collective: str

    @classmethod
    def of(cls, step: int, plan: Plan, bytes_sent: int) -> "Stats":
        """A sparse step on two levels counts only what its host sends to the others."""
        if isinstance(plan, ShardedPlan) and not plan.averaged:
            bytes_sent = plan.message_bytes
        return cls(step, plan.sparsity, bytes_sent, plan.dense_bytes, plan.collective)

    @property
    def ratio(self) -> float:
        """How many times fewer bytes were sent than without compression."""
        return self.dense_bytes / self.bytes_sent if self.bytes_sent else 1.0


class Engine:
    """Without options, or with one worker, every step is dense and no message is sent."""

    def __init__(
        self,
        rule: Rule,
        parameters: Sequence[tuple[TensorSpec, Any]],
        options: Options | None,
        seat: Seat,
    ) -> None:
        self.rule = rule
        self.workers = seat.workers
        self.clip_norm = (options and options.clip_norm) or 0.0
        self.schedule = options.schedule(rule) if options and seat.workers > 1 else DENSE
        # The state does not depend on the number of workers, which may change.
        self._options = options if options and any(options.schedule(rule).sparsities) else None
        self.tensors = classify(parameters, self._options)
        self.slots = [slots_of(rule, tensor) for tensor in self.tensors]
        self.channel = f"dgc.{fingerprint([(t.shape, t.dtype) for t in self.tensors]) % 2**32:x}"
        self.plans = {
            sparsity: plan_for(rule, self.tensors, options, sparsity, seat)
            if options and sparsity
            else _plan(DensePlan, rule, self.tensors, sparsity, seat)
            for _, sparsity in self.schedule.stages
        }
        for plan in self.plans.values():
            plan.check_limits()  # refuses a job that is too large before it starts

    def plan(self, step: int) -> Plan:
        return self.plans[self.schedule.sparsity(step)]

    def slots_for(self, tensor: TensorSpec, value: Any) -> list[Slot]:
        """The state table's entry for any parameter, such as one that is frozen at present."""
        return slots_of(self.rule, *classify([(tensor, value)], self._options))

    def has_diverged(self, steps_taken: int) -> bool:
        """Whether the slots of local scope differ between ranks."""
        return steps_taken > 0 and not self.plan(steps_taken - 1).averaged

    def tolerates_own(self, scope: Scope, step: int) -> bool:
        """Whether a slot may start that step with one rank's values. Dense steps forbid it."""
        return self.workers == 1 or (scope is Scope.LOCAL and not self.plan(step).averaged)

    def step(
        self, plan: Plan, kernels: Kernels, communicator: Communicator | None, suffix: str = ""
    ) -> None:
        if communicator is None or self.workers == 1:
            kernels.apply(plan.layouts[0], None)
        else:
            plan.run(kernels, communicator, self.channel + suffix)

    def description(self, step: int, *, with_names: bool = True) -> dict[str, str]:
        """What all ranks must agree on."""
        facts = {
            "the hvd-dgc version": __version__,
            "the optimizer": self.rule.name,
            "the sparsity schedule": str(self.schedule),
            "clip_norm": str(self.clip_norm),
            **describe(self.tensors, with_names=with_names),
        }
        hint = "after loading on one rank, broadcast the optimizer's state"
        return facts | {f"the number of steps taken ({hint})": str(step)}

    @cached_property
    def identity(self) -> int:
        return fingerprint(self.description(step=0))

    def announce(self, options: Options, rank: int) -> None:
        if self.workers == 1:
            say_once("DGC has one worker, so training is dense.", logging.WARNING)
        elif options.sparsity is None and rank == 0:
            say_once(f"DGC's sparsity for {self.rule.name} is {self.schedule}.")


def plan_for(
    rule: Rule, tensors: Sequence[TensorSpec], options: Options, sparsity: float, seat: Seat
) -> Plan:
    kind = SplitPlan if _splits(rule, tensors, options, seat) else GatherPlan
    return _plan(kind, rule, tensors, sparsity, seat)


def _plan(
    kind: type[Plan], rule: Rule, tensors: Sequence[TensorSpec], sparsity: float, seat: Seat
) -> Plan:
    arguments = rule, tensors, sparsity, seat
    return ShardedPlan(kind, *arguments) if seat.shards > 1 else kind(*arguments)


def _splits(rule: Rule, tensors: Sequence[TensorSpec], options: Options, seat: Seat) -> bool:
    """Splitting costs a second collective and a second selection, so it has to save much.

    The last stage decides for all, since TensorFlow runs every sparse stage with one trace.
    """
    may_split = seat.workers >= MIN_WORKERS_TO_SPLIT and options.quantize
    last = options.schedule(rule).sparsities[-1]
    return may_split and _splitting_pays(rule, tuple(tensors), last, seat)


@lru_cache(maxsize=1)
def _splitting_pays(
    rule: Rule, tensors: tuple[TensorSpec, ...], sparsity: float, seat: Seat
) -> bool:
    gather, split = (_plan(kind, rule, tensors, sparsity, seat) for kind in (GatherPlan, SplitPlan))
    return gather.received_bytes >= 3 * split.received_bytes


def describe(tensors: Sequence[TensorSpec], *, with_names: bool) -> dict[str, str]:
    """Keras numbers its names as a process makes layers, so they may differ between ranks."""
    facts = {"the number of trainable parameters": str(len(tensors))}
    for index, t in enumerate(tensors):
        facts[f"parameter {index}"] = (
            f"{t.name if with_names else 'a tensor'} ({t.dtype.name}{list(t.shape)}, "
            f"{'sparse' if t.compressed else 'dense by min_size or exclude'}, "
            f"quantize={t.rounded})"
        )
    return facts


def classify(
    parameters: Sequence[tuple[TensorSpec, Any]], options: Options | None
) -> tuple[TensorSpec, ...]:
    """Marks what the options let sparse steps do to each tensor."""
    if options is None:
        return tuple(tensor for tensor, _ in parameters)
    excluded = exclusion.excluded(options.exclude, [(t.name, value) for t, value in parameters])
    return tuple(
        replace(
            tensor,
            compressed=tensor.size >= max(options.min_size, 1) and not is_excluded,
            rounded=options.quantize and not is_excluded,
        )
        for (tensor, _), is_excluded in zip(parameters, excluded, strict=True)
    )


@cache
def say_once(message: str, level: int = logging.INFO) -> None:
    _log.log(level, message)
