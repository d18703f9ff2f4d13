"""Trains with AMP, recomputation, gradient merging, LARS and DGC, all from one strategy.

horovodrun -np 2 python examples/torch_strategy.py [--strategy saved.json] [--record job.json]
"""

import argparse
from pathlib import Path

import image_data
import torch
from torch import nn

import hvd_dgc.torch as hvd
from hvd_dgc import DistributedStrategy

BATCH_SIZE = 32  # for each worker


def default_strategy() -> DistributedStrategy:
    strategy = DistributedStrategy(amp=True, amp_loss_scaling=1024)
    strategy.recompute, strategy.recompute_checkpoints = True, ["1", "2"]
    strategy.gradient_merge, strategy.gradient_merge_k_step = True, 2
    strategy.lars, strategy.lars_configs = True, {"lars_coeff": 0.01}
    strategy.dgc, strategy.dgc_configs = True, {"sparsity": [0.75, 0.9375, 0.99], "rampup_step": 30}
    return strategy


def make_model(pixels: int, classes: int) -> nn.Module:
    def block(inputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, 256), nn.LayerNorm(256), nn.ReLU())

    return nn.Sequential(nn.Flatten(), block(pixels), block(256), nn.Linear(256, classes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MNIST-format files; by default, 8x8 digits")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--strategy", type=Path, help="a file from DistributedStrategy.save")
    parser.add_argument("--record", type=Path, help="where to save the job's description")
    args = parser.parse_args()
    strategy = DistributedStrategy.load(args.strategy) if args.strategy else default_strategy()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    (images, labels), test = (map(torch.from_numpy, split) for split in image_data.load(args.data))
    model = make_model(images[0].numel(), int(labels.max()) + 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    model, optimizer = hvd.distribute(model, optimizer, strategy)

    if optimizer.is_server:
        optimizer.serve()
    else:
        for _ in range(args.epochs):
            for rows in torch.randperm(len(images)).split(BATCH_SIZE * optimizer.worker_num)[:-1]:
                own = rows[optimizer.worker_rank :: optimizer.worker_num]
                optimizer.minimize(nn.functional.cross_entropy(model(images[own]), labels[own]))
        optimizer.finish()
    if hvd.rank() == 0:
        test_images, test_labels = test
        right = model.eval()(test_images).argmax(1) == test_labels
        print(f"{optimizer.job_info.strategy}\nTest accuracy {right.float().mean():.2%}")
        if args.record:
            optimizer.job_info.save(args.record)


if __name__ == "__main__":
    main()
