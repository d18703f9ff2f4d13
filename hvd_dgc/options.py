"""The options of Deep Gradient Compression."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from hvd_dgc import checks, exclusion
from hvd_dgc.rules import WARM_UP_STAGES, Rule
from hvd_dgc.schedule import STEPS_PER_STAGE, Schedule


@dataclass(frozen=True, eq=False)
class Options:
    sparsity: float | Sequence[float] | None = None
    rampup_begin_step: int = 0
    rampup_step: int | None = None
    min_size: int = 16384
    exclude: exclusion.Exclude | None = None
    clip_norm: float | None = None
    quantize: bool = True
    hierarchical: Literal["auto"] | bool = "auto"

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        if isinstance(self.sparsity, Iterable) and not isinstance(self.sparsity, str):
            settle("sparsity", _warm_up_list(self.sparsity))
        elif self.sparsity is not None:
            settle("sparsity", checks.number("sparsity", self.sparsity, below=1))
        for name in ("rampup_begin_step", "min_size"):
            settle(name, checks.whole_number(name, getattr(self, name), least=0))
        if self.rampup_step is not None:
            stages = len(self._sparsities) or WARM_UP_STAGES
            name = f"rampup_step, which is shared among {stages} warm-up stages,"
            settle("rampup_step", checks.whole_number(name, self.rampup_step, least=stages))
        if self.clip_norm is not None:
            settle("clip_norm", checks.number("clip_norm", self.clip_norm, positive=True))
        settle("exclude", exclusion.checked(self.exclude))
        checks.switch("quantize", self.quantize)
        if self.hierarchical != "auto":
            checks.switch("hierarchical", self.hierarchical)

    def schedule(self, rule: Rule) -> Schedule:
        sparsities = self._sparsities or rule.warm_up
        steps = self.rampup_step or STEPS_PER_STAGE * len(sparsities)
        return Schedule(sparsities, self.rampup_begin_step, steps)

    @property
    def _sparsities(self) -> tuple[float, ...]:
        if self.sparsity is None:
            return ()
        return tuple(self.sparsity) if isinstance(self.sparsity, Sequence) else (self.sparsity,)


def _warm_up_list(values: Iterable[object]) -> tuple[float, ...]:
    sparsities = tuple(checks.number("sparsity", value, below=1) for value in values)
    if not sparsities:
        raise ValueError("sparsity must not be an empty list")
    if any(earlier and not later for earlier, later in pairwise(sparsities)):
        raise ValueError("sparsity cannot go back to 0: by then each rank has its own momentum")
    return sparsities
