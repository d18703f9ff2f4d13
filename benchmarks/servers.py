"""The click-through example on 2 workers and 2 servers, in a network namespace.

python benchmarks/servers.py rows                   an exchange, for 3 sizes of the table
python benchmarks/servers.py straggler              a worker's speed beside one 5 times slower
python benchmarks/servers.py speed --link 100mbit   samples a second; --sync none is synchronous
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import link
import torch
from timing import print_table

import hvd_dgc.torch as hvd
from hvd_dgc.sync import Sync

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import generated_data
import torch_click_through as example

COMPUTE_SECONDS = 0.01  # a sleep, which stands for a GPU's work and leaves the cores to the ranks


def on_workers(sync: Sync | None, rows: int, work: Callable[..., object]) -> object:
    torch.manual_seed(0)
    model = example.ClickModel(rows)
    optimizer = hvd.DistributedOptimizer(
        example.make_optimizer(model), model.named_parameters(), sync=sync
    )
    result = optimizer.serve() if optimizer.is_server else work(model, optimizer)
    optimizer.finish()
    return result, model


def exchanges(model: example.ClickModel, optimizer: torch.optim.Optimizer) -> list[float]:
    """The same ids, spread over the table. An exchange lasts until the reply has been applied."""
    stride, cadence, samples = model.table.num_embeddings // example.ROWS, optimizer.cadence, []
    for step in range(300):
        ids = generated_data.clicks(example.BATCH_SIZE, example.ROWS, hvd.rank(), step).ids
        optimizer.zero_grad()
        model(torch.from_numpy(ids) * stride).square().mean().backward()
        start = time.perf_counter()
        optimizer.step()
        if cadence._awaits_reply:
            while not cadence._post.has("reply", cadence.servers):
                time.sleep(0.001)
            cadence._take_reply()
            samples.append(
                (1e3 * (time.perf_counter() - start), optimizer.stats().bytes_sent / 1e3)
            )
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def steps_a_second(seconds: float, slowdown: int) -> Callable[..., float]:
    def work(model: example.ClickModel, optimizer: torch.optim.Optimizer) -> float:
        example.take_step(model, optimizer, hvd.rank(), 0)
        start = time.perf_counter()
        for step in count(1):
            began = time.perf_counter()
            time.sleep(COMPUTE_SECONDS)
            example.take_step(model, optimizer, hvd.rank(), step)
            time.sleep((time.perf_counter() - began) * (slowdown - 1) * hvd.rank())
            if (elapsed := time.perf_counter() - start) > seconds:
                break
        return step / elapsed

    return work


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["rows", "straggler", "speed"])
    parser.add_argument("--sync", choices=generated_data.SYNCS, default="geo")
    parser.add_argument("--link", help="a rate for tc, shared by all ranks; by default, no limit")
    parser.add_argument("--steps", type=int, default=3000)
    args = parser.parse_args()
    sync = generated_data.SYNCS[args.sync]
    if args.what != "speed" and args.sync not in (
        ("geo",) if args.what == "rows" else ("geo", "async")
    ):
        parser.error(f"{args.what} does not measure --sync {args.sync}")
    link.launch(2 + getattr(sync, "servers", 0), args.link)
    hvd.init()
    torch.set_num_threads(1)

    def train(model: example.ClickModel, optimizer: torch.optim.Optimizer) -> float:
        start = time.perf_counter()
        example.train(model, optimizer, args.steps, seed=0)
        optimizer.finish()
        return 2 * args.steps * example.BATCH_SIZE / (time.perf_counter() - start)

    if args.what == "rows":
        header = ["rows", "ms", "kB pushed"]
        rows = [[n, *(on_workers(sync, n, exchanges)[0] or ())] for n in (10**5, 10**6, 10**7)]
    elif args.what == "straggler":
        header, model = ["", "steps a second"], example.ClickModel(example.ROWS)
        alone = steps_a_second(5, 1)(model, example.make_optimizer(model)) if hvd.rank() == 0 else 0
        rows = [["no exchange", alone]] + [
            [
                f"beside one {n} times as slow",
                on_workers(sync, example.ROWS, steps_a_second(10, n))[0],
            ]
            for n in (1, 5)
        ]
    else:
        rate, model = on_workers(sync, example.ROWS, train)
        header, rows = ["samples a second", "score"], [[rate, example.report(model)]]
    if hvd.rank() == 0:
        print_table(header, rows)


if __name__ == "__main__":
    main()
