"""torch.distributed as the transport."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc.courier import Bytes, Courier
from hvd_dgc.exchange import Pending


class ProcessGroupCommunicator(TorchCommunicator):
    """Its collectives need equal lengths on all ranks."""

    is_ordered = True

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group

    @property
    def rank(self) -> int:
        return dist.get_rank(self._group)

    @property
    def size(self) -> int:
        return dist.get_world_size(self._group)

    def join_shards(self, array: Tensor, lengths: Sequence[int], name: str) -> Pending:
        joined = array.new_empty(sum(lengths))
        return self._fill_by_broadcasts(joined, lengths, array, name)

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

    def _broadcast(self, array: Tensor, rank: int, name: str) -> Pending:
        work = dist.broadcast(array, group=self._group, async_op=True, group_src=rank)
        return lambda: _after(work, array)

    def _alltoall(self, array: Tensor, name: str) -> Pending:
        received = torch.empty_like(array)
        work = dist.all_to_all_single(received, array, group=self._group, async_op=True)
        return lambda: _after(work, received)

    def _allreduce(self, array: Tensor, name: str, mean: bool) -> Pending:
        work = dist.all_reduce(array, group=self._group, async_op=True)
        return lambda: _after(work, array).div_(self.size) if mean else _after(work, array)


class ProcessGroupCourier(Courier):
    """What checkpoints need. It has a Gloo group of its own, since NCCL moves no host memory."""

    def __init__(self) -> None:
        super().__init__(None, torch.from_numpy)
        self._group = _host_group(dist.group.WORLD)

    @property
    def rank(self) -> int:
        return dist.get_rank()

    @property
    def size(self) -> int:
        return dist.get_world_size()

    def gather(self, value: Any) -> list[Any]:
        lines = [""] * self.size
        dist.all_gather_object(lines, json.dumps(value), self._group)
        return list(map(json.loads, lines))

    def broadcast(self, buffer: Bytes) -> None:
        dist.broadcast(torch.from_numpy(buffer), 0, self._group)

    def send(self, buffer: Bytes, source: int, target: int) -> None:
        if self.rank == source != target:
            dist.send(torch.from_numpy(buffer), target, self._group)
        elif self.rank == target != source:
            dist.recv(torch.from_numpy(buffer), source, self._group)


@lru_cache(maxsize=1)
def _host_group(world: dist.ProcessGroup) -> Any:
    return dist.new_group(backend="gloo")


def _after(work: Any, result: Tensor) -> Tensor:
    work.wait()
    return result
