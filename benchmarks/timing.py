"""What the benchmarks share: gradients, timers and tables."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count

import torch
from torch import Tensor

from hvd_dgc.bench.shapes import Shape

GRADIENTS = ("normal", "jumping", "mostly-zero")


def parameters(shapes: Sequence[Shape], dtype: torch.dtype, device: str = "cpu") -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return [
        (0.02 * torch.randn(shape, generator=generator, device=device)).to(dtype).requires_grad_()
        for shape in shapes
    ]


def gradient_stream(weights: Sequence[Tensor], kind: str, seed: int = 0) -> Iterator[list[Tensor]]:
    """Gradients that never repeat: windows of one pool of noise, at a new offset each step."""
    generator = torch.Generator().manual_seed(seed)
    pool = torch.randn(max(weight.numel() for weight in weights) + 2**20, generator=generator)
    if kind == "mostly-zero":
        pool[torch.arange(len(pool)) // 128 % 100 > 0] = 0
    pool = pool.to(weights[0].device)
    for step in count():
        scale = 1.0 if kind == "jumping" and step % 2 else 0.01
        offsets = torch.randint(2**20, (len(weights),), generator=generator).tolist()
        yield [
            (pool[offset : offset + weight.numel()] * scale).view_as(weight).to(weight.dtype)
            for weight, offset in zip(weights, offsets, strict=True)
        ]


def median_ms(
    prepare: Callable[[str], object], runs: Mapping[str, Callable[[], object]], steps: int
) -> dict[str, float]:
    """Times the runs in turn, so that a noisy machine affects all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(steps):
        for name, run in runs.items():
            prepare(name)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(times[steps // 4 :]) for name, times in seconds.items()}


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|", flush=True)
