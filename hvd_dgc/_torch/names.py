"""An optimizer's parameters and their names."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor
from torch.optim import Optimizer

from hvd_dgc import exclusion


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trainable_parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for p in parameters_of(optimizer) if p.requires_grad and p.numel()]


def named_parameters_of(
    optimizer: Optimizer, names: Mapping[Tensor, str]
) -> Iterator[tuple[str, Tensor]]:
    for g, group in enumerate(optimizer.param_groups):
        for i, parameter in enumerate(group["params"]):
            own_name = group["param_names"][i] if "param_names" in group else f"group{g}.param{i}"
            yield names.get(parameter, own_name), parameter


def checked_names(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None,
    exclude: exclusion.Exclude | None,
) -> dict[Tensor, str]:
    """The names that the user gave. A tied parameter goes by its first."""
    named = list(named_parameters or ())
    if not all(isinstance(pair, tuple) for pair in named):
        raise ValueError("named_parameters must hold pairs, as model.named_parameters() does")
    counts = Counter(name for name, _ in named)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"named_parameters repeats the names {repeated}")
    names = {parameter: name for name, parameter in reversed(named)}
    if named_parameters is not None and any(p not in names for p in parameters_of(optimizer)):
        raise ValueError("named_parameters leaves out some of the optimizer's parameters")
    if exclusion.needs_names(exclude) and not (names or "param_names" in optimizer.param_groups[0]):
        raise ValueError("exclude matches names, so pass named_parameters too")
    own_names = [name for name, _ in named_parameters_of(optimizer, names)]
    exclusion.warn_of_idle_patterns(exclude, own_names + list(names.values()))
    return names
