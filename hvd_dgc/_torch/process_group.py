"""torch.distributed as the transport."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc.exchange import Pending


class ProcessGroupCommunicator(TorchCommunicator):
    """Collectives are matched by their order, not by name, and need equal lengths on all ranks."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group

    @property
    def rank(self) -> int:
        return dist.get_rank(self._group)

    @property
    def size(self) -> int:
        return dist.get_world_size(self._group)

    def allgather_bytes(self, data: bytes, name: str, device: torch.device) -> bytes:
        parts = [b""] * self.size
        dist.all_gather_object(parts, data, self._group)
        return b"".join(parts)

    def broadcast_state(self, state: Any, root_rank: int) -> Any:
        is_root = dist.get_rank() == root_rank
        box = [tree_map_only(Tensor, Tensor.cpu, state) if is_root else None]
        dist.broadcast_object_list(box, root_rank, self._group)
        return None if is_root else box[0]

    def _allgather(self, array: Tensor, name: str) -> Pending:
        gathered = array.new_empty(self.size, len(array))
        work = dist.all_gather(list(gathered), array, self._group, async_op=True)
        return lambda: _after(work, gathered.flatten())

    def _alltoall(self, array: Tensor, name: str) -> Pending:
        received = torch.empty_like(array)
        work = dist.all_to_all_single(received, array, group=self._group, async_op=True)
        return lambda: _after(work, received)

    def _allreduce(self, array: Tensor, name: str, mean: bool) -> Pending:
        work = dist.all_reduce(array, group=self._group, async_op=True)
        return lambda: _after(work, array).div_(self.size) if mean else _after(work, array)


def _after(work: Any, result: Tensor) -> Tensor:
    work.wait()
    return result
