"""Horovod as the transport."""

import time
from collections.abc import Callable
from typing import Any

import horovod.torch as hvd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.tensors import in_memory_order
from hvd_dgc.courier import Courier
from hvd_dgc.exchange import Pending

SHORTEST_POLL, LONGEST_POLL = 0.0005, 0.005  # seconds


class HorovodCommunicator(TorchCommunicator):
    """A rank outside the process set trains alone, as it does in Horovod."""

    def __init__(
        self, process_set: Callable[[], hvd.ProcessSet], predivide_factor: float = 1.0
    ) -> None:
        self._process_set = process_set
        self._predivide_factor = predivide_factor
        self._place = (0, 1)
        hvd.size()  # raises if Horovod is not initialised

    @property
    def rank(self) -> int:
        return self._rank_and_size()[0]

    @property
    def size(self) -> int:
        return self._rank_and_size()[1]

    def broadcast_state(self, state: Any, root_rank: int) -> Any:
        outline = tree_map_only(Tensor, lambda array: array.to("meta"), state)
        outline = hvd.broadcast_object(outline, root_rank, name="dgc.outline")
        is_root = hvd.rank() == root_rank
        if not is_root:
            state = tree_map_only(Tensor, lambda a: torch.empty_like(a, device="cpu"), outline)
        arrays = [leaf for leaf in tree_flatten(state)[0] if isinstance(leaf, Tensor)]
        named = [(f"dgc.state.{i}", as_words(array.cpu())) for i, array in enumerate(arrays)]
        hvd.broadcast_parameters(named, root_rank)
        return None if is_root else state

    def _rank_and_size(self) -> tuple[int, int]:
        # The last known place lets state be saved and restored while an elastic job resets.
        if hvd.is_initialized():
            ours = self._process_set()
            self._place = (ours.rank(), ours.size()) if ours.included() else (0, 1)
        return self._place

    def _allgather(self, array: Tensor, name: str) -> Pending:
        handle = hvd.allgather_async(_staged(array), name, self._process_set())
        return lambda: hvd.synchronize(handle).to(array.device)

    def _broadcast(self, array: Tensor, rank: int, name: str) -> Pending:
        ours = self._process_set()
        handle = hvd.broadcast_async_(array, ours.ranks[rank], name, ours)
        return lambda: hvd.synchronize(handle)

    def _alltoall(self, array: Tensor, name: str) -> Pending:
        handle = hvd.alltoall_async(_staged(array), name=name, process_set=self._process_set())
        return lambda: hvd.synchronize(handle)[0].to(array.device)

    def _allreduce(self, array: Tensor, name: str, mean: bool) -> Pending:
        factor = self._predivide_factor if mean else 1.0
        handle = hvd.allreduce_async_(
            _staged(array),
            name=name,
            op=hvd.Average if mean else hvd.Sum,
            prescale_factor=1 / factor,
            postscale_factor=factor,
            process_set=self._process_set(),
        )
        return lambda: hvd.synchronize(handle)


class TorchCourier(Courier):
    def __init__(self) -> None:
        super().__init__(hvd, torch.from_numpy)

    def _add_up(self, piece: NDArray[Any], name: str) -> None:
        hvd.allreduce_(torch.from_numpy(piece), name=name, op=hvd.Sum)

    def _trade(self, joined: Tensor, lengths: Tensor, name: str) -> Any:
        handle = hvd.alltoall_async(joined, lengths, name)
        pause = SHORTEST_POLL
        while not hvd.poll(handle):  # `synchronize` would spin
            time.sleep(pause)
            pause = min(1.25 * pause, LONGEST_POLL)
        return hvd.synchronize(handle)


def as_words(tensor: Tensor) -> Tensor:
    """A view that Horovod can move: it takes neither bfloat16 nor channels-last."""
    tensor = in_memory_order(tensor.detach())
    return tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor


def _staged(array: Tensor) -> Tensor:
    return array.cpu() if array.is_cuda and not hvd.nccl_built() else array
