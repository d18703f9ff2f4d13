"""The dense average of the gradients, started while the backward pass runs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.tensors import dense_gradient, in_memory_order
from hvd_dgc.exchange import Pending

BUCKET_SIZE = 2**18  # values; a tensor of this size travels alone, with no copy


class Buckets:
    """They start in one order on all ranks, whichever gradients each has, and in whatever order.

    `values_of` gives what to average of a weight.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        channel: str,
        values_of: Callable[[Tensor], Tensor] = dense_gradient,
    ) -> None:
        self._channel, self._values_of = channel, values_of
        self._buckets: list[list[Tensor]] = []
        filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
        for weight in reversed(weights):
            if weight.numel() >= BUCKET_SIZE:
                self._buckets.append([weight])
                continue
            bucket, size = filling.pop(weight.dtype, ([], 0))
            bucket.append(weight)
            if size + weight.numel() >= BUCKET_SIZE:
                self._buckets.append(bucket)
            else:
                filling[weight.dtype] = bucket, size + weight.numel()
        self._buckets += [bucket for bucket, _ in filling.values()]
        self._index = {w: i for i, bucket in enumerate(self._buckets) for w in bucket}
        self.forget()

    def forget(self) -> None:
        self._missing = [set(bucket) for bucket in self._buckets]
        self._in_flight: list[Pending] = []

    def offer(self, weight: Tensor, communicator: TorchCommunicator) -> bool:
        """Takes a finished gradient. Returns False if that one has left already."""
        if (index := self._index[weight]) < len(self._in_flight):
            return False
        self._missing[index].discard(weight)
        while len(self._in_flight) < len(self._buckets) and not self._missing[len(self._in_flight)]:
            self._start_next(communicator)
        return True

    def finish(self, communicator: TorchCommunicator) -> None:
        while len(self._in_flight) < len(self._buckets):
            self._start_next(communicator)
        in_flight = self._in_flight
        self.forget()
        for wait in in_flight:
            wait()

    @torch.no_grad()
    def _start_next(self, communicator: TorchCommunicator) -> None:
        index = len(self._in_flight)
        name = f"{self._channel}.{index}"
        gradients = [in_memory_order(self._values_of(weight)) for weight in self._buckets[index]]
        if len(gradients) == 1:
            self._in_flight.append(communicator.allreduce(gradients[0], name, mean=True))
            return
        mean = communicator.allreduce(
            torch._utils._flatten_dense_tensors(gradients), name, mean=True
        )
        unflatten = torch._utils._unflatten_dense_tensors
        self._in_flight.append(
            lambda: torch._foreach_copy_(gradients, unflatten(mean(), gradients))
        )
