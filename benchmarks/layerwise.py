"""LARS and LAMB in both frameworks, beside torch's fused optimizers and timm's.

python benchmarks/layerwise.py --model resnet50 --threads 1
"""

import argparse

import keras
import tensorflow as tf
import torch
from keras_steps import keras_step
from peers import timm_optimizers
from timing import gradient_stream, median_ms, parameters, print_table

from hvd_dgc import LAMB, LARS
from hvd_dgc.bench.shapes import MODELS

SGD = {"momentum": 0.9, "weight_decay": 1e-4}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="resnet50")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    tf.config.threading.set_intra_op_parallelism_threads(args.threads)
    tf.config.threading.set_inter_op_parallelism_threads(args.threads)

    weights, timm = parameters(MODELS[args.model], torch.float32), timm_optimizers()
    lars = {
        "SGD(fused=True)": torch.optim.SGD(weights, 0.1, **SGD, fused=True),
        "timm's Lars": timm.Lars(weights, 0.1, **SGD),
        "LARS, torch": LARS(torch.optim.SGD(weights, 0.1, **SGD)),
        "LARS, Keras": LARS(keras.optimizers.SGD(0.1, **SGD)),
    }
    lamb = {
        "AdamW(fused=True)": torch.optim.AdamW(weights, fused=True),
        "timm's Lamb": timm.Lamb(weights, max_grad_norm=None),
        "LAMB, torch": LAMB(torch.optim.AdamW(weights)),
        "LAMB, Keras": LAMB(keras.optimizers.AdamW()),
    }
    rows = [row for peers in (lars, lamb) for row in compare(weights, peers, args.steps)]
    print_table(["", "ms", "over the fused optimizer"], rows)


def compare(weights: list[torch.Tensor], optimizers: dict, steps: int) -> list[list[object]]:
    stream = gradient_stream(weights, "normal")

    def feed_torch(gradients: list[torch.Tensor]) -> None:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient

    feeds, runs = {}, {}
    for name, optimizer in optimizers.items():
        if isinstance(optimizer, torch.optim.Optimizer):
            feeds[name], runs[name] = feed_torch, optimizer.step
        else:
            feeds[name], runs[name] = keras_step(optimizer, [w.detach().numpy() for w in weights])
    ms = median_ms(lambda name: feeds[name](next(stream)), runs, steps)
    return [[name, time, time / next(iter(ms.values()))] for name, time in ms.items()]


if __name__ == "__main__":
    main()
