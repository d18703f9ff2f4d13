"""DGC's exchange and update on two ranks, through the torch and the TensorFlow front end.

There is no weight decay, since Keras's is another formula that also writes the weights.

python benchmarks/front_ends.py --model resnet50
"""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from timing import gradient_stream, median_ms, parameters, print_table

from hvd_dgc import DGC
from hvd_dgc.bench.shapes import MODELS


def with_torch(weights: list[torch.Tensor]) -> tuple:
    import hvd_dgc.torch as hvd

    hvd.init()
    optimizer = torch.optim.SGD(weights, 0.01, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, compression=DGC(0.999))

    def feed(gradients: list[torch.Tensor]) -> None:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient

    return feed, optimizer.step, hvd.rank(), hvd.barrier


def with_tensorflow(weights: list[torch.Tensor]) -> tuple:
    import keras
    import tensorflow as tf
    from keras_steps import keras_step

    import hvd_dgc.tensorflow as hvd

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    hvd.init()
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, compression=DGC(0.999))
    feed, step = keras_step(optimizer, [weight.detach().numpy() for weight in weights])
    return feed, step, hvd.rank(), lambda: hvd.allreduce(tf.zeros(1))


FRONT_ENDS = {"torch": with_torch, "TensorFlow": with_tensorflow}


def time_on_this_rank(front_end: str, model: str) -> None:
    torch.set_num_threads(1)
    weights = parameters(MODELS[model], torch.float32)
    feed, step, rank, barrier = FRONT_ENDS[front_end](weights)
    stream = gradient_stream(weights, "normal", seed=rank)
    ms = median_ms(lambda _: (feed(next(stream)), barrier()), {"step": step}, 40)
    print(f"ms={ms['step']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="resnet50")
    parser.add_argument("--rank-of", choices=FRONT_ENDS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        time_on_this_rank(args.rank_of, args.model)
        return

    # A process can start only one of Horovod's front ends, so they take turns.
    command = [Path(sys.executable).with_name("horovodrun"), "-np", "2", sys.executable, *sys.argv]
    times: dict[str, list[float]] = {name: [] for name in FRONT_ENDS}
    for name in [*FRONT_ENDS] * 2:
        output = subprocess.check_output([*command, "--rank-of", name], text=True, timeout=600)
        times[name] += map(float, re.findall(r"ms=([\d.]+)", output))
    ms = {name: statistics.median(values) for name, values in times.items()}
    print_table(["", "ms", "over torch"], [[name, t, t / ms["torch"]] for name, t in ms.items()])


if __name__ == "__main__":
    main()
