"""Trains one framework on given gradients, and saves rank 0's weights."""

import sys
from importlib import import_module

import numpy as np

from hvd_dgc import DGC, LARS

framework, output = sys.argv[1:]
SHAPES = [(300, 300), (40, 10), (9,)]
METHODS = {"sgd": lambda optimizer: optimizer, "lars": lambda optimizer: LARS(optimizer, 0.5)}
dgc = DGC([0.75, 0.99], rampup_begin_step=2, rampup_step=4, min_size=100, clip_norm=256.0)


def arrays(*seed):
    return [np.random.default_rng((*seed, *shape)).standard_normal(shape) for shape in SHAPES]


def with_torch(method):
    import torch

    weights = [torch.tensor(array, requires_grad=True) for array in arrays()]
    optimizer = hvd.DistributedOptimizer(
        method(torch.optim.SGD(weights, 0.25, 0.5)), compression=dgc
    )
    for step in range(8):
        for weight, gradient in zip(weights, arrays(step, hvd.rank()), strict=True):
            weight.grad = torch.tensor(gradient)
        optimizer.step()
    return [weight.detach().numpy() for weight in weights], optimizer.stats()


def with_tensorflow(method):
    import keras
    import tensorflow as tf

    weights = [tf.Variable(array) for array in arrays()]
    optimizer = hvd.DistributedOptimizer(method(keras.optimizers.SGD(0.25, 0.5)), compression=dgc)
    for step in range(8):
        optimizer.apply([tf.constant(gradient) for gradient in arrays(step, hvd.rank())], weights)
    return [weight.numpy() for weight in weights], optimizer.stats()


hvd = import_module(f"hvd_dgc.{framework}")
hvd.init()
results = {}
for name, method in METHODS.items():
    weights, stats = (with_torch if framework == "torch" else with_tensorflow)(method)
    results[name] = np.concatenate([*(weight.ravel() for weight in weights), [stats.bytes_sent]])
assert {"torch", "tensorflow"} & set(sys.modules) == {framework}
if hvd.rank() == 0:
    np.savez(output, **results)
