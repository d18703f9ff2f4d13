"""Trains a small character transformer with AdamW, without and with DGC.

horovodrun -np 2 python examples/language_model.py [--text FILE]
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

from hvd_dgc import DGC

CONTEXT, WIDTH = 64, 128


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.characters(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def default_text() -> str:
    """The language reference that comes with Python."""
    return "".join(topics.values())


def characters(path: Path | None = None) -> Tensor:
    return torch.tensor(list(path.read_bytes() if path else default_text().encode()))


def split(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Holds out every tenth stretch of the text."""
    held_out = torch.arange(len(tokens)) // (16 * CONTEXT) % 10 == 9
    if held_out.sum() <= CONTEXT:
        raise SystemExit(f"The text is too short: it needs over {145 * CONTEXT} characters.")
    return tokens[~held_out], tokens[held_out]


def loss_at(model: nn.Module, tokens: Tensor, starts: Tensor) -> Tensor:
    windows = tokens[starts[:, None] + torch.arange(CONTEXT + 1)]
    return nn.functional.cross_entropy(
        model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()
    )


@torch.no_grad()
def validation_loss(model: nn.Module, tokens: Tensor, windows: int = 512) -> float:
    starts = torch.linspace(0, len(tokens) - CONTEXT - 1, windows).long()
    return torch.stack([loss_at(model, tokens, some) for some in starts.split(16)]).mean().item()


def warm_up_and_decay(
    optimizer: torch.optim.Optimizer, steps: int
) -> torch.optim.lr_scheduler.LambdaLR:
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps), 1 - step / steps)
    )


def main() -> None:
    import hvd_dgc.torch as hvd

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=1200)
    args = parser.parse_args()

    hvd.init()
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // hvd.local_size(), 1))
    train, held_out = split(characters(args.text))
    for name, compression in (("dense", hvd.Compression.none), ("DGC", DGC())):
        torch.manual_seed(0)
        model = Transformer()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)
        schedule = warm_up_and_decay(optimizer, args.steps)
        for _ in range(args.steps):
            starts = torch.randint(len(train) - CONTEXT, (32,))[hvd.rank() :: hvd.size()]
            optimizer.zero_grad()
            loss_at(model, train, starts).backward()
            optimizer.step()
            schedule.step()
        if hvd.rank() == 0:
            print(f"{name:5}  validation loss {validation_loss(model, held_out):.3f}", flush=True)
    if hvd.rank() == 0:
        stats = optimizer.stats()
        print(f"At {stats.sparsity:.1%} sparsity, DGC sent {stats.ratio:.0f} times fewer bytes.")


if __name__ == "__main__":
    main()
