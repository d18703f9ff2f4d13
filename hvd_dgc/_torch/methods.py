"""Reads a rule and its settings from the parameter groups of a torch optimizer."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import optim

from hvd_dgc import rules
from hvd_dgc.layerwise import checked_lars_options, lamb_settings, lars_settings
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


class Adam(Method):
    state_names = ("exp_avg", "exp_avg_sq", "step")
    unsupported = ("amsgrad", "capturable", "differentiable")

    def rule(self, groups: Sequence[Group]) -> Rule:
        return rules.ADAM

    def settings(self, group: Group, excluded: bool) -> Settings:
        decay, decoupled = float(group["weight_decay"]), group.get("decoupled_weight_decay")
        return Settings(
            lr=float(group["lr"]),
            momentum=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            epsilon=group["eps"],
            decay=0.0 if decoupled else decay,
            shrink=decay if decoupled else 0.0,
            gradient_scale=-1.0 if group.get("maximize") else 1.0,
        )


class Lars(Method):
    state_names = ("velocity",)
    unsupported = Sgd.unsupported

    def rule(self, groups: Sequence[Group]) -> Rule:
        return rules.LARS

    def settings(self, group: Group, excluded: bool) -> Settings:
        adapts = group["adapt"] and not excluded
        return lars_settings(
            Sgd().settings(group, excluded), group, adapts=adapts, decays=not excluded
        )

    def check(self, group: Group) -> None:
        super().check(group)
        checked_lars_options(group)


class Lamb(Method):
    state_names = Adam.state_names
    unsupported = Adam.unsupported

    def rule(self, groups: Sequence[Group]) -> Rule:
        return rules.LAMB

    def settings(self, group: Group, excluded: bool) -> Settings:
        adapts = group["adapt"] and not excluded
        return lamb_settings(Adam().settings(group, excluded), adapts=adapts, decays=not excluded)


def of(optimizer: optim.Optimizer) -> Method | None:
    """The kernels take the step, so a subclass with a `step` of its own has no method."""
    step = inspect.unwrap(type(optimizer).step)
    for cls, method in ((optim.SGD, Sgd), (optim.Adam, Adam)):
        if step is inspect.unwrap(cls.step):
            return method()
    return getattr(optimizer, "_method", None) if step.__module__.startswith("hvd_dgc") else None
