"""Timed steps through each of the torch interfaces."""

import gc
import time
from collections.abc import Iterator, Sequence
from typing import Any

import horovod.torch
import torch
from exchange import Shapes
from timing import gradient_stream, parameters
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import hvd_dgc.torch as hvd
from hvd_dgc import LAMB, LARS, ddp
from hvd_dgc.bench.shapes import Shape
from hvd_dgc.torch.rendezvous import start_torch_distributed

DENSE = "Horovod"


class Widen:
    """Horovod cannot add bfloat16."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        return tensor.float(), tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)


def start(threads: int) -> int:
    hvd.init()
    torch.set_num_threads(threads)
    start_torch_distributed(cuda=False)
    return hvd.rank()


def interfaces(feature: Any) -> list[str]:
    return [
        "drop-in",
        "strategy",
        *(["Horovod", "DDP"] if feature.arguments().keys() == {"compression"} else []),
    ]


def steps(interface: str, shapes: Sequence[Shape], dtype: str, feature: Any) -> Iterator[float]:
    gc.collect()
    model: Any = Shapes(parameters(shapes, getattr(torch, dtype)))
    weights = list(model.parameters())
    if feature.adam:
        optimizer: Any = torch.optim.AdamW(weights, fused=True)
    else:
        optimizer = torch.optim.SGD(weights, 0.01, 0.9, weight_decay=1e-4, fused=True)
    if interface != "strategy" and {"lars", "lamb"} & feature.options.keys():
        optimizer = (LAMB if feature.adam else LARS)(optimizer)

    if interface == "strategy":
        model, optimizer = hvd.distribute(model, optimizer, feature.strategy())
    elif interface == "DDP":
        model = DistributedDataParallel(model)
        ddp.register(model, optimizer, feature.arguments()["compression"])
    elif interface == "Horovod":
        arguments = feature.arguments() or {"compression": Widen}
        optimizer = horovod.torch.DistributedOptimizer(optimizer, **arguments)
    else:
        optimizer = hvd.DistributedOptimizer(optimizer, **feature.arguments())

    for gradients in gradient_stream(weights, "normal", seed=hvd.rank()):
        loss = model([gradients].pop)
        hvd.barrier()
        begin = time.perf_counter()
        if interface == "strategy":
            optimizer.minimize(loss)
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        yield time.perf_counter() - begin
