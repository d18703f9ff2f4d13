"""Times work that all ranks do together. Every rank gets the same figure, so all decide alike."""

import statistics
import time
from collections.abc import Callable

from hvd_dgc.courier import Courier

Allreduce = Callable[[int], Callable[[], object]]  # prepares a dense allreduce of so many values


def median_seconds(
    courier: Courier,
    run: Callable[[], object],
    *,
    budget: float,
    prepare: Callable[[], object] = lambda: None,
) -> float:
    """Of the slowest rank. It takes 3 to 15 runs, as the budget allows, and drops the first."""
    samples: list[float] = []
    while len(samples) < 3 or (sum(samples) < budget and len(samples) < 15):
        prepare()
        courier.gather(None)
        start = time.perf_counter()
        run()
        samples.append(max(courier.gather(time.perf_counter() - start)))
    return statistics.median_low(samples[1:])


def dense_seconds(courier: Courier, allreduce: Allreduce, values: int) -> float:
    """An allreduce of float32 values. On a slow link, a smaller one is timed and scaled up."""
    size = min(values, 2**16)
    while (
        seconds := median_seconds(courier, allreduce(size), budget=0.1)
    ) < 0.15 and size < values:
        size = min(values, 4 * size)
    return seconds * values / size
