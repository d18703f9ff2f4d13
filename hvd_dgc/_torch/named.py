"""Compression of one named tensor, outside any optimizer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hvd_dgc import rules
from hvd_dgc._torch.kernels import Kernels
from hvd_dgc._torch.tensors import spec_of, state_dtype
from hvd_dgc.engine import classify
from hvd_dgc.exchange import Message, Seat
from hvd_dgc.native.abi import Note
from hvd_dgc.options import Options
from hvd_dgc.plan import GatherPlan
from hvd_dgc.state import slots_of


class NamedTensor:
    """The residual and the place in the schedule of one name."""

    def __init__(self, options: Options, name: str, tensor: Tensor) -> None:
        self._options = options
        self._schedule = options.schedule(rules.PLAIN)
        self._signature = (tensor.shape, tensor.dtype, tensor.device)
        wide = torch.empty(tensor.shape, dtype=state_dtype(tensor), device=tensor.device)
        spec_of(name, tensor.new_empty(0))  # refuses other dtypes before they are widened
        (self._spec,) = classify([(spec_of(name, wide), tensor)], options)
        self._state = {slot: torch.zeros_like(wide) for slot in slots_of(rules.PLAIN, self._spec)}
        self._ledger = wide.new_zeros(2, len(Note), dtype=torch.float64)
        self._step = 0

    def compress(self, tensor: Tensor) -> tuple[Tensor, "Context"]:
        payload, context = self.prepare(tensor, workers=1)
        return payload.payload, context

    def prepare(self, tensor: Tensor, workers: int) -> tuple[Message, "Context"]:
        """Takes a step whose message suits this many workers."""
        if (tensor.shape, tensor.dtype, tensor.device) != self._signature:
            raise ValueError(f"The name {self._spec.name!r} has a residual for {self._signature}.")
        sparsity = self._schedule.sparsity(self._step)
        plan = GatherPlan(rules.PLAIN, [self._spec], sparsity, Seat(workers=workers))
        context = Context(plan, self._step, self._ledger, tensor.shape, tensor.dtype)
        gradient = tensor.detach().to_dense().to(state_dtype(tensor)).contiguous()
        kernels = Kernels(plan, [gradient], [self._state], self._ledger)  # never reads the weights
        clip_norm = self._options.clip_norm or 0.0
        kernels.load([gradient], rules.ADD_MEAN, step=self._step, clip_norm=clip_norm)
        self._step += 1
        return kernels.compress(plan.layouts[0]), context


@dataclass(frozen=True)
class Context:
    plan: GatherPlan
    step: int
    ledger: Tensor
    shape: torch.Size
    dtype: torch.dtype

    def decompress(self, payloads: Tensor) -> Tensor:
        if payloads.dtype is not torch.int64:
            raise TypeError(f"A payload is a tensor of int64, not of {payloads.dtype}.")
        return self.mean_of(Message(payloads.to(self.ledger.device).contiguous(), None, None))

    def mean_of(self, received: Message) -> Tensor:
        mean = self.ledger.new_zeros(
            self.shape, dtype=torch.promote_types(self.dtype, torch.float32)
        )
        kernels = Kernels(self.plan, [mean], [{}], self.ledger)
        kernels.load([None], rules.ADD_MEAN, step=self.step)
        kernels.apply(self.plan.layouts[0], received)
        kernels.raise_device_fault()
        return mean.to(self.dtype)
