"""The state table: the arrays that a tensor needs, and which of them differ between ranks."""

from dataclasses import dataclass
from enum import Enum, auto

from hvd_dgc.native.abi import Column
from hvd_dgc.plan import TensorSpec
from hvd_dgc.rules import Moment, Rule

_RESIDUAL = Moment("residual", Column.RESIDUAL, Column.RESIDUAL)
_MASTER = Moment("master", Column.MASTER, Column.MASTER)


class Scope(Enum):
    REPLICATED = auto()
    LOCAL = auto()  # differs between ranks from the first sparse step on


@dataclass(frozen=True)
class Slot:
    """An array of the tensor's shape, which starts as zeros."""

    moment: Moment
    scope: Scope

    @property
    def name(self) -> str:
        return self.moment.name

    def column(self, sparse: bool) -> Column:
        return self.moment.sparse if sparse else self.moment.dense


def slots_of(rule: Rule, tensor: TensorSpec) -> list[Slot]:
    scope = Scope.LOCAL if tensor.compressed else Scope.REPLICATED
    slots = [Slot(moment, scope) for moment in rule.moments]
    if tensor.compressed:
        needs_residual = all(moment.sparse is not Column.RESIDUAL for moment in rule.moments)
    else:
        needs_residual = tensor.rounded
    if needs_residual:
        slots.append(Slot(_RESIDUAL, Scope.LOCAL))
    if tensor.dtype is not tensor.dtype.state:
        slots.append(Slot(_MASTER, Scope.REPLICATED))
    return slots
