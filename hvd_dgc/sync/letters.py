"""The messages between workers and servers: a line of JSON, and raw arrays."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hvd_dgc.courier import Bytes
from hvd_dgc.errors import MalformedPayloadError
from hvd_dgc.layout import WORD
from hvd_dgc.sync.replica import Values

_DTYPES = ("float32", "float64", "uint32", "int64")


class Letter(NamedTuple):
    box: str  # the receiver takes the letters of each box in order
    head: dict[str, Any]
    arrays: Sequence[Values | None] = ()
    sender: int = -1

    def encode(self) -> Bytes:
        forms = [None if x is None else [x.dtype.name, x.shape] for x in self.arrays]
        outline = np.frombuffer(json.dumps([self.box, self.head, forms]).encode(), np.uint8)
        sections: list[Values] = [np.array([len(outline)], np.int64), outline]
        sections += [np.ascontiguousarray(x) for x in self.arrays if x is not None]
        padded = (
            (x.reshape(-1).view(np.uint8), np.zeros(-x.nbytes % WORD, np.uint8)) for x in sections
        )
        return np.concatenate([part for pair in padded for part in pair])

    @classmethod
    def decode(cls, data: Bytes, sender: int) -> "Letter":
        position = 0

        def take(dtype: str, shape: Sequence[int]) -> Values:
            nonlocal position
            if dtype not in (*_DTYPES, "uint8") or min(shape, default=0) < 0:
                raise ValueError
            array = np.frombuffer(data.data, dtype, math.prod(shape), position).reshape(shape)
            position += array.nbytes + -array.nbytes % WORD
            return array

        try:
            box, head, forms = json.loads(take("uint8", take("int64", [1]).tolist()).tobytes())
            letter = cls(str(box), dict(head), [form and take(*form) for form in forms], sender)
            if position != len(data):
                raise ValueError
        except (ValueError, TypeError, OverflowError):
            raise MalformedPayloadError(f"A message from rank {sender} is malformed.") from None
        return letter
