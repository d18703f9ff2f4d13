"""The state table: the arrays that a tensor needs, and which of them differ between ranks."""

import uuid
from dataclasses import dataclass
from enum import Enum, auto

from hvd_dgc.layout import TensorSpec
from hvd_dgc.native.abi import Column
from hvd_dgc.rules import VARIANCE, Moment, Rule

FORMAT_VERSION = 1  # of saved optimizer state, in every framework

# An elastic job renumbers its ranks, and a survivor must still know its own state.
THIS_PROCESS = uuid.uuid4().hex

RESIDUAL = Moment("residual", Column.RESIDUAL, Column.RESIDUAL)
MASTER = Moment("master", Column.MASTER, Column.MASTER)


class Scope(Enum):
    REPLICATED = auto()
    LOCAL = auto()  # differs between ranks from the first sparse step on


class Resize(Enum):
    """How an array that differs between ranks is shared out among another number of them."""

    COPY_BY_RANK = (False, False)
    COPY_BY_WORKER = (False, True)
    MEAN_BY_RANK = (True, False)
    MEAN_BY_WORKER = (True, True)

    def __init__(self, keeps_mean: bool, by_worker: bool) -> None:
        self.keeps_mean = keeps_mean
        self.by_worker = by_worker  # on two levels, a host has one such array


def is_estimate(slot_name: str) -> bool:
    """Whether one rank's copy may serve another. A variance is no progress that could be counted
    twice, and a rank that started without one would take steps up to 30 times too long."""
    return slot_name == VARIANCE.name


def resize_of(slot_name: str) -> Resize:
    return Resize.COPY_BY_WORKER if is_estimate(slot_name) else Resize.MEAN_BY_WORKER


@dataclass(frozen=True)
class Slot:
    """An array of the tensor's shape, which starts as zeros."""

    moment: Moment
    scope: Scope

    @property
    def name(self) -> str:
        return self.moment.name

    def column(self, averaged: bool) -> Column:
        """What the kernels use it as, in a dense step or in a sparse one."""
        return (
            self.moment.dense if averaged or self.scope is Scope.REPLICATED else self.moment.sparse
        )


def slots_of(rule: Rule, tensor: TensorSpec) -> list[Slot]:
    scope = Scope.LOCAL if tensor.compressed else Scope.REPLICATED
    slots = [Slot(moment, scope) for moment in rule.moments]
    if tensor.compressed:
        needs_residual = all(moment.sparse is not Column.RESIDUAL for moment in rule.moments)
    else:
        needs_residual = tensor.rounded
    if needs_residual:
        slots.append(Slot(RESIDUAL, Scope.LOCAL))
    if tensor.dtype is not tensor.dtype.state:
        slots.append(Slot(MASTER, Scope.REPLICATED))
    return slots


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This optimizer state has format version {version}, and this hvd-dgc reads up to "
            f"{FORMAT_VERSION}. Upgrade it."
        )


def is_own(saved_by_rank: int, saved_by_process: str, rank: int) -> bool:
    """Whether this rank may take saved progress of local scope. No two ranks ever may."""
    return saved_by_rank == rank or saved_by_process == THIS_PROCESS
