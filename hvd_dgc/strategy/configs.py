"""The `*_configs` of a strategy: arguments for a class, checked as soon as they are set."""

import inspect
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar

from hvd_dgc import exclusion
from hvd_dgc.compressor import DGC
from hvd_dgc.layerwise import LAMB, LARS, checked_lars_options


def unknown(owner: str, name: object, known: Collection[str]) -> str:
    (nearest,) = get_close_matches(str(name), known, n=1, cutoff=0)
    return f"{owner} has no {name!r}. Did you mean {nearest!r}?"


def _defaults(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


class Configs(dict[str, Any]):
    name: ClassVar[str]
    defaults: ClassVar[dict[str, Any]]

    def __setitem__(self, key: str, value: Any) -> None:
        self.checked({**self, key: value})
        super().__setitem__(key, value)

    @classmethod
    def checked(cls, given: object) -> "Configs":
        if not isinstance(given, Mapping):
            raise TypeError(f"{cls.name} must be a dict, not {given!r}")
        if stray := next((key for key in given if key not in cls.defaults), None):
            raise ValueError(unknown(cls.name, stray, cls.defaults))
        configs = cls(given)
        try:
            configs.check()
        except (TypeError, ValueError) as error:
            raise type(error)(f"In {cls.name}, {error}") from None
        return configs

    def check(self) -> None:
        exclusion.checked(self.get("exclude"))


class DgcConfigs(Configs):
    name, defaults = "dgc_configs", _defaults(DGC)

    def check(self) -> None:
        self.build()

    def build(self, **changes: Any) -> DGC:
        arguments = self | changes
        if isinstance(sparsity := self.get("sparsity"), list | tuple) and not sparsity:
            arguments["sparsity"] = [0.999]  # as in Fleet
        return DGC(**arguments)


class LarsConfigs(Configs):
    name, defaults = "lars_configs", _defaults(LARS)

    def check(self) -> None:
        super().check()
        checked_lars_options(self.defaults | self)


class LambConfigs(Configs):
    name, defaults = "lamb_configs", _defaults(LAMB)
