"""Calls the kernels on torch tensors."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hvd_dgc._torch.tensors import laid_out_like
from hvd_dgc.calls import Calls
from hvd_dgc.exchange import Message
from hvd_dgc.layout import Layout
from hvd_dgc.native.abi import Note
from hvd_dgc.plan import Plan
from hvd_dgc.state import Slot


class Kernels(Calls):
    def __init__(
        self,
        plan: Plan,
        weights: Sequence[Tensor],
        state: Sequence[Mapping[Slot, Tensor]],
        ledger: Tensor,
    ) -> None:
        super().__init__(plan, weights, state, ledger, ledger.device.type)
        self._forms = [_form(weight) for weight in weights]
        self._copies: list[Tensor] = []

    def apply(self, layout: Layout, received: Message | None) -> None:
        super().apply(layout, received)
        if layout is self.plan.layouts[-1]:
            self._copies = []
            torch.autograd.graph.increment_version(self._weights)

    def join(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second])

    def raise_device_fault(self) -> None:
        """A GPU cannot return what its checks found. This waits for it, so call it seldom."""
        if fault := int(self._ledger[0, Note.FAULT]):
            self._ledger[0, Note.FAULT] = 0
            self._library.check(fault)

    def _launch(self, kernel: str) -> None:
        self._call.threads = torch.get_num_threads()
        if self._ledger.is_cuda:
            with torch.cuda.device(self._ledger.device):
                self._call.stream = torch.cuda.current_stream().cuda_stream
                super()._launch(kernel)
        else:
            super()._launch(kernel)

    def _locate(self, gradients: Sequence[Tensor | None]) -> list[int]:
        self._copies = []
        addresses = []
        for gradient, weight, form in zip(gradients, self._weights, self._forms, strict=True):
            if gradient is not None and _form(gradient) != form:
                if _form(weight) != form:
                    raise RuntimeError("A parameter became another view of its own memory.")
                gradient = laid_out_like(weight, gradient, weight.dtype)
                self._copies.append(gradient)
            addresses.append(0 if gradient is None else gradient.data_ptr())
        return addresses

    def _address(self, array: Tensor) -> int:
        return array.data_ptr()

    def _empty(self, size: int, dtype: str) -> Tensor:
        return torch.empty(size, dtype=getattr(torch, dtype), device=self._ledger.device)


def _form(tensor: Tensor) -> object:
    return tensor.stride(), tensor.numel(), tensor.dtype, tensor.is_sparse
