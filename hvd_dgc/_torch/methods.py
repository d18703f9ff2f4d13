"""Reads a rule and its settings from the parameter groups of a torch optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from hvd_dgc import rules
from hvd_dgc.native.abi import Settings
from hvd_dgc.rules import Rule

Group = dict[str, Any]


class Method(ABC):
    """One kind of optimizer."""

    state_names: tuple[str, ...]
    unsupported: tuple[str, ...]

    @abstractmethod
    def rule(self, groups: Sequence[Group]) -> Rule: ...

    @abstractmethod
    def settings(self, group: Group, excluded: bool) -> Settings: ...

    def check(self, group: Group) -> None:
        for option in self.unsupported:
            if group.get(option):
                raise ValueError(
                    f"{option}={group[option]!r} is not supported by the fused kernels"
                )


class Sgd(Method):
    state_names = ("momentum_buffer",)
    unsupported = ("dampening", "differentiable")

    def rule(self, groups: Sequence[Group]) -> Rule:
        return rules.MOMENTUM if any(group["momentum"] for group in groups) else rules.PLAIN

    def settings(self, group: Group, excluded: bool) -> Settings:
        return Settings(
            lr=float(group["lr"]),
            momentum=group["momentum"],
            decay=float(group["weight_decay"]),
            gradient_scale=-1.0 if group.get("maximize") else 1.0,
            nesterov=group["nesterov"],
        )
