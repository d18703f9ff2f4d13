"""Times work that all ranks do together. Every rank gets the same figure, so all decide alike."""

import statistics
import time
from collections.abc import Callable
from typing import Protocol

from hvd_dgc.compressor import DGC
from hvd_dgc.courier import Courier
from hvd_dgc.engine import Stats


class Trials(Protocol):
    """What a front end can time, on made-up weights and gradients. Each returns one run."""

    dense_bytes: int

    def allreduce(self, size: int) -> Callable[[], object]:
        """Of that many float32 values."""

    def local_step(self) -> Callable[[], object]:
        """Of momentum SGD, with no exchange."""

    def step(self, dgc: DGC) -> Callable[[], Stats]: ...


def median_seconds(courier: Courier, run: Callable[[], object], *, budget: float) -> float:
    """Of the slowest rank. It takes 3 to 15 runs, as the budget allows, and drops the first."""
    samples: list[float] = []
    while len(samples) < 3 or (sum(samples) < budget and len(samples) < 15):
        courier.gather(None)
        start = time.perf_counter()
        run()
        samples.append(max(courier.gather(time.perf_counter() - start)))
    return statistics.median_low(samples[1:])


def dense_seconds(courier: Courier, trials: Trials, *, longest: float) -> tuple[float, bool]:
    """An allreduce of the model, and whether that was scaled up from a part of it.

    The part grows until it takes more than a quarter of `longest` seconds.
    """
    values = -(-trials.dense_bytes // 4)
    size = min(values, 2**16)
    while True:
        seconds = median_seconds(courier, trials.allreduce(size), budget=0.1)
        if size == values or seconds > longest / 4:
            return seconds * values / size, size < values
        size = min(values, 4 * size)
