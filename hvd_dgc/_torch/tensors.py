"""Torch tensors as the kernels see them: a dtype and a run of memory."""

import torch
from torch import Tensor

from hvd_dgc.layout import TensorSpec
from hvd_dgc.native.abi import DType

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DType}


def spec_of(
    name: str, tensor: Tensor, *, settings: int = 0, note: int = 1, shard: int = 0
) -> TensorSpec:
    if tensor.dtype not in _DTYPES:
        raise TypeError(
            f"{name} is {tensor.dtype}; the kernels take {', '.join(DType.__members__)}"
        )
    if tensor.layout is not torch.strided or not in_memory_order(tensor).is_contiguous():
        raise ValueError(f"{name} does not fill one block of memory; call .contiguous() on it")
    shape = tuple(in_memory_order(tensor).shape)
    return TensorSpec(name, shape, _DTYPES[tensor.dtype], settings, note, shard)


def state_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view with the dimensions sorted by stride. It is contiguous for channels-last too."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def laid_out_like(reference: Tensor, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` with the reference's device and order in memory, copied only if it must be."""
    if tensor.shape != reference.shape:
        raise ValueError(f"expected the shape {list(reference.shape)}, not {list(tensor.shape)}")
    tensor = tensor.to_dense().to(reference.device, dtype)
    both_contiguous = tensor.is_contiguous() and reference.is_contiguous()
    if both_contiguous or tensor.stride() == reference.stride():
        return tensor
    return torch.empty_like(reference, dtype=dtype).copy_(tensor)


def dense_gradient(parameter: Tensor) -> Tensor:
    """Makes `.grad` a dense tensor laid out like the parameter, with zeros if it was missing."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    else:
        parameter.grad = laid_out_like(parameter, parameter.grad, parameter.dtype)
    return parameter.grad
