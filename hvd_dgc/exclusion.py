"""The `exclude` option: which parameters a method leaves alone."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

Pattern = str | re.Pattern[str]
Exclude = Iterable[Pattern] | Callable[..., bool]


def checked(exclude: Exclude | None) -> tuple[Pattern, ...] | Callable[..., bool] | None:
    if exclude is None or callable(exclude):
        return exclude
    single = isinstance(exclude, str) or not isinstance(exclude, Iterable)
    patterns: tuple[Any, ...] = (exclude,) if single else tuple(exclude)
    if not all(isinstance(pattern, str | re.Pattern) for pattern in patterns):
        raise TypeError(f"exclude must be a list of name patterns or a predicate, not {exclude!r}")
    return patterns


def excluded(exclude: Exclude | None, parameters: Sequence[tuple[str, Any]]) -> list[bool]:
    """Whether `exclude` covers each of the named parameters."""
    if callable(exclude):
        count = 1 if needs_names(exclude) else 2
        return [bool(exclude(*named[:count])) for named in parameters]
    return [any(_matches(pattern, name) for pattern in exclude or ()) for name, _ in parameters]


def needs_names(exclude: Exclude | None) -> bool:
    """Whether it has nothing but names to go by."""
    if not callable(exclude):
        return bool(exclude)
    return sum(p.default is p.empty for p in inspect.signature(exclude).parameters.values()) < 2


def warn_of_idle_patterns(exclude: Exclude | None, names: Sequence[str]) -> None:
    # Not an error: one list may serve several optimizers, or parameters that are added later.
    for pattern in () if exclude is None or callable(exclude) else exclude:
        if not any(_matches(pattern, name) for name in names):
            message = (
                f"exclude pattern {pattern!r} matches no parameter; names are like {names[0]!r}"
            )
            warnings.warn(message, stacklevel=2)


def _matches(pattern: Pattern, name: str) -> bool:
    """A string is a glob for whole parts of a name, so "fc1" takes "fc1.bias" but not "fc10"."""
    if not isinstance(pattern, str):
        return pattern.search(name) is not None
    name, pattern = (text.replace("/", ".").strip(".") for text in (name, pattern))
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
