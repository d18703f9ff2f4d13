"""`hvd-dgc bench`: will compression help on this cluster?"""

import argparse
import json
import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hvd_dgc import checks, timing
from hvd_dgc.bench.report import Report, Timing
from hvd_dgc.bench.shapes import MODELS, Shape
from hvd_dgc.compressor import DGC
from hvd_dgc.environment import horovod_supports

LONGEST_DENSE_SECONDS = 3.0  # a slower exchange is scaled up from a part of the model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", choices=MODELS, default="resnet50")
    model.add_argument(
        "--shapes", type=Path, metavar="FILE", help="a JSON list of parameter shapes"
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--sparsity", type=float, nargs="+", default=[0.99, 0.999])
    parser.add_argument(
        "--compute-ms",
        type=float,
        help="the time of your forward and backward pass, for the verdict",
    )
    parser.add_argument("--framework", choices=["torch", "tensorflow"], help="by default, either")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also draw it, as .png, .svg or .pdf"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    try:
        shapes = _read_shapes(args.shapes) if args.shapes else MODELS[args.model]
        options = [
            DGC(checks.number("--sparsity", s, positive=True, below=1)) for s in args.sparsity
        ]
        if args.compute_ms is not None:
            checks.number("--compute-ms", args.compute_ms)
        if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError("--plot needs a name that ends in .png, .svg or .pdf.")
        if args.plot and not find_spec("matplotlib"):
            raise ValueError("--plot needs matplotlib: pip install matplotlib")
        framework = args.framework or ("torch" if horovod_supports("torch") else "tensorflow")
        hvd = import_module(f"hvd_dgc.{framework}")
    except (ImportError, OSError, ValueError) as error:
        raise SystemExit(f"hvd-dgc bench: {error}") from None
    hvd.init()
    if hvd.size() == 1:
        raise SystemExit("hvd-dgc bench needs two ranks or more: horovodrun -np 2 hvd-dgc bench")
    if framework == "torch" and "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0))
        import_module("torch").set_num_threads(max(cores // hvd.local_size(), 1))

    trials = import_module(f"hvd_dgc.{framework}.trials").Trials([(s, args.dtype) for s in shapes])
    report = _measure(
        trials, options, args.shapes.name if args.shapes else args.model, args.compute_ms
    )
    if hvd.rank() == 0:
        print(json.dumps(report.to_dict()) if args.json else report, flush=True)
        if args.plot:
            report.plot(args.plot)
    return 0


def _measure(trials: Any, options: list[DGC], model: str, compute_ms: float | None) -> Report:
    courier = trials.courier
    latency = timing.median_seconds(courier, trials.allreduce(1), budget=0.2)
    exchange, estimated = timing.dense_seconds(courier, trials, longest=LONGEST_DENSE_SECONDS)
    update = timing.median_seconds(courier, trials.local_step(), budget=1)
    timings = [Timing(0.0, 1e3 * (exchange + update), trials.dense_bytes, "allreduce", estimated)]
    for dgc in options:
        step = trials.step(dgc)
        seconds, stats = timing.median_seconds(courier, step, budget=2), step()
        timings.append(Timing(stats.sparsity, 1e3 * seconds, stats.bytes_sent, stats.collective))
        del step  # frees its weights before the next are made
    # In a ring allreduce, a rank sends the model 2 (N - 1) / N times.
    gigabits = 8e-9 * trials.dense_bytes * 2 * (1 - 1 / courier.size) / exchange
    link = {"latency_ms": 1e3 * latency, "gbit_per_second": gigabits, "exchange_ms": 1e3 * exchange}
    return Report(
        model, courier.size, str(trials.device), **link, timings=timings, compute_ms=compute_ms
    )


def _read_shapes(path: Path) -> list[Shape]:
    try:
        shapes = [
            tuple(checks.whole_number("a dimension", size, least=1) for size in shape)
            for shape in json.loads(path.read_bytes())
        ]
        if not shapes:
            raise ValueError("it is empty")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON list such as [[64, 3], [64]]: {error}") from None
    return shapes
