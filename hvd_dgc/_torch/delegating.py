"""The base of the optimizers that let another one take the step."""

from typing import Any

from torch.optim import Optimizer

from hvd_dgc._torch.state_dicts import StateDict


class Delegating(Optimizer):
    """Its groups, state and hooks are the wrapped optimizer's, so a scheduler may hold either."""

    def __init__(self, wrapped: Optimizer) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped":  # while an instance is being copied
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._wrapped.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._wrapped.add_param_group(param_group)

    def state_dict(self) -> StateDict:
        return self._wrapped.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        self._wrapped.load_state_dict(state_dict)


def note_step(optimizer: Any) -> None:
    """Tells the optimizers inside this one of a step, or their schedulers would warn."""
    while optimizer := getattr(optimizer, "_wrapped", None):
        optimizer._opt_called = True
