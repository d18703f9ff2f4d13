"""What `hvd-dgc bench` found, as a table, JSON or a plot."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

BACKWARD_SHARE = 2 / 3  # of the two passes; a dense exchange runs meanwhile
LEAST_GAIN = 1.1


@dataclass(frozen=True)
class Timing:
    """One step's exchange and update. `bytes` is what a rank hands to the collectives."""

    sparsity: float
    ms: float
    bytes: int
    collective: str
    estimated: bool = False

    @property
    def name(self) -> str:
        return f"DGC at {self.sparsity:g}" if self.sparsity else "dense"


@dataclass(frozen=True)
class Report:
    model: str
    ranks: int
    device: str
    latency_ms: float
    gbit_per_second: float
    exchange_ms: float  # of the dense step
    timings: list[Timing]  # the dense one first
    compute_ms: float | None

    def gain(self, compute_ms: float) -> float:
        """How many times as fast a whole step is with the fastest DGC."""
        dense, *sparse = self.timings
        hidden = min(self.exchange_ms, BACKWARD_SHARE * compute_ms)
        return (compute_ms + dense.ms - hidden) / (compute_ms + min(x.ms for x in sparse))

    @property
    def pays(self) -> bool:
        return self.gain(self.compute_ms or 0.0) >= LEAST_GAIN

    @property
    def verdict(self) -> str:
        gain = self.gain(self.compute_ms or 0.0)
        if not self.pays:
            return f"Compression will not pay here: a step would be {gain:.2f} times as fast."
        if self.compute_ms is not None:
            return f"Compression pays: a whole step would be {gain:.1f} times as fast."
        dense, *sparse = self.timings
        limit = (dense.ms - LEAST_GAIN * min(x.ms for x in sparse)) / (
            BACKWARD_SHARE + LEAST_GAIN - 1
        )
        return (
            f"Compression pays if your forward and backward pass take less than {limit:,.0f} ms. "
            "Give --compute-ms for a figure."
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"pays": self.pays, "verdict": self.verdict}

    def __str__(self) -> str:
        lines = [
            f"{self.model} on {self.ranks} ranks ({self.device}). The link carries "
            f"{self.gbit_per_second:.3g} Gbit/s, and the smallest allreduce takes "
            f"{self.latency_ms:.1f} ms.",
            "",
            f"{'':16}{'exchange and update':>20}{'bytes a rank':>16}  collective",
        ]
        for x in self.timings:
            time = f"{'about ' * x.estimated}{x.ms:,.1f} ms"
            lines.append(f"{x.name:16}{time:>20}{x.bytes:>16,}  {x.collective}")
        return "\n".join([*lines, "", self.verdict])

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure((8, 2.5), layout="constrained")
        names = [x.name for x in self.timings]
        panels = {
            "exchange and update, ms": [x.ms for x in self.timings],
            "kB a rank": [x.bytes / 1e3 for x in self.timings],
        }
        for index, (label, values) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(1, 2, index, xlabel=label, xmargin=0.4)
            axes.bar_label(axes.barh(names, values), fmt="{:,.1f}", padding=3)
            axes.invert_yaxis()
        figure.suptitle(f"{self.model} on {self.ranks} ranks", parse_math=False)
        figure.savefig(path)
