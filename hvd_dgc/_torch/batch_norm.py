"""Batch norm over all workers' batches. Torch's and Horovod's work on GPUs only."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.tensors import state_dtype


class SyncBatchNorm(_BatchNorm):
    communicator: TorchCommunicator
    channel: str

    def _check_input_dim(self, inputs: Tensor) -> None:
        if inputs.dim() < 2:
            raise ValueError(f"expected at least 2 dimensions, not {inputs.dim()}")

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return super().forward(inputs)
        self._check_input_dim(inputs)
        wide = inputs.to(state_dtype(inputs))
        mean, variance = (x.to(wide.dtype) for x in self._moments(wide))
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        shape = (-1, *[1] * (inputs.dim() - 2))
        outputs: Tensor = (wide - mean.view(shape)) * scale.view(shape)
        return (outputs if self.bias is None else outputs + self.bias.view(shape)).to(inputs.dtype)

    @torch.compiler.disable
    def _moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """In float64, where the difference of two large squares keeps enough digits."""
        others = [0, *range(2, inputs.dim())]
        variance, mean = (x.double() for x in torch.var_mean(inputs, others, correction=0))
        own = (
            inputs.numel()
            // self.num_features
            * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        )
        count, total, squares = _Sum.apply(own, self.communicator, self.channel)
        mean, variance = total / count, (squares / count - (total / count) ** 2).clamp(min=0)
        if self.running_mean is not None and self.running_var is not None:
            with torch.no_grad():
                batches = self.get_buffer("num_batches_tracked").add_(1)
                rate = 1 / float(batches) if self.momentum is None else self.momentum
                self.running_mean.lerp_(mean.to(self.running_mean), rate)
                self.running_var.lerp_((variance * count / (count - 1)).to(self.running_var), rate)
        return mean, variance


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, communicator: TorchCommunicator, name: str) -> Tensor:
        context.add_up = lambda x, suffix: communicator.allreduce(
            x.contiguous().clone(), name + suffix
        )()
        return context.add_up(own, "")  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.add_up(gradient, ".gradient"), None, None


def synchronize_batch_norm(model: nn.Module, communicator: TorchCommunicator) -> None:
    """In place, so that the optimizer's parameters and the state dict's names stay as they are."""
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm):
            if type(module).forward not in (
                _BatchNorm.forward,
                nn.SyncBatchNorm.forward,
                SyncBatchNorm.forward,
            ):
                raise ValueError(
                    f"sync_batch_norm cannot convert {name}, which has its own forward."
                )
            module.__class__ = SyncBatchNorm
            vars(module).update(communicator=communicator, channel=f"dgc.batch_norm.{name}")
