"""Seconds to a given test accuracy on Fashion-MNIST, for two ranks on a shaped link.

python benchmarks/time_to_accuracy.py --plot docs/time_to_accuracy.svg
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import link
import torch
from exchange import ddp, horovod
from matplotlib.figure import Figure
from timing import print_table
from torch import nn

import hvd_dgc.torch as hvd
from hvd_dgc import DGC
from hvd_dgc.torch.rendezvous import start_torch_distributed

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import image_data
import torch_mnist

BATCH_SIZE, TEST_PERIOD = 64, 50  # for each rank; steps
Curve = list[tuple[float, float]]  # seconds of training, and accuracy


def perceptron(_: image_data.Split) -> nn.Module:
    hidden = nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(2048, 10))


MODELS = {"perceptron": perceptron, "convolutions": torch_mnist.make_model}
SETUPS = {
    "DGC(0.99)": horovod(DGC(0.99)),
    "DGC()": horovod(DGC()),
    "PowerSGD, rank 1": ddp(1),
    "PowerSGD, rank 4": ddp(4),
    "Horovod, fp16": horovod(hvd.Compression.fp16),
    "Horovod, dense": horovod(hvd.Compression.none),
}


def train(set_up: Callable, data: tuple[image_data.Split, ...], args: argparse.Namespace) -> Curve:
    """All take the same batches and rates. Testing is not timed."""
    torch.manual_seed(args.seed)
    inner = MODELS[args.model](data[0])
    model, optimizer = set_up(inner)
    optimizer.param_groups[0]["lr"] = 0.03
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    images, labels = map(torch.from_numpy, data[0])
    epochs = torch.cat([torch.randperm(len(images)) for _ in range(1 + args.steps // 400)])
    batches = epochs[hvd.rank() :: 2].split(BATCH_SIZE)
    test = image_data.Split(*(array[hvd.rank() :: 2] for array in data[1]))
    curve, seconds = [], 0.0
    for first in range(0, args.steps, TEST_PERIOD):
        start = time.perf_counter()
        for rows in batches[first : first + TEST_PERIOD]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
        seconds += time.perf_counter() - start
        curve.append(
            (seconds, hvd.allreduce(torch.tensor(torch_mnist.accuracy(inner, test))).item())
        )
        if curve[-1][1] >= args.accuracy:
            break
    return curve


def plot(curves: dict[str, Curve], args: argparse.Namespace) -> None:
    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds of training", ylabel="test accuracy, %", xscale="log")
    for name, curve in curves.items():
        seconds, accuracies = zip(*curve, strict=True)
        style = {"linewidth": 2.5 if name.startswith("DGC") else 1.2}
        label = f"{name}: {seconds[-1]:.0f} s" if accuracies[-1] >= args.accuracy else name
        axes.plot(seconds, [100 * x for x in accuracies], label=label, **style)
    axes.axhline(100 * args.accuracy, color="grey", linestyle=":")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(f"Fashion-MNIST, {args.model}, two ranks sharing {args.link}/s")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(args.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--model", choices=MODELS, default="perceptron")
    parser.add_argument("--link", default="1gbit", help="a rate for tc, shared by both ranks")
    parser.add_argument("--accuracy", type=float, default=0.86)
    parser.add_argument("--steps", type=int, default=1000, help="of the schedule")
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    link.launch(2, args.link)
    hvd.init()
    torch.set_num_threads(1)
    start_torch_distributed(cuda=False)

    data = image_data.load(args.data)
    curves = {name: train(SETUPS[name], data, args) for name in args.only}
    if hvd.rank() == 0:
        rows = [
            [name, TEST_PERIOD * len(c), c[-1][0], f"{c[-1][1]:.2%}"] for name, c in curves.items()
        ]
        print_table(["", "steps", "seconds", "accuracy"], rows)
        if args.plot:
            plot(curves, args)


if __name__ == "__main__":
    main()
