"""Horovod as the transport."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from hvd_dgc.courier import POST, Courier
from hvd_dgc.exchange import Pending
from hvd_dgc.topology import is_elastic

_opened: Counter[int] = Counter()


@dataclass
class HorovodCommunicator:
    """A rank outside the process set trains alone.

    Every collective has a name of ours. TensorFlow's own names depend on how a rank happened to
    trace its graph, and Horovod matches collectives by name.
    """

    find_process_set: Callable[[], hvd.ProcessSet]
    compression: Any = hvd.Compression.none
    predivide_factor: float = 1.0
    sparse_as_dense: bool = False
    device_dense: str = ""
    device_sparse: str = ""

    @cached_property
    def process_set(self) -> hvd.ProcessSet:
        with tf.init_scope():
            return self.find_process_set()

    @property
    def rank(self) -> int:
        return int(self.process_set.rank()) if self._included else 0

    @property
    def size(self) -> int:
        return int(self.process_set.size()) if self._included else 1

    def allgather(self, array: tf.Tensor, name: str) -> Pending:
        with tf.device(self.device_sparse):
            gathered = hvd.allgather(array, **self._where(name))
        return lambda: gathered

    def alltoall(self, array: tf.Tensor, name: str) -> Pending:
        with tf.device(self.device_sparse):
            received = hvd.alltoall(array, **self._where(name))
        return lambda: received

    def allreduce(self, array: tf.Tensor, name: str) -> Pending:
        total = hvd.allreduce(
            array, op=hvd.Sum, device_dense=self.device_dense, **self._where(name)
        )
        return lambda: total

    def join_shards(self, array: tf.Tensor, lengths: Sequence[int], name: str) -> Pending:
        """Horovod's allgather finds the lengths itself, so one trace serves every stage."""
        return self.allgather(array, name)

    def average(self, gradients: Sequence[Any]) -> list[Any]:
        """Horovod's usual step: one collective for each gradient, as soon as it is computed."""
        if self.size == 1:
            return list(gradients)
        if tf.executing_eagerly():
            return list(self._average_in_graph(list(gradients)))
        return [self._mean(gradient, f"gradient{i}") for i, gradient in enumerate(gradients)]

    def check_size(self) -> None:
        """A graph is traced for one size, which an elastic job may since have changed."""
        if is_elastic():
            message = "The job was resized: make the tf.function inside the elastic function."
            tf.debugging.assert_equal(hvd.size_op(), hvd.size(), message)

    def renewed(self) -> "HorovodCommunicator":
        """The same, without what it has traced."""
        self.__dict__.pop("_average_in_graph", None)
        return self

    def allgather_bytes(self, data: bytes) -> bytes:
        with tf.init_scope():
            array = tf.io.decode_raw(data, tf.uint8)
            return bytes(hvd.allgather(array, process_set=self.process_set).numpy())

    @cached_property
    def _average_in_graph(self) -> Any:
        """Eager collectives would wait for each other."""
        return tf.function(self.average, autograph=False, reduce_retracing=True)

    def _mean(self, gradient: Any, name: str) -> Any:
        dtype = gradient.dtype
        wide = tf.float32 if dtype == tf.bfloat16 else dtype  # Horovod has no bfloat16
        if isinstance(gradient, tf.IndexedSlices) and not self.sparse_as_dense:
            values = self.allgather(tf.cast(gradient.values, wide), f"{name}.values")()
            indices = self.allgather(gradient.indices, f"{name}.indices")()
            return tf.IndexedSlices(
                tf.cast(values / self.size, dtype), indices, gradient.dense_shape
            )
        mean = hvd.allreduce(
            tf.cast(tf.convert_to_tensor(gradient), wide),
            compression=self.compression,
            device_dense=self.device_dense,
            prescale_factor=1 / self.predivide_factor,
            postscale_factor=self.predivide_factor,
            **self._where(name),
        )
        return tf.cast(mean, dtype)

    @property
    def _included(self) -> bool:
        hvd.size()  # raises if Horovod is not initialised
        return bool(self.process_set.included())

    @cached_property
    def _prefix(self) -> str:
        """Numbered at its first collective, which all ranks reach in the same order."""
        _opened[self.process_set.process_set_id] += 1
        # hvd.elastic.run knows a failed collective by this word in its name.
        return f"HorovodAllreduce_dgc{_opened[self.process_set.process_set_id]}"

    def _where(self, name: str) -> dict[str, Any]:
        # The prefix already tells optimizers apart, and ranks whose shapes differ must still meet.
        name = re.sub(r"^dgc\.\w+", "message", name).replace(".", "_")
        return {
            "name": f"{self._prefix}_{name}",
            "ignore_name_scope": True,
            "process_set": self.process_set,
        }


def eager_means(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """One op for all. The public function would add a cast and a division for each."""
    scale = 1 / hvd.size()
    return list(hvd.mpi_ops._grouped_allreduce(tensors, op=hvd.Sum, postscale_factor=scale))


class KerasCourier(Courier):
    """Eager collectives of one kind share a name, so those of two threads would collide.

    The post's stay eager, since a step that waits for it may hold the only thread for graphs.
    """

    def __init__(self) -> None:
        super().__init__(hvd, tf.constant)

    def _trade(self, joined: tf.Tensor, lengths: tf.Tensor, name: str) -> Any:
        if name == POST:
            return super()._trade(joined, lengths, name)
        return _named_alltoall(name)(joined, lengths)


@cache
def _named_alltoall(name: str) -> Any:
    def alltoall(joined: tf.Tensor, lengths: tf.Tensor) -> Any:
        with tf.device("CPU"):
            return hvd.alltoall(joined, lengths, name=name, ignore_name_scope=True)

    signature = tf.TensorSpec([None], tf.uint8), tf.TensorSpec([None], tf.int32)
    return tf.function(alltoall, autograph=False).get_concrete_function(*signature)
