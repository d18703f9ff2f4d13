"""A long run with overflows and restarts, which checks that nothing drifts, leaks or slows down.

horovodrun -np 4 python benchmarks/soak.py --steps 50000
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import nn

import hvd_dgc.torch as hvd
from hvd_dgc import DGC

LR, MOMENTUM, WINDOWS = 2**-7, 0.9, 10
SHAPES = {"busy": 20_000, "idle": 20_000, "small": 100}


def start() -> tuple[nn.ParameterDict, torch.optim.Optimizer]:
    """Only "idle" has momentum, since the books below are kept for plain sums."""
    model = nn.ParameterDict(
        {name: torch.zeros(n, dtype=torch.float64) for name, n in SHAPES.items()}
    )
    groups = [
        {"params": [model["busy"], model["small"]]},
        {"params": [model["idle"]], "momentum": MOMENTUM},
    ]
    return model, hvd.DistributedOptimizer(torch.optim.SGD(groups, LR), compression=DGC())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    steps = parser.parse_args().steps
    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(hvd.rank())

    model, optimizer = start()
    scaler = torch.amp.GradScaler("cpu", growth_interval=500)
    added = {name: torch.zeros_like(model[name].data) for name in ("busy", "small")}
    times, memory, skipped = [], [], 0
    for window in range(WINDOWS):
        seconds = []
        for step in range(window * steps // WINDOWS, (window + 1) * steps // WINDOWS):
            gradients = {name: torch.randn(n).double() for name, n in SHAPES.items()}
            gradients["idle"] *= step < 10  # its momentum then decays through the subnormals
            overflows = step % 499 == 498
            if overflows and step % hvd.size() == hvd.rank():
                gradients["busy"][0] = torch.inf
            began = time.perf_counter()
            optimizer.zero_grad()
            scaler.scale(sum(model[name] @ g for name, g in gradients.items())).backward()
            scaler.step(optimizer)
            scaler.update()
            seconds.append(time.perf_counter() - began)
            skipped += overflows
            for name in () if overflows else added:
                added[name] += gradients[name]

        with tempfile.TemporaryDirectory() as folder:
            hvd.save_checkpoint(Path(folder, "checkpoint"), model, optimizer)
            model, optimizer = start()
            hvd.load_checkpoint(Path(folder, "checkpoint"), model, optimizer)

        weights = torch.cat([weight.data for weight in model.values()])
        assert (hvd.allgather(weights[None]) == weights).all(), "the replicas differ"
        assert optimizer.stats().step == step + 1 - skipped
        lost = max(
            (
                hvd.allreduce(total - optimizer.state[model[name]]["residual"])
                + model[name].data / LR
            )
            .abs()
            .max()
            for name, total in added.items()
        )
        assert lost < 1e-8, f"{lost} is neither in the weights nor in a residual"
        times.append(1e3 * statistics.median(seconds))
        memory.append(psutil.Process().memory_info().rss / 2**20)
        if hvd.rank() == 0:
            print(
                f"step {step + 1}: {times[-1]:.2f} ms, {memory[-1]:.0f} MiB, lost {lost:.1e}",
                flush=True,
            )
    assert memory[-1] < 1.02 * memory[1], "memory grew"
    assert min(times[-3:]) < 1.25 * max(times[1:4]), "steps slowed down"


if __name__ == "__main__":
    main()
