"""Each feature through each interface, over dense Horovod on loopback, on two ranks.

python benchmarks/everywhere.py torch --model tiny resnet50 --dtype float32 bfloat16 --threads 2
python benchmarks/everywhere.py keras --feature dgc localsgd

A step is the exchange and the update, on gradients that cost next to nothing.
"""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import islice, product
from typing import Any

import link
from timing import print_table

from hvd_dgc import DGC, DistributedStrategy, LocalSGD, rules
from hvd_dgc.bench.shapes import MODELS

STAGES = (0, 2, 4)  # of the default warm-up


@dataclass(frozen=True)
class Feature:
    """As a strategy's options, from which the other interfaces take their arguments."""

    options: dict[str, Any]
    adam: bool = False
    steps: int = 4  # in each stage

    @property
    def sparsities(self) -> list[float]:
        warm_up = (rules.ADAM if self.adam else rules.MOMENTUM).warm_up
        return [warm_up[stage] for stage in STAGES] if "dgc" in self.options else [0.0]

    def strategy(self) -> DistributedStrategy:
        configs = {"sparsity": self.sparsities, "rampup_step": len(STAGES) * self.steps}
        return DistributedStrategy(
            **self.options, dgc_configs=configs if "dgc" in self.options else {}
        )

    def arguments(self) -> dict[str, Any]:
        """For `DistributedOptimizer`."""
        strategy = self.strategy()
        arguments = {"compression": DGC(**strategy.dgc_configs)} if strategy.dgc else {}
        return arguments | (
            {"sync": LocalSGD(strategy.localsgd_k_step)} if strategy.localsgd else {}
        )


FEATURES = {
    "dgc": Feature({"dgc": True}),
    "dgc-adamw": Feature({"dgc": True}, adam=True),
    "dgc-lars": Feature({"dgc": True, "lars": True}),
    "dgc-lamb": Feature({"dgc": True, "lamb": True}, adam=True),
    "lars": Feature({"lars": True}),
    "lamb": Feature({"lamb": True}, adam=True),
    "localsgd": Feature({"localsgd": True}, steps=9),
    "dgc-localsgd": Feature({"dgc": True, "localsgd": True}, steps=9),
}


def milliseconds(steps: Iterator[float], feature: Feature) -> list[float]:
    """For each stage. The first step of one allocates its buffers, and is left out."""
    typical = statistics.mean if "localsgd" in feature.options else statistics.median
    return [1e3 * typical(list(islice(steps, 1, feature.steps))) for _ in feature.sparsities]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("framework", choices=["torch", "keras"])
    parser.add_argument("--model", choices=MODELS, nargs="+", default=["resnet50"])
    parser.add_argument("--feature", choices=FEATURES, nargs="+", default=["dgc"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], nargs="+", default=["float32"])
    parser.add_argument("--interface", nargs="+", help="by default, all that have the feature")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    link.launch(2, None)
    front_end = import_module(f"{args.framework}_interfaces")
    rank = front_end.start(args.threads)

    rows = []
    for model, dtype, name in product(args.model, args.dtype, args.feature):
        feature = FEATURES[name]
        if model == "tiny":  # whose steps are short and uneven
            feature = replace(feature, steps=201)
        dense = Feature({}, feature.adam, feature.steps + 2)
        (unit,) = milliseconds(front_end.steps(front_end.DENSE, MODELS[model], dtype, dense), dense)
        for interface in args.interface or front_end.interfaces(feature):
            times = milliseconds(front_end.steps(interface, MODELS[model], dtype, feature), feature)
            ratios = " / ".join(f"{ms / unit:.2f}" for ms in times)
            rows.append([model, dtype, name, interface, unit, ratios])
    if rank == 0:
        print_table(
            ["model", "dtype", "feature", "interface", "dense, ms", "over dense, by stage"], rows
        )


if __name__ == "__main__":
    main()
