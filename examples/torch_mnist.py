"""Trains a small convolutional network without and with DGC, and compares the two.

horovodrun -np 2 python examples/torch_mnist.py [--data /usr/share/datasets/fashion-mnist]
"""

import argparse
import os
import time
from pathlib import Path

import image_data
import torch
from torch import nn

import hvd_dgc.torch as hvd
from hvd_dgc import DGC


def make_model(data: image_data.Split) -> nn.Module:
    _, height, width = data.images.shape
    pool = 2 if height > 16 else 1
    features = 64 * (height // pool // 2) * (width // pool // 2)
    return nn.Sequential(
        nn.Unflatten(1, (1, height)),
        *(nn.Conv2d(1, 32, 3, padding=1), nn.MaxPool2d(pool), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(features, 256), nn.ReLU()),
        nn.Linear(256, int(data.labels.max()) + 1),
    )


def train(
    name: str, compression: object, data: image_data.Split, args: argparse.Namespace
) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(args.seed)
    model = make_model(data)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    optimizer = hvd.DistributedOptimizer(
        optimizer, named_parameters=model.named_parameters(), compression=compression
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    images, labels = map(torch.from_numpy, data)
    steps_per_epoch = len(images) // args.batch_size
    steps = args.epochs * steps_per_epoch if args.epochs else 800
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        if step % steps_per_epoch == 0:
            batches = iter(torch.randperm(len(images)).split(args.batch_size))
        rows = next(batches)[hvd.rank() :: hvd.size()]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        schedule.step()
        if hvd.rank() == 0 and (step + 1) % max(steps // 8, 1) == 0:
            print(f"{name:5}  step {step + 1:5}/{steps}  loss {loss.item():.4f}", flush=True)
    return model, optimizer


@torch.no_grad()
def accuracy(model: nn.Module, data: image_data.Split) -> float:
    images, labels = map(torch.from_numpy, data)
    guesses = torch.cat([model(batch).argmax(1) for batch in images.split(256)])
    return (guesses == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MNIST-format files; by default, 8x8 digits")
    parser.add_argument("--epochs", type=int, help="by default, as many as make 800 steps")
    parser.add_argument("--batch-size", type=int, default=128, help="over all workers")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    hvd.init()
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // hvd.local_size(), 1))
    train_data, test_data = image_data.load(args.data)
    if not hvd.size() <= args.batch_size <= len(train_data.labels):
        parser.error("--batch-size must be between the numbers of workers and of training images")

    results = {}
    for name, compression in (("dense", hvd.Compression.none), ("DGC", DGC())):
        start = time.perf_counter()
        model, optimizer = train(name, compression, train_data, args)
        results[name] = (model, time.perf_counter() - start)
    if hvd.rank() == 0:
        stats = optimizer.stats()
        sent = {"dense": stats.dense_bytes * (hvd.size() > 1), "DGC": stats.bytes_sent}
        print(f"\n{'':5}  test accuracy  bytes in the last step  seconds")
        for name, (model, seconds) in results.items():
            print(f"{name:5}  {accuracy(model, test_data):13.2%}  {sent[name]:22,}  {seconds:7.1f}")
        print(f"At {stats.sparsity:.1%} sparsity, DGC sent {stats.ratio:.0f} times fewer bytes.")


if __name__ == "__main__":
    main()
