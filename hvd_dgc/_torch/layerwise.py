"""LARS and LAMB as torch optimizers."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from hvd_dgc import exclusion
from hvd_dgc._torch import methods
from hvd_dgc._torch.methods import Group
from hvd_dgc._torch.optimizer import FusedOptimizer
from hvd_dgc.layerwise import is_bias_or_norm

_PER_PARAMETER = ("params", "param_names", "excluded")


class LayerwiseOptimizer(FusedOptimizer):
    """Every setting lives in the groups, since Horovod rebuilds an optimizer from those alone."""

    _exclude: exclusion.Exclude | None = None

    def __init__(
        self,
        groups: Iterable[Group],
        defaults: Group | None = None,
        exclude: exclusion.Exclude | None = None,
    ) -> None:
        groups = list(groups)
        self._exclude = exclude
        first = {key: value for key, value in groups[0].items() if key not in _PER_PARAMETER}
        super().__init__(groups, first if defaults is None else defaults)

    def add_param_group(self, param_group: Group) -> None:
        exclude = exclusion.checked(param_group.pop("exclude", self._exclude))
        self._method.check(self.defaults | param_group)
        super().add_param_group(param_group)
        try:
            param_group.setdefault("excluded", _excluded(param_group, exclude))
        except ValueError:
            self.param_groups.pop()
            raise


class Lars(LayerwiseOptimizer):
    _method = methods.Lars()


class Lamb(LayerwiseOptimizer):
    _method = methods.Lamb()


def lars(optimizer: Optimizer, options: Group, exclude: exclusion.Exclude | None) -> Lars:
    if not isinstance(methods.of(optimizer), methods.Sgd):
        raise TypeError(f"LARS wraps torch.optim.SGD, not {type(optimizer).__name__}.")
    return _wrap(Lars, optimizer, options, exclude)  # type: ignore[no-any-return]


def lamb(optimizer: Optimizer, exclude: exclusion.Exclude | None) -> Lamb:
    if not isinstance(methods.of(optimizer), methods.Adam):
        raise TypeError(f"LAMB wraps torch.optim.Adam or AdamW, not {type(optimizer).__name__}.")
    wrapped: Lamb = _wrap(Lamb, optimizer, {}, exclude)
    if optimizer.state:
        wrapped.load_state_dict(optimizer.state_dict())
    return wrapped


def _wrap(
    cls: type, optimizer: Optimizer, options: Group, exclude: exclusion.Exclude | None
) -> Any:
    wrapped = cls(optimizer.param_groups, {**optimizer.defaults, **options, "adapt": True}, exclude)
    wrapped.share_groups_with(optimizer)
    if names := [name for group in wrapped.param_groups for name in group.get("param_names", ())]:
        exclusion.warn_of_idle_patterns(exclude, names)
    return wrapped


def _excluded(group: Group, exclude: exclusion.Exclude | None) -> list[bool]:
    if "param_names" not in group and exclusion.needs_names(exclude):
        raise ValueError(
            "exclude matches names, so make the optimizer from model.named_parameters(), or give "
            "a predicate of (name, parameter)."
        )
    names = group.get("param_names", [""] * len(group["params"]))
    named = list(zip(names, group["params"], strict=True))
    return exclusion.excluded(is_bias_or_norm if exclude is None else exclude, named)
