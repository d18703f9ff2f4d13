"""The entry points of `horovod.tensorflow`, which serve custom training loops."""

from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from hvd_dgc.compressor import DGC, OPTIMIZER_ONLY
from hvd_dgc.tensorflow import wrapping


def DistributedOptimizer(
    optimizer: Any, name: str | None = None, use_locking: bool = False, **arguments: Any
) -> Any:
    """As `hvd_dgc.keras.DistributedOptimizer`. Dense TensorFlow 1 optimizers go to Horovod's."""
    compresses = isinstance(arguments.get("compression"), DGC)
    if isinstance(optimizer, tf.compat.v1.train.Optimizer) and not compresses:
        return hvd.DistributedOptimizer(optimizer, name, use_locking, **arguments)
    if use_locking:
        raise ValueError("use_locking is for TensorFlow 1 optimizers.")
    return wrapping.DistributedOptimizer(optimizer, name, **arguments)


def DistributedGradientTape(gradtape: Any, *arguments: Any, **keywords: Any) -> Any:
    """Horovod's tape. It cannot take DGC, since it never sees the optimizer's momentum."""
    if any(isinstance(argument, DGC) for argument in (*arguments, *keywords.values())):
        raise ValueError(OPTIMIZER_ONLY)
    return hvd.DistributedGradientTape(gradtape, *arguments, **keywords)
