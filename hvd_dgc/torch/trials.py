"""Steps to time, for `auto` and `hvd-dgc bench`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import horovod.torch as hvd
import torch

from hvd_dgc.compressor import DGC
from hvd_dgc.engine import Stats
from hvd_dgc.torch.communicator import HorovodCommunicator, TorchCourier
from hvd_dgc.torch.wrapping import DistributedOptimizer


class Trials:
    """`forms` has the shape and the dtype of each parameter."""

    def __init__(self, forms: Sequence[tuple[Sequence[int], str]], device: Any = None) -> None:
        self._forms = [(tuple(shape), getattr(torch, dtype)) for shape, dtype in forms]
        on_gpu = torch.cuda.is_available()
        own = f"cuda:{hvd.local_rank() % torch.cuda.device_count()}" if on_gpu else "cpu"
        self.courier, self.device = TorchCourier(), torch.device(device or own)
        self.dense_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._forms)

    def allreduce(self, size: int) -> Callable[[], object]:
        values = torch.zeros(size, device=self.device)
        everyone = HorovodCommunicator(lambda: hvd.global_process_set)
        return self._waiting(lambda: everyone.allreduce(values, "dgc.link")())

    def local_step(self) -> Callable[[], object]:
        return self._waiting(self._optimizer().step)

    def step(self, dgc: DGC) -> Callable[[], Stats]:
        optimizer = DistributedOptimizer(self._optimizer(), compression=dgc)
        return self._waiting(lambda: optimizer.step() or optimizer.stats())

    def _optimizer(self) -> torch.optim.SGD:
        noise = torch.Generator(self.device).manual_seed(hvd.rank())
        weights = [
            torch.zeros(shape, dtype=dtype, device=self.device) for shape, dtype in self._forms
        ]
        for weight in weights:
            weight.requires_grad_().grad = torch.empty_like(weight).normal_(generator=noise)
        return torch.optim.SGD(weights, 0.01, momentum=0.9, fused=True)

    def _waiting(self, run: Callable[[], Any]) -> Callable[[], Any]:
        if self.device.type != "cuda":
            return run
        return lambda: (run(), torch.cuda.synchronize(self.device))[0]  # type: ignore[func-returns-value]
