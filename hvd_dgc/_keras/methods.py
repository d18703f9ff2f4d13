"""Reads a rule and its settings from a Keras optimizer."""

from abc import ABC, abstractmethod
from typing import Any

import keras

from hvd_dgc import rules
from hvd_dgc.layerwise import lamb_settings, lars_settings
from hvd_dgc.native.abi import Settings
from hvd_dgc.rules import Rule


class Method(ABC):
    """One kind of optimizer."""

    @abstractmethod
    def rule(self, optimizer: Any) -> Rule: ...

    @abstractmethod
    def settings(self, optimizer: Any, *, decays: bool, excluded: bool) -> Settings:
        """With a learning rate of 0. The real one is a tensor, and is added later."""

    @abstractmethod
    def plain_state(self, optimizer: Any) -> dict[str, list[Any]]:
        """The slots of a built Keras optimizer of this kind, by our names and conventions."""


class Sgd(Method):
    def rule(self, optimizer: Any) -> Rule:
        return rules.MOMENTUM if optimizer.momentum else rules.PLAIN

    def settings(self, optimizer: Any, *, decays: bool, excluded: bool) -> Settings:
        return Settings(
            lr=0.0,
            momentum=optimizer.momentum,
            shrink=(optimizer.weight_decay or 0.0) * decays,
            nesterov=optimizer.nesterov,
            velocity=True,
        )

    def plain_state(self, optimizer: Any) -> dict[str, list[Any]]:
        return {"momentum_buffer": [-velocity for velocity in optimizer.momentums]}


class Adam(Method):
    def rule(self, optimizer: Any) -> Rule:
        if optimizer.amsgrad:
            raise ValueError("amsgrad=True is not supported by the fused kernels")
        return rules.ADAM

    def settings(self, optimizer: Any, *, decays: bool, excluded: bool) -> Settings:
        return Settings(
            lr=0.0,
            momentum=optimizer.beta_1,
            beta2=optimizer.beta_2,
            epsilon=optimizer.epsilon,
            shrink=(optimizer.weight_decay or 0.0) * decays,
            raw_epsilon=True,
        )

    def plain_state(self, optimizer: Any) -> dict[str, list[Any]]:
        return {"exp_avg": optimizer._momentums, "exp_avg_sq": optimizer._velocities}


class Lars(Method):
    def rule(self, optimizer: Any) -> Rule:
        return rules.LARS

    def settings(self, optimizer: Any, *, decays: bool, excluded: bool) -> Settings:
        sgd = Sgd().settings(optimizer, decays=decays, excluded=excluded)
        return lars_settings(
            sgd, optimizer.lars, adapts=not excluded, decays=decays and not excluded
        )

    def plain_state(self, optimizer: Any) -> dict[str, list[Any]]:
        return {}  # SGD's velocity has no trust ratio in it


class Lamb(Method):
    def rule(self, optimizer: Any) -> Rule:
        Adam().rule(optimizer)
        return rules.LAMB

    def settings(self, optimizer: Any, *, decays: bool, excluded: bool) -> Settings:
        adam = Adam().settings(optimizer, decays=decays, excluded=excluded)
        return lamb_settings(adam, adapts=not excluded, decays=not excluded)

    def plain_state(self, optimizer: Any) -> dict[str, list[Any]]:
        return Adam().plain_state(optimizer)


def of(optimizer: Any) -> Method | None:
    """The kernels take the step, so a subclass with a step of its own has no method."""
    names = ("update_step", "apply", "_backend_update_step")
    for cls, method in ((keras.optimizers.SGD, Sgd), (keras.optimizers.Adam, Adam)):
        if all(getattr(type(optimizer), name) is getattr(cls, name) for name in names):
            return method()
    return getattr(optimizer, "_method", None)
