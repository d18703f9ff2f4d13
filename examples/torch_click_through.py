"""Trains a click-through model with a large sparse embedding on parameter servers.

horovodrun -np 4 python examples/torch_click_through.py               2 workers and 2 servers
horovodrun -np 2 python examples/torch_click_through.py --sync none   the same 2 workers, in step
"""

import time

import generated_data
import torch
from generated_data import FIELDS
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import hvd_dgc.torch as hvd

ROWS, BATCH_SIZE = 100_000, 256


class ClickModel(nn.Module):
    """Wide and deep: one column of each embedding goes straight to the logit."""

    def __init__(self, rows: int, width: int = 16, hidden: int = 256) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, width, sparse=True)
        nn.init.normal_(self.table.weight, std=0.01)
        self.deep = nn.Sequential(
            *(nn.Flatten(), nn.Linear(FIELDS * width, hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1)),
        )

    def forward(self, ids: Tensor) -> Tensor:
        vectors = self.table(ids)
        return vectors[..., 0].sum(1) + self.deep(vectors)[:, 0]


def make_optimizer(model: ClickModel) -> torch.optim.Optimizer:
    # A row is in few examples of a batch, so the table takes a far larger rate.
    groups = [{"params": model.table.parameters(), "lr": 80.0}, {"params": model.deep.parameters()}]
    return torch.optim.SGD(groups, lr=0.05)


def take_step(model: ClickModel, optimizer: torch.optim.Optimizer, *seed: int) -> None:
    batch = generated_data.clicks(BATCH_SIZE, model.table.num_embeddings, *seed)
    ids, clicked = torch.from_numpy(batch.ids), torch.from_numpy(batch.clicked)
    optimizer.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(model(ids), clicked).backward()
    optimizer.step()


def train(model: ClickModel, optimizer: torch.optim.Optimizer, steps: int, seed: int) -> None:
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for step in range(steps):
        take_step(model, optimizer, seed, optimizer.worker_rank, step)
        schedule.step()


@torch.no_grad()
def report(model: ClickModel) -> str:
    test = generated_data.clicks(100_000, model.table.num_embeddings, 2**31)
    auc = roc_auc_score(test.clicked, model(torch.from_numpy(test.ids)))
    return (
        f"AUC {auc:.4f}; the best possible is {roc_auc_score(test.clicked, test.true_logits):.4f}"
    )


def main() -> None:
    args = generated_data.arguments(__doc__, steps=3000)
    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    model = ClickModel(ROWS)
    optimizer = hvd.DistributedOptimizer(
        make_optimizer(model), model.named_parameters(), sync=generated_data.SYNCS[args.sync]
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    start = time.perf_counter()
    if optimizer.is_server:
        optimizer.serve()
    else:
        train(model, optimizer, args.steps, args.seed)
        optimizer.finish()
    if hvd.rank() == 0:
        print(f"Trained in {time.perf_counter() - start:.1f} s. {report(model)}.")


if __name__ == "__main__":
    main()
