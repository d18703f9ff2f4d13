"""Moves a checkpoint's bytes between rank 0 and the others, in pieces of bounded size."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvd_dgc.errors import CheckpointError

PIECE_BYTES = 64 * 2**20

Bytes = NDArray[np.uint8]


class Courier:
    """`hvd` is a Horovod front end, and `to_tensor` makes a tensor of its framework."""

    def __init__(self, hvd: ModuleType, to_tensor: Callable[[Any], Any]) -> None:
        self._hvd, self._to_tensor = hvd, to_tensor
        self.rank, self.size = int(hvd.rank()), int(hvd.size())
        self._failure: str | None = None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value."""
        line = np.frombuffer(bytearray(json.dumps(value).encode() + b"\n"), np.uint8)
        lines = self._hvd.allgather(self._to_tensor(line), name="dgc_checkpoint_gather")
        return list(map(json.loads, lines.numpy().tobytes().splitlines()))

    def broadcast(self, buffer: Bytes) -> None:
        """Fills `buffer` with rank 0's."""
        for piece in _pieces(buffer):
            piece[:] = self._hvd.broadcast(
                self._to_tensor(piece), 0, name="dgc_checkpoint_all"
            ).numpy()

    def send(self, buffer: Bytes, source: int, target: int) -> None:
        """Fills the target's `buffer` with the source's. On other ranks only its length counts."""
        for piece in _pieces(buffer) if source != target else ():
            outgoing = piece if self.rank == source else np.zeros(0, np.uint8)
            splits = np.zeros(self.size, np.int32)
            splits[target] = len(outgoing)
            received, _ = self._hvd.alltoall(
                self._to_tensor(outgoing), self._to_tensor(splits), name="dgc_checkpoint_one"
            )
            if self.rank == target:
                piece[:] = received.numpy()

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

    def raise_failures(self) -> None:
        """Raises, on every rank, the first error that any has held back."""
        if failure := next(filter(None, self.gather(self._failure)), None):
            raise CheckpointError(failure)


def _pieces(buffer: Bytes) -> Iterator[Bytes]:
    return (buffer[start : start + PIECE_BYTES] for start in range(0, len(buffer), PIECE_BYTES))
