"""The sparsity at each step."""

from dataclasses import dataclass
from math import ceil

STEPS_PER_STAGE = 40


@dataclass(frozen=True)
class Schedule:
    """`begin` dense steps, then `sparsities` in equal shares of `steps`. The last one stays."""

    sparsities: tuple[float, ...]
    begin: int
    steps: int

    def __str__(self) -> str:
        return ", ".join(f"{sparsity:g} from step {start}" for start, sparsity in self.stages)

    def sparsity(self, step: int) -> float:
        if step < self.begin:
            return 0.0
        count = len(self.sparsities)
        return self.sparsities[min(count - 1, (step - self.begin) * count // self.steps)]

    @property
    def stages(self) -> list[tuple[int, float]]:
        """The first step and the sparsity of each stage."""
        count = len(self.sparsities)
        starts = {0} | {self.begin + ceil(i * self.steps / count) for i in range(count)}
        return [(start, self.sparsity(start)) for start in sorted(starts)]


DENSE = Schedule((0.0,), begin=0, steps=1)


def values_to_send(size: int, sparsity: float) -> int:
    # Without the rounding, 0.999 of 20,000 would give 20.000000000000018 and so 21.
    return max(1, ceil(round(size * (1 - sparsity), 6)))
