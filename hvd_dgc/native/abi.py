"""The structures and constants of api.h."""

import ctypes
from enum import IntEnum
from typing import Any, NamedTuple

TILE = 1 << 16
BUCKETS = 32
HEADER_BYTES = 24


class DType(IntEnum):
    float32 = 0
    float64 = 1
    float16 = 2
    bfloat16 = 3

    @property
    def itemsize(self) -> int:
        return (4, 8, 2, 2)[self]

    @property
    def state(self) -> "DType":
        """The type of the arithmetic and the optimizer state for such weights."""
        return self if self is DType.float64 else DType.float32


class Route(IntEnum):
    AVERAGED = 0
    EXACT = 1
    ROUNDED = 2
    SUMMED = 3
    WATCHED = 4


class Column(IntEnum):
    WEIGHTS = 0
    GRADIENT = 1
    MASTER = 2
    MOMENTUM = 3
    VARIANCE = 4
    RESIDUAL = 5


class Status(IntEnum):
    OK = 0
    PLANS_DIFFER = 1
    STEPS_DIFFER = 2
    WEIGHTS_DIFFER = 3
    MALFORMED = 4
    DEVICE_ERROR = 5


class Note(IntEnum):
    """The fields of a row of the ledger."""

    AGE = 0
    UNIT = 1
    COMPRESSED = 2
    WEIGHT_NORM = 3
    LOCAL_ENERGY = 4
    MEAN_ENERGY = 5
    SPREAD = 6
    FAULT = 7


class Row(NamedTuple):
    tensor: int
    first: int = 0
    size: int = 0
    whole: int = 0
    k: int = 0
    dtype: DType = DType.float32
    route: Route = Route.EXACT
    overshoot: int = 0
    settings: int = 0
    note: int = 0
    sketch: int = 0
    sender: int = -1
    shard: int = 0
    values_at: int = 0
    ladder_at: int = 0
    starts_at: int = 0
    indices_at: int = 0


class Head(NamedTuple):
    rows: int = 0
    tensors: int = 0
    workers: int = 0
    relay: int = False
    adam: int = False
    adaptive: int = False
    settings: int = 0
    sketches: int = 0
    shard: int = 0
    shards: int = 1
    payload_bytes: int = 0
    sum32_size: int = 0
    sum64_size: int = 0
    fingerprint: int = 0


class Settings(NamedTuple):
    """Numbers, or scalar tensors while TensorFlow traces a step."""

    lr: Any
    momentum: Any = 0.0
    beta2: Any = 0.0
    epsilon: Any = 0.0
    decay: Any = 0.0
    shrink: Any = 0.0
    gradient_scale: Any = 1.0
    trust: Any = 0.0
    trust_clip: bool = False
    nesterov: bool = False
    velocity: bool = False
    raw_epsilon: bool = False


class Call(ctypes.Structure):
    _fields_ = (
        ("layout", ctypes.c_void_p),
        ("addresses", ctypes.c_void_p),
        ("settings", ctypes.c_void_p),
        ("ledger", ctypes.c_void_p),
        ("payload", ctypes.c_void_p),
        ("sum32", ctypes.c_void_p),
        ("sum64", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("ranks", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("audit", ctypes.c_int64),
        ("shrunk", ctypes.c_int64),
        ("gain", ctypes.c_double),
        ("clip_norm", ctypes.c_double),
    )
