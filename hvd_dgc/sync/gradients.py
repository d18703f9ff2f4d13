"""Gradients on their way from a worker's queue to a server's optimizer."""

from collections.abc import Sequence
from enum import IntEnum, auto
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hvd_dgc.sync.blocks import Block, nonzero_rows, summed_by_row
from hvd_dgc.sync.replica import ALL, Gradient, Hyperparameters, Patch, Values
from hvd_dgc.sync.shards import Shard


class Form(IntEnum):
    """Optimizers tell these apart. A sum has the last form that any of its terms has."""

    MISSING = auto()
    SPARSE = auto()
    DENSE = auto()


class Queued(NamedTuple):
    """One step's gradients, by block."""

    patches: list[Patch]
    forms: list[Form]
    hyperparameters: Hyperparameters

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "Queued":
        patches, forms = [], []
        for block in blocks:
            gradients = [block.replica.gradient(tensor) for tensor in block.tensors]
            forms.append(_form_of(gradients[0]) if block.is_table else Form.DENSE)
            patches.append(_patch_of(block, gradients))
        return cls(patches, forms, blocks[0].replica.hyperparameters())


def common_hyperparameters(steps: Sequence[Queued]) -> Hyperparameters:
    """The last step's, with each group's largest learning rate."""
    by_group = zip(*(step.hyperparameters for step in steps), strict=True)
    return [{**groups[-1], "lr": max(group["lr"] for group in groups)} for groups in by_group]


def merged(index: int, block: Block, steps: Sequence[Queued], common: Hyperparameters) -> Patch:
    """The sum of one block's gradients, each weighted by its own learning rate."""
    patches = [step.patches[index] for step in steps]
    for step, patch in zip(steps, patches, strict=True):
        if step.hyperparameters != common:
            parts = [patch.values] if block.is_table else block.parts(patch.values)
            for spec, part in zip(block.specs, parts, strict=True):
                part *= step.hyperparameters[spec.settings]["lr"] / (
                    common[spec.settings]["lr"] or 1
                )
    if block.is_table:
        return summed_by_row(Patch(*map(np.concatenate, zip(*patches, strict=True))))
    for patch in patches[1:]:
        np.add(patches[0].values, patch.values, out=patches[0].values)
    return patches[0]


def for_optimizer(shard: Shard, patch: Patch, form: Form) -> dict[int, Gradient]:
    """The gradients of the tensors that a shard has values of, with zeros outside the shard."""
    block, rows = shard.block, shard.rows
    if form == Form.MISSING:
        return {}
    if form == Form.SPARSE:
        values = patch.values.reshape(-1, *block.specs[0].shape[1:])
        return {block.positions[0]: Patch(shard.in_block(patch.rows), values)}
    whole = np.zeros(block.shape, block.dtype)
    whole[rows.start : rows.stop : rows.step][patch.rows] = patch.values
    tensors = zip(block.positions, block.parts(whole), pairwise(block.bounds), strict=True)
    return {
        position: part
        for position, part, (start, end) in tensors
        if block.is_table or max(start, rows.start) < min(end, rows.stop)
    }


def _form_of(gradient: Gradient) -> Form:
    if gradient is None:
        return Form.MISSING
    return Form.SPARSE if isinstance(gradient, Patch) else Form.DENSE


def _patch_of(block: Block, gradients: Sequence[Gradient]) -> Patch:
    """A copy, since the framework will use the memory again."""
    if block.is_table and not isinstance(gradients[0], np.ndarray):
        rows, values = gradients[0] or (np.empty(0, np.int64), np.empty(0, block.dtype))
        return Patch(np.array(rows, np.int64), np.array(values).reshape(-1, block.shape[1]))
    values = block.joined(
        _dense(gradient, spec.shape, block.dtype)
        for gradient, spec in zip(gradients, block.specs, strict=True)
    )
    return nonzero_rows(values) if block.is_table else Patch(ALL, values)


def _dense(gradient: Gradient, shape: Sequence[int], dtype: str) -> Values:
    if isinstance(gradient, np.ndarray):
        return gradient
    dense = np.zeros(shape, dtype)
    if gradient:
        np.add.at(dense, gradient.rows, gradient.values)  # type: ignore[arg-type]
    return dense
