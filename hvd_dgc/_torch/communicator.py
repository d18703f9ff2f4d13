"""What the torch optimizer needs of a transport, and the count of what it hands over."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hvd_dgc.exchange import Pending

LONG_BYTES = 2**21


class TorchCommunicator(ABC):
    """Collectives on contiguous tensors."""

    bytes_sent = 0
    is_ordered = False  # collectives are matched by their order, and not by name

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def size(self) -> int: ...

    def allgather(self, array: Tensor, name: str) -> Pending:
        """The result may be overwritten by the next one of that name."""
        self.bytes_sent += array.nbytes
        if array.is_cpu and array.nbytes >= LONG_BYTES:
            return self._allgather_by_broadcasts(array, name)
        self.release(name)
        return self._allgather(array, name)

    def release(self, name: str) -> None:
        """Frees what long allgathers of that name keep between calls."""
        self._gathered.pop(name, None)

    def alltoall(self, array: Tensor, name: str) -> Pending:
        self.bytes_sent += array.nbytes
        return self._alltoall(array, name)

    def allreduce(self, array: Tensor, name: str, *, mean: bool = False) -> Pending:
        """Overwrites `array` with the sum or the mean."""
        # Neither Horovod nor Gloo can add bfloat16.
        wide = array.float() if array.dtype is torch.bfloat16 else array
        self.bytes_sent += wide.nbytes
        wait = self._allreduce(wide, name, mean)
        return lambda: array.copy_(wait())

    def join_shards(self, array: Tensor, lengths: Sequence[int], name: str) -> Pending:
        """An allgather in which each rank's array has its own length."""
        return self._allgather(array, name)

    def allgather_bytes(self, data: bytes, name: str, device: torch.device) -> bytes:
        """Joins the ranks' bytes, which may differ in length."""
        array = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
        return bytes(self._allgather(array, name)().cpu().numpy())

    @cached_property
    def _gathered(self) -> dict[str, Tensor]:
        return {}

    def _allgather_by_broadcasts(self, array: Tensor, name: str) -> Pending:
        """Gloo's own allgather copies each part twice, into memory that is new at every call."""
        # A rank with another plan meets this one here, and the kernels then refuse the result.
        length = torch.tensor([array.nbytes]).view(array.dtype)
        if not torch.equal(lengths := self._allgather(length, name)(), length.repeat(self.size)):
            return lambda: lengths
        if name not in self._gathered or len(self._gathered[name]) != self.size * len(array):
            self._gathered[name] = array.new_empty(self.size * len(array))
        return self._fill_by_broadcasts(self._gathered[name], [len(array)] * self.size, array, name)

    def _fill_by_broadcasts(
        self, joined: Tensor, lengths: Sequence[int], own: Tensor, name: str
    ) -> Pending:
        parts = torch.split(joined, list(lengths))
        parts[self.rank].copy_(own)
        waits = [
            self._broadcast(part, rank, f"{name}.{rank}.part")
            for rank, part in enumerate(parts)
            if len(part)
        ]

        def wait() -> Tensor:
            for finished in waits:
                finished()
            return joined

        return wait

    @abstractmethod
    def broadcast_state(self, state: Any, root_rank: int) -> Any:
        """The root's nested containers of tensors, or None on the root itself."""

    @abstractmethod
    def _allgather(self, array: Tensor, name: str) -> Pending: ...

    @abstractmethod
    def _broadcast(self, array: Tensor, rank: int, name: str) -> Pending:
        """Overwrites `array` with that rank's."""

    @abstractmethod
    def _allreduce(self, array: Tensor, name: str, mean: bool) -> Pending: ...

    @abstractmethod
    def _alltoall(self, array: Tensor, name: str) -> Pending: ...
