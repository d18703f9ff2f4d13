"""Horovod's callbacks for Keras 3, and two for DGC."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf
from horovod.tensorflow.keras.callbacks import BestModelCheckpoint as BestModelCheckpoint

from hvd_dgc import checks
from hvd_dgc._keras.optimizer import Fused
from hvd_dgc._keras.patches import unwrapped
from hvd_dgc._keras.sync import Synced, has_servers
from hvd_dgc.tensorflow import broadcasting
from hvd_dgc.tensorflow.compressed import Compressed

Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives all ranks the root's weights and optimizer state before the first step."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank, self.device = root_rank, device
        self._local_variables: list[Any] = []

    def register_local_var(self, var: Any) -> None:
        """Leaves a variable out of the broadcast."""
        self._local_variables.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        broadcasting.before_first_step(
            self.model, self.root_rank, self._local_variables, self.device
        )


class MetricAverageCallback(keras.callbacks.Callback):
    """Averages each epoch's logs over the ranks. Put it before the callbacks that read them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_train_begin(self, logs: Logs = None) -> None:
        if has_servers(self.model.optimizer):
            raise ValueError(
                "MetricAverageCallback would wait for the servers, which are not in fit."
            )

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not logs:
            return
        for name in sorted(logs):
            value = tf.constant(np.asarray(logs[name], np.float64))
            mean = hvd.allreduce(value, device_dense=self.device).numpy()
            logs[name] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)` in the epochs of its range.

    A number as `multiplier` is a decay per epoch. Without `staircase` the epoch is fractional and
    the rate changes at each batch. Keras keeps the rate inside the velocity, so
    `momentum_correction` rescales that to the new rate.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.initial_lr = checks.number("initial_lr", initial_lr)
        self.multiplier = (
            multiplier
            if callable(multiplier)
            else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self.__dict__.pop("_rescale_velocity", None)  # it may be traced for another optimizer
        if not self.staircase:
            self.steps_per_epoch = _steps_per_epoch(self)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or ended or (self.staircase and batch):
            return
        optimizer = unwrapped(self.model.optimizer)
        old = float(optimizer.learning_rate)
        epoch = self._epoch + batch / (self.steps_per_epoch or 1)
        optimizer.learning_rate = self.initial_lr * self.multiplier(epoch)
        new = float(optimizer.learning_rate)
        if self.momentum_correction and optimizer.built and old not in (0, new):
            self._rescale_velocity(tf.constant(new / old, tf.float64))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate)

    @cached_property
    def _rescale_velocity(self) -> Any:
        optimizer = unwrapped(self.model.optimizer)

        def rescale(ratio: tf.Tensor) -> None:
            if isinstance(optimizer, Fused):
                optimizer.rescale_velocity(ratio)
            elif getattr(optimizer, "momentum", 0):  # SGD and RMSprop
                for velocity in getattr(optimizer, "momentums", None) or optimizer._momentums:
                    velocity.assign(velocity * tf.cast(ratio, velocity.dtype))

        return tf.function(rescale, autograph=False)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate from `initial_lr / hvd.size()` to `initial_lr` (Goyal et al.)."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            progress = (epoch + 1 / _steps_per_epoch(self)) / warmup_epochs
            return float((1 + min(progress, 1) * (hvd.size() - 1)) / hvd.size())

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if epoch + 1 == self.end_epoch:
            # With steps_per_execution, the last batch that a callback sees comes before the end.
            self.on_train_batch_begin(_steps_per_epoch(self) - 1)
            if self.verbose and hvd.rank() == 0:
                print(f"\nThe learning rate has warmed up to {self.initial_lr:g}.")
        super().on_epoch_end(epoch, logs)


class SparsityWarmupCallback(keras.callbacks.Callback):
    """Spreads DGC's warm-up list over this many epochs, in place of `rampup_step`."""

    def __init__(self, warmup_epochs: float, steps_per_epoch: int | None = None) -> None:
        super().__init__()
        self.warmup_epochs = checks.number("warmup_epochs", warmup_epochs, positive=True)
        self.steps_per_epoch = steps_per_epoch

    def on_train_begin(self, logs: Logs = None) -> None:
        optimizer = _compressed_optimizer(self)
        batches = self.warmup_epochs * _steps_per_epoch(self)
        optimizer.spread_warm_up(round(batches / (optimizer.gradient_accumulation_steps or 1)))


class CompressionStatsCallback(keras.callbacks.Callback):
    """Logs the last step's `sparsity`, `bytes_sent` and `compression_ratio`.

    Put it before the callbacks that read the logs, such as CSVLogger and TensorBoard.
    """

    def on_train_begin(self, logs: Logs = None) -> None:
        _compressed_optimizer(self)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if logs is not None:
            stats = _compressed_optimizer(self).stats()
            logs.update(
                sparsity=stats.sparsity, bytes_sent=stats.bytes_sent, compression_ratio=stats.ratio
            )

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.on_train_batch_end(0, logs)


def _steps_per_epoch(callback: Any) -> int:
    if steps := callback.steps_per_epoch or callback.params.get("steps"):
        return int(steps)
    raise ValueError(
        f"The data has no known length, so give {type(callback).__name__} steps_per_epoch."
    )


def _compressed_optimizer(callback: Any) -> Compressed | Synced:
    optimizer = unwrapped(callback.model.optimizer)
    if not (
        isinstance(optimizer, Compressed)
        or (isinstance(optimizer, Synced) and optimizer.cadence.dgc)
    ):
        raise TypeError(f"{type(callback).__name__} needs an optimizer with compression=DGC(...).")
    return optimizer
