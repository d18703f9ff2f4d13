"""A step's local work, Python included, beside torch's fused optimizer.

python benchmarks/local.py --model resnet50 --threads 1
"""

import argparse
import math
from collections.abc import Callable
from functools import partial

import torch
from timing import GRADIENTS, gradient_stream, median_ms, parameters, print_table
from torch import Tensor

from hvd_dgc import DGC
from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.distributed import DGCOptimizer
from hvd_dgc.bench.shapes import MODELS
from hvd_dgc.native.abi import HEADER_BYTES

SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}
OPTIMIZERS = {"sgd": partial(torch.optim.SGD, **SGD), "adamw": torch.optim.AdamW}


class Replay(TorchCommunicator):
    """Stands for a second worker, whose entries are this one's of the step before."""

    rank, size = 0, 2
    earlier = torch.empty(0)

    def broadcast_state(self, state: object, root_rank: int) -> None:
        raise NotImplementedError

    def _broadcast(self, array: Tensor, rank: int, name: str) -> Callable[[], Tensor]:
        raise NotImplementedError

    def allgather(self, array: Tensor, name: str) -> Callable[[], Tensor]:
        header = HEADER_BYTES // array.element_size()
        other = self.earlier if self.earlier.shape == array.shape else array
        gathered = torch.cat([array, array[:header], other[header:]])
        self.earlier = gathered[: len(array)]
        return lambda: gathered

    _allgather = allgather

    def _alltoall(self, array: Tensor, name: str) -> Callable[[], Tensor]:
        raise NotImplementedError

    def _allreduce(self, array: Tensor, name: str, mean: bool) -> Callable[[], Tensor]:
        return lambda: array


class TopkDGC:
    """The same method, written with torch.topk."""

    def __init__(self, weights: list[Tensor], sparsity: float) -> None:
        self.sparsity = sparsity
        self.large = [w for w in weights if w.numel() >= 16384]
        small = [w for w in weights if w.numel() < 16384]
        self.dense = torch.optim.SGD([{"params": small}], **SGD, fused=True)
        self.state = {
            w: (torch.zeros_like(w).view(-1), torch.zeros_like(w).view(-1)) for w in self.large
        }

    @torch.no_grad()
    def step(self) -> None:
        self.dense.step()
        for w, (u, v) in self.state.items():
            u.mul_(SGD["momentum"]).add_(w.grad.view(-1)).add_(
                w.view(-1), alpha=SGD["weight_decay"]
            )
            v.add_(u)
            chosen = v.abs().topk(math.ceil(len(v) * (1 - self.sparsity)), sorted=False).indices
            w.view(-1).index_add_(0, chosen, v[chosen], alpha=-SGD["lr"])
            u.index_fill_(0, chosen, 0)
            v.index_fill_(0, chosen, 0)


def bytes_held(build: Callable[[], torch.optim.Optimizer]) -> int:
    """All that two steps leave allocated, by torch's own count."""
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer = build()
        optimizer.step()
        optimizer.step()
    return sum(event.self_cpu_memory_usage for event in profile.key_averages())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, nargs="+", default=["resnet50"])
    parser.add_argument("--gradients", choices=GRADIENTS, nargs="+", default=["normal"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="sgd")
    parser.add_argument("--sparsity", type=float, default=0.999)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--copies", type=int, default=1, help="of the model's parameters")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    rows = [measure(model, kind, args) for model in args.model for kind in args.gradients]
    header = [
        "model",
        "gradients",
        "fused, ms",
        "SGD with torch.topk, ms",
        "DGC, ms",
        "DGC / fused",
    ]
    print_table([*header, "extra bytes a parameter"], rows)


def measure(model: str, kind: str, args: argparse.Namespace) -> list[object]:
    weights = parameters(MODELS[model] * args.copies, getattr(torch, args.dtype))
    gradients = gradient_stream(weights, kind)

    def feed(_: str = "") -> None:
        for weight, gradient in zip(weights, next(gradients), strict=True):
            weight.grad = gradient

    def fused() -> torch.optim.Optimizer:
        return OPTIMIZERS[args.optimizer](weights, fused=True)

    def dgc() -> torch.optim.Optimizer:
        return DGCOptimizer(OPTIMIZERS[args.optimizer](weights), DGC(args.sparsity), Replay())

    feed()
    extra = (bytes_held(dgc) - bytes_held(fused)) / sum(weight.numel() for weight in weights)
    optimizers = {"fused": fused(), "topk": TopkDGC(weights, args.sparsity), "dgc": dgc()}
    ms = median_ms(feed, {name: opt.step for name, opt in optimizers.items()}, args.steps)
    return [model, kind, *ms.values(), ms["dgc"] / ms["fused"], extra]


if __name__ == "__main__":
    main()
