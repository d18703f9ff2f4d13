"""Predicts where compression pays: the time of a dense exchange over that of DGC's.

python benchmarks/cost_model.py --model resnet50
"""

import argparse

from timing import print_table

from hvd_dgc import DGC, rules
from hvd_dgc.bench.shapes import MODELS
from hvd_dgc.engine import Engine
from hvd_dgc.exchange import Seat
from hvd_dgc.layout import TensorSpec
from hvd_dgc.native.abi import DType
from hvd_dgc.plan import Plan

WORKERS = (2, 8, 64, 256, 1024)
GIGABITS = (1, 10, 100)


def plan_for(model: str, workers: int) -> Plan:
    specs = [
        TensorSpec("", shape, DType.float32, 0, i + 1) for i, shape in enumerate(MODELS[model])
    ]
    return Engine(
        rules.MOMENTUM, [(spec, None) for spec in specs], DGC(0.999), Seat(0, workers)
    ).plan(0)


def speed_up(plan: Plan, gigabits: float, hop_ms: float, extra_ms: float) -> float:
    """Each collective is a ring: N - 1 hops for a gather or an alltoall, twice that for a sum."""
    bytes_per_ms, ring_ms = gigabits * 1e6 / 8, (plan.workers - 1) * hop_ms
    dense = 2 * (1 - 1 / plan.workers) * plan.dense_bytes / bytes_per_ms + 2 * ring_ms
    rings = (2 if plan.collective == "split" else 1) + 2 * bool(plan.layouts[0].summed_bytes)
    return dense / (plan.received_bytes / bytes_per_ms + rings * ring_ms + extra_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="resnet50")
    parser.add_argument(
        "--hop-ms", type=float, default=0.02, help="the latency between two workers"
    )
    parser.add_argument("--extra-ms", type=float, default=4.5, help="DGC's local work beyond SGD's")
    args = parser.parse_args()
    rows = []
    for plan in (plan_for(args.model, workers) for workers in WORKERS):
        ratios = (speed_up(plan, gigabits, args.hop_ms, args.extra_ms) for gigabits in GIGABITS)
        rows.append([plan.workers, plan.collective, round(plan.received_bytes / 1e3), *ratios])
    print_table(["workers", "collective", "kB received", *(f"{g} Gbit/s" for g in GIGABITS)], rows)


if __name__ == "__main__":
    main()
