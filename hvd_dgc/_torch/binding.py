"""Ties an engine to the tensors that an optimizer holds at present."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvd_dgc._torch.kernels import Kernels
from hvd_dgc._torch.methods import Method
from hvd_dgc._torch.names import named_parameters_of, parameters_of
from hvd_dgc._torch.tensors import laid_out_like, spec_of, state_dtype
from hvd_dgc.engine import Engine
from hvd_dgc.exchange import Seat
from hvd_dgc.native.abi import Note, Settings
from hvd_dgc.options import Options
from hvd_dgc.sharding import deal
from hvd_dgc.state import MASTER, Slot

# These two belong to the whole model. They sit in the first parameter's state, where torch and
# Horovod save and broadcast them, and where they stop Horovod from taking a dummy step.
STEP, LEDGER = "dgc_step", "dgc_ledger"


class Binding:
    """Creates missing state, and brings the rest to the layout that the kernels need.

    The kernels keep raw addresses, so a binding lasts only while `is_current`. Moving, freezing
    or adding parameters, loading state and resizing the job all end it.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        method: Method,
        names: Mapping[Tensor, str],
        options: Options | None,
        seat: Seat,
    ) -> None:
        self._method = method
        self._groups = optimizer.param_groups
        variants: dict[tuple[int, bool], int] = {}
        named = enumerate(named_parameters_of(optimizer, names), start=1)
        shards = shards_of(optimizer, seat)
        parameters = []
        for g, group in enumerate(self._groups):
            method.check(group)
            for excluded in group.get("excluded", [False] * len(group["params"])):
                note, (name, parameter) = next(named)
                if parameter.requires_grad and parameter.numel():
                    settings = variants.setdefault((g, excluded), len(variants))
                    spec = spec_of(
                        name, parameter, settings=settings, note=note, shard=shards[note - 1]
                    )
                    parameters.append((spec, parameter))
        self._variants = list(variants)
        self.engine = Engine(method.rule(self._groups), parameters, options, seat)
        self.weights = [parameter for _, parameter in parameters]
        # While their memory is held, no new weights can appear at the same addresses.
        self._memory = [weight.untyped_storage() for weight in self.weights]
        self._state = [
            {slot: _settle(optimizer.state[weight], slot, weight) for slot in slots}
            for weight, slots in zip(self.weights, self.engine.slots, strict=True)
        ]
        self.ledger, self._step = _settle_model(optimizer, self.weights)
        self._kernels: Kernels | None = None
        self._signature = self._sign(optimizer, seat)

    def is_current(self, optimizer: Optimizer, seat: Seat) -> bool:
        return self._sign(optimizer, seat) == self._signature

    @property
    def step(self) -> int:
        """The number of steps taken."""
        return int(self._step)

    @step.setter
    def step(self, step: int) -> None:
        self._step.fill_(step)

    @property
    def kernels(self) -> Kernels:
        """The kernels of the coming step. Buffers of an earlier stage are freed."""
        plan = self.engine.plan(self.step)
        if self._kernels is None or self._kernels.plan is not plan:
            self._kernels = None
            self._kernels = Kernels(plan, self.weights, self._state, self.ledger)
        return self._kernels

    def gradients(self) -> list[Tensor | None]:
        return [weight.grad for weight in self.weights]

    def settings(self) -> list[Settings]:
        return [self._method.settings(self._groups[g], excluded) for g, excluded in self._variants]

    def _sign(self, optimizer: Optimizer, seat: Seat) -> object:
        return (
            seat,
            id(optimizer.param_groups),
            self._method.rule(optimizer.param_groups),
            [
                [p.requires_grad and p.data_ptr() for p in g["params"]]
                for g in optimizer.param_groups
            ],
            [
                array.data_ptr()
                for state in optimizer.state.values()
                for array in state.values()
                if isinstance(array, Tensor)
            ],
        )


def shards_of(optimizer: Optimizer, seat: Seat) -> list[int]:
    return deal(map(Tensor.numel, parameters_of(optimizer)), seat.shards)


def _settle(state: dict[str, Any], slot: Slot, weight: Tensor) -> Tensor:
    dtype = state_dtype(weight)
    if state.get(slot.name) is not None:
        array = laid_out_like(weight, state[slot.name], dtype)
    elif slot.moment is MASTER:
        array = weight.detach().to(dtype)
    else:
        array = torch.zeros_like(weight, dtype=dtype)
    state[slot.name] = array
    return array


def _settle_model(optimizer: Optimizer, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    parameters = parameters_of(optimizer)
    devices = {weight.device for weight in weights} or {torch.device("cpu")}
    if len(devices) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"The parameters are on {listed}; make one optimizer for each device.")
    state = optimizer.state[parameters[0]]
    ledger = torch.zeros(1 + len(parameters), len(Note), dtype=torch.float64, device=devices.pop())
    if LEDGER in state:
        kept = state[LEDGER][: len(ledger)]
        ledger[: len(kept)] = kept
    for note, parameter in enumerate(parameters, start=1):
        if "step" in optimizer.state.get(parameter, ()):  # from torch's own Adam
            ledger[note, Note.AGE] = float(optimizer.state[parameter].pop("step"))
    state[LEDGER] = ledger
    state[STEP] = torch.tensor(int(state.get(STEP, 0)), device="cpu")
    return ledger, state[STEP]
