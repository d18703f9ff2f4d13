"""Finds the models that own an optimizer's parameters.

Horovod's wrapper is given no model, yet batch-norm statistics must be shared, and a server must
know which parameters are embedding tables before it has seen a gradient.
"""

import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

M = TypeVar("M")


def instances(kind: type[M]) -> list[M]:
    # `isinstance` would ask each object for its class, which wakes lazy proxies.
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]


def owners(
    kind: type[M], parameters: Sequence[Any], parameters_of: Callable[[M], Iterable[Any]]
) -> list[M]:
    """The modules that hold any of the parameters, in an order that all ranks share."""
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}
    held = [
        (own, module)
        for module in instances(kind)
        if (own := {positions[id(p)] for p in parameters_of(module) if id(p) in positions})
    ]
    return [module for _, module in sorted(held, key=lambda pair: (min(pair[0]), -len(pair[0])))]
