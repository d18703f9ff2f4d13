"""What the torch optimizer needs of a transport, and the count of what it hands over."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from hvd_dgc.exchange import Pending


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
        self.bytes_sent += array.nbytes
        return self._allgather(array, name)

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

    def from_first(self, array: Tensor, copies: int, name: str) -> Tensor:
        """The first rank's array, which is `copies` times as long as this rank's."""
        return self.allgather(array[:0] if self.rank else array, name)()  # type: ignore[no-any-return]

    def allgather_bytes(self, data: bytes, name: str, device: torch.device) -> bytes:
        """Joins the ranks' bytes, which may differ in length."""
        array = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
        return bytes(self.allgather(array, name)().cpu().numpy())

    @abstractmethod
    def broadcast_state(self, state: Any, root_rank: int) -> Any:
        """The root's nested containers of tensors, or None on the root itself."""

    @abstractmethod
    def _allgather(self, array: Tensor, name: str) -> Pending: ...

    @abstractmethod
    def _allreduce(self, array: Tensor, name: str, mean: bool) -> Pending: ...

    @abstractmethod
    def _alltoall(self, array: Tensor, name: str) -> Pending: ...
