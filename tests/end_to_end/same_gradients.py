"""Trains one framework on given gradients, and saves each rank's weights."""

import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

from hvd_dgc import DGC, LAMB, LARS, ExchangeError, engine

framework, folder, *flags = sys.argv[1:]
SHAPES = [(300, 300), (40, 10), (9,)]
OPTIONS = {"rampup_begin_step": 2, "rampup_step": 4, "min_size": 100, "clip_norm": 256.0}
dgc = DGC([0.75, 0.99], **OPTIONS)


def methods(sgd, adamw):
    yield "sgd", sgd()
    yield "lars", LARS(sgd(), 0.5)
    yield "adamw", adamw()
    yield "lamb", LAMB(adamw())
    engine.MIN_WORKERS_TO_SPLIT, engine._splitting_pays = 0, lambda *_: True
    yield "split", LARS(sgd(), 0.5)


def arrays(*seed):
    return [np.random.default_rng((*seed, *shape)).standard_normal(shape) for shape in SHAPES]


def gradients(step):
    """With --pairs, a rank has the mean gradient of two ranks of a job twice the size."""
    ranks = [2 * hvd.rank(), 2 * hvd.rank() + 1] if "--pairs" in flags else [hvd.rank()]
    return [sum(own) / len(ranks) for own in zip(*(arrays(step, r) for r in ranks), strict=True)]


def with_torch():
    import torch

    def fresh():
        weights[:] = [torch.tensor(array, requires_grad=True) for array in arrays()]
        return weights

    weights = []
    for name, optimizer in methods(
        lambda: torch.optim.SGD(fresh(), 0.25, 0.5),
        lambda: torch.optim.AdamW(fresh(), 0.25, eps=1e-300, weight_decay=0.125),
    ):
        optimizer = hvd.DistributedOptimizer(optimizer, compression=dgc)
        for step in range(8):
            optimizer.zero_grad()
            torch.autograd.backward(weights, list(map(torch.tensor, gradients(step))))
            optimizer.step()
        assert hvd.allreduce(torch.ones(1)) == 1  # unnamed, after the ranks' counts have diverged
        yield name, [weight.detach().numpy() for weight in weights], optimizer.stats()

    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(fresh(), 0.25), compression=DGC(0.99))
    optimizer.step()
    weights[0].requires_grad_(hvd.rank() != 1)
    with pytest.raises(ExchangeError, match="trainable parameters"):
        optimizer.step()


def with_tensorflow():
    import keras
    import tensorflow as tf

    for name, optimizer in methods(
        lambda: keras.optimizers.SGD(0.25, 0.5),
        lambda: keras.optimizers.AdamW(0.25, epsilon=1e-300, weight_decay=0.125),
    ):
        weights = [tf.Variable(array) for array in arrays()]
        optimizer = hvd.DistributedOptimizer(optimizer, compression=dgc)
        apply = tf.function(optimizer.apply) if name in ("sgd", "split") else optimizer.apply
        for step in range(8):
            apply(list(map(tf.constant, gradients(step))), weights)
            if step == 5:  # changes nothing, unless it takes an array from the wrong rank
                for transfer in (hvd.save_checkpoint, hvd.load_checkpoint):
                    transfer(f"{folder}/checkpoint", SimpleNamespace(variables=weights), optimizer)
        yield name, [weight.numpy() for weight in weights], optimizer.stats()


hvd = import_module(f"hvd_dgc.{framework}")
hvd.init()
results = {}
for name, weights, stats in with_torch() if framework == "torch" else with_tensorflow():
    results[name] = np.concatenate([weight.ravel() for weight in weights])
    results[f"{name} bytes"] = stats.bytes_sent
    print(name, "used", stats.collective)
assert {"torch", "tensorflow"} & set(sys.modules) == {framework}
np.savez(f"{folder}/{hvd.rank()}", **results)
