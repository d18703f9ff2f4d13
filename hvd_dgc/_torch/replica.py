"""A torch optimizer and its model, as `sync` sees them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from hvd_dgc._torch.buckets import Buckets
from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.names import named_parameters_of, trainable_parameters_of
from hvd_dgc._torch.tensors import spec_of, state_dtype
from hvd_dgc.owners import owners
from hvd_dgc.sync.replica import ALL, Gradient, Hyperparameters, Patch, Rows, Survey, Values


class TorchReplica:
    def __init__(
        self,
        optimizer: optim.Optimizer,
        names: Mapping[Tensor, str],
        communicator: TorchCommunicator,
        attend: Callable[[str, bool], None],
    ) -> None:
        self._optimizer, self._names, self._attend = optimizer, names, attend
        self._communicator = communicator
        self._parameters: list[Tensor] = []

    def survey(self) -> Survey:
        groups = {
            p: g for g, group in enumerate(self._optimizer.param_groups) for p in group["params"]
        }
        self._parameters = trainable_parameters_of(self._optimizer)
        names = {p: name for name, p in named_parameters_of(self._optimizer, self._names)}
        specs = [
            replace(spec_of(names[p], p, settings=groups[p]), shape=tuple(p.shape))
            for p in self._parameters
        ]
        # A half-built module, left by a constructor that raised, has no tables yet.
        models = owners(
            nn.Module, list(groups), lambda m: m.parameters() if "_modules" in vars(m) else ()
        )
        modules = list(dict.fromkeys(module for model in models for module in model.modules()))
        tables = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        buffers = (
            buffer
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        )
        return Survey(
            list(zip(specs, self._parameters, strict=True)),
            [i for i, p in enumerate(self._parameters) if p in tables or _has_sparse_gradient(p)],
            list(dict.fromkeys(buffers)),
        )

    def is_current(self) -> bool:
        return list(map(id, trainable_parameters_of(self._optimizer))) == list(
            map(id, self._parameters)
        )

    def read(self, tensor: Tensor, rows: Rows = ALL) -> Values:
        tensor = tensor.detach()
        if not isinstance(rows, slice):
            tensor = tensor.index_select(0, torch.from_numpy(rows).to(tensor.device))
        tensor = tensor.cpu()
        return (tensor.to(state_dtype(tensor)) if tensor.is_floating_point() else tensor).numpy()

    def write(self, tensor: Tensor, values: Values, rows: Rows = ALL) -> None:
        source = torch.from_numpy(np.asarray(values))
        if isinstance(rows, slice):
            tensor.detach().copy_(source)
        else:
            indices = torch.from_numpy(rows).to(tensor.device)
            tensor.detach().index_copy_(0, indices, source.to(tensor))

    def narrowed(self, values: Values, tensor: Tensor) -> Values:
        return self.read(torch.from_numpy(values).to(tensor.dtype))

    def average(self, tensors: Sequence[Tensor]) -> None:
        Buckets(tensors, "dgc.weights", Tensor.detach).finish(self._communicator)

    def gradient(self, parameter: Tensor) -> Gradient:
        if (gradient := parameter.grad) is None:
            return None
        if _has_sparse_gradient(parameter):
            return Patch(self.read(gradient._indices()[0]), self.read(gradient._values()))
        return self.read(gradient.to_dense())

    def rows_stepped(self, parameter: Tensor) -> Rows:
        if parameter.grad is None:
            return np.empty(0, np.int64)
        keeps_to_rows = type(self._optimizer) in (optim.SGD, optim.Adagrad, optim.SparseAdam)
        has_momentum = "momentum_buffer" in self._optimizer.state.get(parameter, ())
        if _has_sparse_gradient(parameter) and keeps_to_rows and not has_momentum:
            return self.read(parameter.grad._indices()[0]).copy()
        return ALL

    def hyperparameters(self) -> Hyperparameters:
        """The rate, and the other numbers that a scheduler may change."""
        return [
            {key: value for key, value in group.items() if isinstance(value, float)}
            | {"lr": float(group["lr"])}
            | ({"betas": list(map(float, group["betas"]))} if "betas" in group else {})
            for group in self._optimizer.param_groups
        ]

    def step(self, gradients: Mapping[int, Gradient], hyperparameters: Hyperparameters) -> None:
        for group, values in zip(self._optimizer.param_groups, hyperparameters, strict=True):
            group.update(values)
        for position, parameter in enumerate(self._parameters):
            parameter.grad = _as_gradient(gradients.get(position), parameter)
        self._optimizer.step()

    def attend_checkpoint(self, path: str, *, saving: bool) -> None:
        self._attend(path, saving)


def _has_sparse_gradient(parameter: Tensor) -> bool:
    gradient = parameter.grad
    return gradient is not None and gradient.is_sparse and gradient.sparse_dim() == 1


def _as_gradient(gradient: Gradient, parameter: Tensor) -> Any:
    if isinstance(gradient, Patch):
        rows, values = torch.as_tensor(gradient.rows)[None], torch.from_numpy(gradient.values)
        return torch.sparse_coo_tensor(
            rows, values, parameter.shape, is_coalesced=True, check_invariants=False
        ).to(parameter)
    if gradient is None:
        return None
    return torch.empty_like(parameter).copy_(torch.from_numpy(gradient))
