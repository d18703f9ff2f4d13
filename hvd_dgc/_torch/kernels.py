"""Calls the kernels on torch tensors."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from hvd_dgc import native
from hvd_dgc._torch.tensors import laid_out_like
from hvd_dgc.exchange import Message
from hvd_dgc.layout import WORD, Layout
from hvd_dgc.native.abi import Call, Column, Note, Settings, Status
from hvd_dgc.plan import Plan
from hvd_dgc.state import Slot


class Kernels:
    """One plan, bound to its weights, state and buffers. Only the gradients move between steps."""

    def __init__(
        self,
        plan: Plan,
        weights: Sequence[Tensor],
        state: Sequence[Mapping[Slot, Tensor]],
        ledger: Tensor,
    ) -> None:
        self.plan = plan
        self._weights, self._state, self._ledger = weights, state, ledger
        self._forms = [_form(weight) for weight in weights]
        self._library = native.library(ledger.device.type)
        self._addresses = np.zeros((len(Column), len(weights)), np.uint64)
        self._addresses[Column.WEIGHTS] = [weight.data_ptr() for weight in weights]
        for index, arrays in enumerate(state):
            for slot, array in arrays.items():
                self._addresses[slot.column(plan.averaged), index] = array.data_ptr()
        self._settings = np.zeros((plan.layouts[0].head.settings, len(Settings._fields)))
        self._copies: list[Tensor] = []
        self._call = Call(
            addresses=self._addresses.ctypes.data,
            settings=self._settings.ctypes.data,
            ledger=ledger.data_ptr(),
        )
        self._tables = {layout: layout.table.ctypes.data for layout in plan.layouts}
        self._messages: dict[Layout, Message] = {}
        self._scratch = self._empty(
            max(map(self._library.scratch_bytes, self._tables.values())), torch.uint8
        )
        self._call.scratch = self._scratch.data_ptr()

    def load(
        self,
        gradients: Sequence[Tensor | None],
        settings: Sequence[Settings] = (),
        *,
        step: int = 0,
        gain: float = 1.0,
        clip_norm: float = 0.0,
        shrunk: bool = False,
        audit: bool = False,
    ) -> None:
        """Sets the inputs of the next kernels. The caller keeps the gradients alive."""
        self._copies = []
        addresses = []
        for gradient, weight, form in zip(gradients, self._weights, self._forms, strict=True):
            if gradient is not None and _form(gradient) != form:
                if _form(weight) != form:
                    raise RuntimeError("A parameter became another view of its own memory.")
                gradient = laid_out_like(weight, gradient, weight.dtype)
                self._copies.append(gradient)
            addresses.append(0 if gradient is None else gradient.data_ptr())
        self._addresses[Column.GRADIENT] = addresses
        if settings:
            self._settings[:] = settings
        call = self._call
        call.step, call.gain, call.clip_norm = step, gain, clip_norm
        call.shrunk, call.audit = shrunk, audit

    def sum_of_squares(self) -> Tensor:
        total = self._empty(1, torch.float64)
        self._run("measure", self.plan.layouts[0], Message(total, None, None))
        return total

    def compress(self, layout: Layout) -> Message:
        self._run("compress", layout, message := self.buffers(layout))
        return message

    def apply(self, layout: Layout, received: Message | None) -> None:
        if received:
            self._call.ranks, rest = divmod(
                received.payload.numel(), layout.head.payload_bytes // WORD
            )
            if rest or not self._call.ranks:
                self._library.check(Status.PLANS_DIFFER)
        self._run("apply", layout, received or Message(None, None, None))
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

    def buffers(self, layout: Layout) -> Message:
        if layout not in self._messages:
            self._messages[layout] = Message(
                self._empty(layout.head.payload_bytes // WORD, torch.int64),
                self._empty(layout.head.sum32_size, torch.float32),
                self._empty(layout.head.sum64_size, torch.float64),
            )
        return self._messages[layout]

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._ledger.device)

    def _run(self, kernel: str, layout: Layout, message: Message) -> None:
        call = self._call
        call.layout = self._tables[layout]
        call.payload, call.sum32, call.sum64 = (x if x is None else x.data_ptr() for x in message)
        call.threads = torch.get_num_threads()
        if self._ledger.is_cuda:
            with torch.cuda.device(self._ledger.device):
                call.stream = torch.cuda.current_stream().cuda_stream
                self._library.run(kernel, call)
        else:
            self._library.run(kernel, call)


def _form(tensor: Tensor) -> object:
    return tensor.stride(), tensor.numel(), tensor.dtype, tensor.is_sparse
