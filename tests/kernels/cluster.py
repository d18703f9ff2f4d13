"""Drives the kernels for several ranks in turn, with no optimizer and no transport."""

import numpy as np
import torch

from hvd_dgc import rules
from hvd_dgc._torch.kernels import Kernels
from hvd_dgc._torch.tensors import spec_of, state_dtype
from hvd_dgc.engine import classify
from hvd_dgc.exchange import Message, Seat
from hvd_dgc.native.abi import Head, Note
from hvd_dgc.options import Options
from hvd_dgc.plan import DensePlan, GatherPlan
from hvd_dgc.state import slots_of


def numpy(tensor):
    return tensor.detach().cpu().to(state_dtype(tensor)).numpy()


def noise(seed, *shape, dtype=torch.float32):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(dtype)


def unaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor])[1:]


class Cluster:
    """`planned_for` sets the number of workers that routes are chosen for."""

    def __init__(self, weights, device, ranks=1, rule=rules.PLAIN, planned_for=1, **options):
        self.device, self.rule, self.planned_for = device, rule, planned_for
        specs = [(spec_of(f"w{i}", w, note=i + 1), w) for i, w in enumerate(weights)]
        self.specs = classify(specs, Options(**{"min_size": 0, "quantize": False} | options))
        self.weights = [[unaligned(w.to(device)) for w in weights] for _ in range(ranks)]
        self.state = [
            [
                {
                    slot: unaligned(torch.zeros_like(w, dtype=state_dtype(w)))
                    for slot in slots_of(rule, spec)
                }
                for w, spec in zip(own, self.specs, strict=True)
            ]
            for own in self.weights
        ]
        shape = (1 + len(weights), len(Note))
        self.ledgers = [
            torch.zeros(shape, dtype=torch.float64, device=device) for _ in range(ranks)
        ]
        self.steps = 0

    def array(self, name, rank=0, index=0):
        return next(numpy(a) for slot, a in self.state[rank][index].items() if slot.name == name)

    def compress(self, gradients, settings, sparsity, **inputs):
        """Returns the message that every rank receives. Dense steps take the mean as gradients."""
        kind = GatherPlan if sparsity else DensePlan
        self.plan = kind(self.rule, self.specs, sparsity, Seat(0, self.planned_for))
        (self.layout,) = self.plan.layouts
        self.layout.table[Head._fields.index("workers")] = len(gradients)
        self.gradients = [
            [g if g is None else unaligned(g.to(self.device)) for g in own] for own in gradients
        ]
        self.kernels = []
        for rank, own in enumerate(self.gradients):
            kernels = Kernels(self.plan, self.weights[rank], self.state[rank], self.ledgers[rank])
            for dirty in (kernels._scratch, *kernels.buffers(self.layout)):
                dirty.view(torch.uint8).random_(
                    generator=torch.Generator(self.device).manual_seed(rank)
                )
            kernels.load(own, [settings], step=self.steps, **inputs)
            self.kernels.append(kernels)
        payloads, sums32, sums64 = zip(
            *(kernels.compress(self.layout) for kernels in self.kernels), strict=True
        )
        return Message(torch.cat(payloads), sum(sums32), sum(sums64))

    def apply(self, received):
        for kernels in self.kernels:
            kernels.apply(self.layout, received)
            kernels.raise_device_fault()
        self.steps += 1

    def step(self, gradients, settings, sparsity, **inputs):
        received = self.compress(gradients, settings, sparsity, **inputs)
        self.apply(received)
        for replica in self.weights[1:]:
            torch.testing.assert_close(replica, self.weights[0], rtol=0, atol=0, equal_nan=True)
        return received
