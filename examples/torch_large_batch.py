"""Trains a perceptron at a large batch size with plain SGD, with LARS, and with LARS under DGC.

horovodrun -np 2 python examples/torch_large_batch.py --data /usr/share/datasets/fashion-mnist
"""

import argparse
import os
from pathlib import Path

import image_data
import torch
from torch import nn
from torch_mnist import accuracy

import hvd_dgc.torch as hvd
from hvd_dgc import DGC, LARS


def train(method: str, data: image_data.Split, args: argparse.Namespace) -> nn.Module:
    torch.manual_seed(args.seed)
    model = nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(data.images[0].size, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()),
        nn.Linear(256, int(data.labels.max()) + 1),
    )
    # The rate that suits batches of 128, scaled with the batch size.
    lr = 0.05 * args.batch_size / 128
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)
    if "LARS" in method:
        optimizer = LARS(optimizer, lars_coeff=args.lars_coeff)
    compression = DGC() if "DGC" in method else hvd.Compression.none
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * args.steps), 1 - step / args.steps)
    )

    images, labels = map(torch.from_numpy, data)
    for _ in range(args.steps):
        rows = torch.randint(len(images), (args.batch_size,))[hvd.rank() :: hvd.size()]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MNIST-format files; by default, 8x8 digits")
    parser.add_argument("--batch-size", type=int, default=4096, help="over all workers")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--lars-coeff", type=float, default=0.005)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    hvd.init()
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // hvd.local_size(), 1))
    train_data, test_data = image_data.load(args.data)
    for method in ("SGD", "LARS", "LARS with DGC"):
        model = train(method, train_data, args)
        if hvd.rank() == 0:
            print(f"{method:13}  {accuracy(model, test_data):.2%}", flush=True)


if __name__ == "__main__":
    main()
