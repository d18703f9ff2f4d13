"""Collectives on NumPy arrays among all ranks, for code that knows no framework."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvd_dgc.exchange import Pending

PIECE_BYTES = 64 * 2**20
POST = "dgc_post"  # the one collective that a second thread makes

Bytes = NDArray[np.uint8]


class Courier:
    """`hvd` is a Horovod front end, and `to_tensor` makes a tensor of its framework."""

    def __init__(self, hvd: Any, to_tensor: Callable[[Any], Any]) -> None:
        self._hvd, self._to_tensor = hvd, to_tensor
        self._place: tuple[int, int] | None = None
        self._failure: str | None = None

    @property
    def rank(self) -> int:
        return self._rank_and_size()[0]

    @property
    def size(self) -> int:
        return self._rank_and_size()[1]

    def allgather(self, array: NDArray[Any], name: str) -> Pending:
        return self._hvd.allgather(self._to_tensor(array), name=name).numpy  # type: ignore[no-any-return]

    def alltoall(self, array: NDArray[Any], name: str) -> Pending:
        return self._hvd.alltoall(self._to_tensor(array), name=name).numpy  # type: ignore[no-any-return]

    def allreduce(self, array: NDArray[Any], name: str) -> Pending:
        """Overwrites a flat `array` with the sum."""
        for piece in _pieces(array):
            self._add_up(piece, name)
        return lambda: array

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value."""
        line = np.frombuffer(bytearray(json.dumps(value).encode() + b"\n"), np.uint8)
        return list(map(json.loads, self.allgather(line, "dgc_gather")().tobytes().splitlines()))

    def broadcast(self, buffer: Bytes) -> None:
        """Fills `buffer` with rank 0's."""
        for piece in _pieces(buffer):
            piece[:] = self._hvd.broadcast(self._to_tensor(piece), 0, name="dgc_broadcast").numpy()

    def send(self, buffer: Bytes, source: int, target: int) -> None:
        """Fills the target's `buffer` with the source's. On other ranks only its length counts."""
        for piece in _pieces(buffer) if source != target else ():
            sends = self.rank == source
            parts = [piece if sends and rank == target else piece[:0] for rank in range(self.size)]
            received = self.deliver(parts, "dgc_send")
            if self.rank == target:
                piece[:] = received[source]

    def deliver(self, parts: Sequence[Bytes], name: str) -> list[Bytes]:
        """Gives each rank its part, and returns what each gave this one. It waits asleep."""
        lengths = np.array([len(part) for part in parts], np.int32)
        joined = self._to_tensor(np.concatenate(parts))
        received, received_lengths = self._trade(joined, self._to_tensor(lengths), name)
        return np.split(received.numpy(), np.cumsum(received_lengths.numpy())[:-1])

    @contextmanager
    def attempt(self, task: str) -> Iterator[None]:
        """Holds an error back, since a rank that left alone would leave the others waiting."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or f"Rank {self.rank} could not {task}: {error}"

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def raise_failures(self, kind: type[Exception]) -> None:
        """Raises, on every rank, the first error that any has held back."""
        own, self._failure = self._failure, None
        if failure := next(filter(None, self.gather(own)), None):
            raise kind(failure)

    def _rank_and_size(self) -> tuple[int, int]:
        # The last known ones let state be restored while an elastic job resets.
        if self._place is None or self._hvd.is_initialized():
            self._place = int(self._hvd.rank()), int(self._hvd.size())
        return self._place

    def _add_up(self, piece: NDArray[Any], name: str) -> None:
        piece[:] = self._hvd.allreduce(self._to_tensor(piece), name=name, op=self._hvd.Sum).numpy()

    def _trade(self, joined: Any, lengths: Any, name: str) -> Any:
        return self._hvd.alltoall(joined, lengths, name=name)


def _pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    length = PIECE_BYTES // array.itemsize
    return (array[start : start + length] for start in range(0, len(array), length))
