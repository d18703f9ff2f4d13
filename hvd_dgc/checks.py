"""Checks on the values of options. Each returns the value as a plain Python type."""

import math
from numbers import Integral, Real
from types import ModuleType


def whole_number(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def number(name: str, value: object, *, positive: bool = False, below: float = math.inf) -> float:
    """A finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < below or (positive and value == 0):
        raise ValueError(f"{name} must be in {'(' if positive else '['}0, {below}), not {value}")
    return float(value)


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def predivide_factor(hvd: ModuleType, op: object, factor: object) -> float:
    """Checks `op` too. `hvd` is the Horovod module that defines its values."""
    if op not in (hvd.Average, hvd.Sum):
        raise ValueError("Only op=Average and op=Sum are supported.")
    if factor != 1 and op != hvd.Average:
        raise ValueError("gradient_predivide_factor needs op=Average.")
    return number("gradient_predivide_factor", factor, positive=True)
