"""The base of the optimizers that step through the kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvd_dgc._torch import state_dicts
from hvd_dgc._torch.binding import LEDGER, STEP, Binding
from hvd_dgc._torch.delegating import note_step
from hvd_dgc._torch.methods import Method
from hvd_dgc._torch.names import named_parameters_of
from hvd_dgc._torch.state_dicts import StateDict
from hvd_dgc._torch.tensors import spec_of
from hvd_dgc.exchange import Seat
from hvd_dgc.native.abi import Note
from hvd_dgc.options import Options
from hvd_dgc.state import MASTER, RESIDUAL, Scope, is_estimate


class FusedOptimizer(Optimizer):
    """On its own it takes dense, local steps."""

    _method: Method
    _options: Options | None = None
    _names: Mapping[Tensor, str] = {}
    _binding: Binding | None = None
    _wrapped: Optimizer | None = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._take_step()
        note_step(self)
        return loss

    def share_groups_with(self, optimizer: Optimizer) -> None:
        """Lets a scheduler that holds the wrapped optimizer act on this one."""
        self.param_groups, self._wrapped = optimizer.param_groups, optimizer

    def state_dict(self) -> StateDict:
        binding = self._bind()
        diverged = binding.engine.has_diverged(binding.step)

        def pack(_: Optimizer, packed: StateDict) -> StateDict:
            replicated = [
                {name for name, scope in scopes.items() if scope is Scope.REPLICATED}
                | set(self._method.state_names if binding.engine.workers == 1 else ())
                for scopes in self._scopes()
            ]
            return state_dicts.pack(packed, replicated, self._rank, diverged)

        # As a hook, so that the user's own hooks see the final form.
        with self.register_state_dict_post_hook(pack, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        # Torch would round the state to the parameters' dtype, and replace the groups that
        # schedulers of a wrapped optimizer hold. So it gets no state, and the groups are put back.
        groups, state = self.param_groups, self.state
        loaded: dict[Tensor, StateDict] = {}

        def take_state(_: Optimizer, packed: StateDict) -> StateDict:
            loaded.update(self._read_state(packed))
            return {**packed, "state": {}}

        def install(_: Optimizer) -> None:
            for group, saved in zip(groups, self.param_groups, strict=True):
                group.update(saved, params=group["params"])
            self.param_groups, self.state = groups, state
            state.clear()
            state.update(loaded)
            self._bind()

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @property
    def _rank(self) -> int:
        return 0

    @property
    def seat(self) -> Seat:
        return Seat()

    def _bind(self) -> Binding:
        seat = self.seat
        if self._binding is None or not self._binding.is_current(self, seat):
            self._binding = None  # frees its buffers before the next are made
            self._binding = Binding(self, self._method, self._names, self._options, seat)
        return self._binding

    @torch.compiler.disable
    def _take_step(self) -> None:
        binding = self._bind()
        kernels = binding.kernels
        kernels.load(binding.gradients(), binding.settings())
        binding.engine.step(kernels.plan, kernels, None)
        binding.step += 1

    def _scopes(self) -> list[dict[str, Scope]]:
        """For each parameter, frozen ones too, the scope of each of its slots."""
        engine = self._bind().engine
        return [
            {slot.name: slot.scope for slot in engine.slots_for(spec_of(name, p), p)}
            if p.is_floating_point()
            else {}
            for name, p in named_parameters_of(self, self._names)
        ]

    def _read_state(self, packed: StateDict) -> dict[Tensor, StateDict]:
        """Copies of the saved arrays that this rank may use. Changes nothing if it raises."""
        named = list(named_parameters_of(self, self._names))
        saved = state_dicts.unpack(packed, self._rank)
        if len(saved) != len(named):
            raise ValueError(f"The state is for {len(saved)} parameters, not {len(named)}.")
        engine = self._bind().engine
        step = state_dicts.steps_taken(packed)
        known = {STEP, LEDGER, MASTER.name, RESIDUAL.name, *self._method.state_names}
        state, restarted = {}, []
        for note, ((name, parameter), (shared, own), scopes) in enumerate(
            zip(named, saved, self._scopes(), strict=True), start=1
        ):
            arrays = shared | {
                key: array
                for key, array in own.items()
                if engine.tolerates_own(scopes.get(key, Scope.REPLICATED), step)
            }
            for key, array in arrays.items():
                if key not in known:
                    raise ValueError(
                        f"The state has {key!r}, which {engine.rule.name} does not use."
                    )
                if key not in (STEP, LEDGER, "step") and array.shape != parameter.shape:
                    raise ValueError(
                        f"The saved {key} of {name} has the shape {list(array.shape)}, "
                        f"not {list(parameter.shape)}."
                    )
            state[parameter] = {key: array.detach().clone() for key, array in arrays.items()}
            if any(map(is_estimate, own.keys() - arrays.keys())):
                restarted.append(note)
        if restarted:  # so that Adam's bias correction suits moments that start again as zeros
            state[named[0][1]][LEDGER][restarted, Note.AGE] = 0
        return state
