"""What a front end supplies: one rank's model and optimizer, seen as NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hvd_dgc.layout import TensorSpec

Values = NDArray[Any]
Rows = NDArray[np.int64] | slice
ALL = slice(None)


class Patch(NamedTuple):
    """Values for some rows of an array."""

    rows: Rows
    values: Values


Gradient = Values | Patch | None  # a patch for a sparse one, whose rows may repeat
Hyperparameters = list[dict[str, Any]]  # JSON for each group of parameters, with the key "lr"


class Survey(NamedTuple):
    parameters: Sequence[tuple[TensorSpec, Any]]  # those in training; `settings` is the group
    embeddings: Sequence[int]  # positions among the parameters
    buffers: Sequence[Any]  # the rest of the model's state, such as batch-norm statistics


class Replica(Protocol):
    def survey(self) -> Survey: ...

    def is_current(self) -> bool:
        """Whether the parameters of the last survey are still those in training."""

    def read(self, tensor: Any, rows: Rows = ALL) -> Values:
        """The values, with half precision widened. They may share the tensor's memory."""

    def write(self, tensor: Any, values: Values, rows: Rows = ALL) -> None: ...

    def narrowed(self, values: Values, tensor: Any) -> Values:
        """What `read` would give after the values were written to that tensor."""

    def average(self, tensors: Sequence[Any]) -> None:
        """Replaces each by its mean over the ranks, on its own device."""

    def gradient(self, parameter: Any) -> Gradient:
        """In the step that is under way."""

    def rows_stepped(self, parameter: Any) -> Rows:
        """The rows that the last step may have changed."""

    def hyperparameters(self) -> Hyperparameters: ...

    def step(self, gradients: Mapping[int, Gradient], hyperparameters: Hyperparameters) -> None:
        """Runs the optimizer on a server, for the parameters at these positions."""

    def attend_checkpoint(self, path: str, *, saving: bool) -> None:
        """Takes part in other ranks' `save_checkpoint` or `load_checkpoint`."""
