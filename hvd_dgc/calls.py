"""Calls the kernels through ctypes, on any arrays that have an address."""

from collections.abc import Mapping, Sequence

import numpy as np

from hvd_dgc import native
from hvd_dgc.exchange import Array, Message
from hvd_dgc.layout import WORD, Layout
from hvd_dgc.native.abi import Call, Column, Settings, Status
from hvd_dgc.plan import Plan
from hvd_dgc.state import Slot

_ALIGNMENT = 64


class Calls:
    """One plan, bound to its weights, state and buffers. Only the gradients move between steps.

    The arrays are NumPy's. A framework overrides the methods that make one or take its address.
    """

    def __init__(
        self,
        plan: Plan,
        weights: Sequence[Array],
        state: Sequence[Mapping[Slot, Array]],
        ledger: Array,
        device: str = "cpu",
    ) -> None:
        self.plan = plan
        self._weights, self._state, self._ledger = weights, state, ledger
        self._library = native.library(device)
        self._addresses = np.zeros((len(Column), len(weights)), np.uint64)
        self._addresses[Column.WEIGHTS] = list(map(self._address, weights))
        for index, arrays in enumerate(state):
            for slot, array in arrays.items():
                self._addresses[slot.column(plan.averaged), index] = self._address(array)
        self._settings = np.zeros((plan.layouts[0].head.settings, len(Settings._fields)))
        self._tables = {layout: layout.table.ctypes.data for layout in plan.layouts}
        self._messages: dict[Layout, Message] = {}
        scratch_bytes = max(map(self._library.scratch_bytes, self._tables.values()))
        self._scratch = self._empty(scratch_bytes + _ALIGNMENT, "uint8")
        self._call = Call(
            addresses=self._addresses.ctypes.data,
            settings=self._settings.ctypes.data,
            ledger=self._address(ledger),
            scratch=-(-self._address(self._scratch) // _ALIGNMENT) * _ALIGNMENT,
            threads=1,
        )

    def load(
        self,
        gradients: Sequence[Array | None],
        settings: Sequence[Settings] = (),
        *,
        step: int = 0,
        gain: float = 1.0,
        clip_norm: float = 0.0,
        shrunk: bool = False,
        audit: bool = False,
    ) -> None:
        """Sets the inputs of the next kernels. The caller keeps the gradients alive."""
        self._addresses[Column.GRADIENT] = self._locate(gradients)
        if settings:
            self._settings[:] = settings
        call = self._call
        call.step, call.gain, call.clip_norm = step, gain, clip_norm
        call.shrunk, call.audit = shrunk, audit

    def sum_of_squares(self) -> Array:
        total = self._empty(1, "float64")
        self._run("measure", self.plan.layouts[0], Message(total, None, None))
        return total

    def compress(self, layout: Layout) -> Message:
        self._run("compress", layout, message := self.buffers(layout))
        return message

    def apply(self, layout: Layout, received: Message | None) -> None:
        if received:
            self._call.ranks, rest = divmod(received.payload.nbytes, layout.head.payload_bytes)
            if rest or not self._call.ranks:
                self._library.check(Status.PLANS_DIFFER)
        self._run("apply", layout, received or Message(None, None, None))

    def join(self, first: Array, second: Array) -> Array:
        return np.concatenate([first, second])

    def buffers(self, layout: Layout) -> Message:
        if layout not in self._messages:
            self._messages[layout] = Message(
                self._empty(layout.head.payload_bytes // WORD, "int64"),
                self._empty(layout.head.sum32_size, "float32"),
                self._empty(layout.head.sum64_size, "float64"),
            )
        return self._messages[layout]

    def _run(self, kernel: str, layout: Layout, message: Message) -> None:
        call = self._call
        call.layout = self._tables[layout]
        call.payload, call.sum32, call.sum64 = (
            x if x is None else self._address(x) for x in message
        )
        self._launch(kernel)

    def _launch(self, kernel: str) -> None:
        self._library.run(kernel, self._call)

    def _locate(self, gradients: Sequence[Array | None]) -> list[int]:
        return [0 if gradient is None else self._address(gradient) for gradient in gradients]

    def _address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def _empty(self, size: int, dtype: str) -> Array:
        return np.empty(size, dtype)
