"""What every distributed Keras optimizer saves of how it was made."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from hvd_dgc import exclusion
from hvd_dgc._keras.optimizer import name_of
from hvd_dgc._keras.patches import OutsideXla
from hvd_dgc.options import Options
from hvd_dgc.state import FORMAT_VERSION

ASSET = "hvd_dgc.json"


@dataclass(frozen=True)
class Aggregation:
    """The arguments of DistributedOptimizer that change the arithmetic."""

    op: int
    backward_passes_per_step: int
    average_aggregated_gradients: bool

    @property
    def pass_gain(self) -> float:
        """The factor on Keras's mean over the passes. Horovod sums them by default."""
        return float(1 if self.average_aggregated_gradients else self.backward_passes_per_step)


class Wrapper(OutsideXla):
    _aggregation: Aggregation
    # Keras's own.
    built: bool
    _trainable_variables: list[Any]
    gradient_accumulation_steps: int | None
    _get_variable_index: Any
    _iterations: Any
    learning_rate: Any

    def get_config(self) -> dict[str, Any]:
        """That of the wrapped optimizer, so that a saved model also opens without this package."""
        passes = self._aggregation.backward_passes_per_step
        own_steps = (self.gradient_accumulation_steps or 1) // passes
        config: dict[str, Any] = super().get_config()  # type: ignore[misc]
        return config | {"gradient_accumulation_steps": own_steps if own_steps > 1 else None}

    def save_assets(self, folder: str) -> None:
        record = {"version": FORMAT_VERSION, "arguments": asdict(self._aggregation)}
        Path(folder, ASSET).write_text(json.dumps(record | self._saved_arguments()))

    def _saved_arguments(self) -> dict[str, Any]:
        return {}

    def _saved_options(self, dgc: Options) -> dict[str, Any]:
        options = {field.name: getattr(dgc, field.name) for field in fields(Options)}
        named = [(name_of(variable), variable) for variable in self._trainable_variables]
        if self.built:
            # Positions, since a predicate cannot be saved and a loaded model may have other names.
            options["exclude"] = exclusion.excluded(options["exclude"], named)
        elif options["exclude"]:
            raise ValueError("Call optimizer.build(model.trainable_variables) before saving.")
        return options
