import numpy as np
import torch
from torch import nn

from hvd_dgc._torch.distributed import DGCOptimizer
from hvd_dgc._torch.sync import SyncOptimizer
from tests.threads import courier_over

SGD = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}
SMALL = {"min_size": 100}


def noise(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


def seeded(model, seed=0):
    """Initialises without torch's generator, which the ranks' threads share."""
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(0.2 * noise((seed, index), *parameter.shape))
    return model


def perceptron(dtype=torch.float64, seed=0):
    return seeded(nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 10)).to(dtype), seed)


def wrap(model, dgc, communicator, optimizer=None, **arguments):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), **SGD)
    return DGCOptimizer(optimizer, dgc, communicator, model.named_parameters(), **arguments)


def synced(model, sync, communicator, optimizer=None, dgc=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    courier = courier_over(communicator)
    return SyncOptimizer(optimizer, sync, dgc, courier, communicator, model.named_parameters())


def loss_of(model, *seed):
    inputs = noise(seed, 8, 20).to(next(model.parameters()))
    return (model(inputs) - inputs[:, :10]).square().mean()


def train(model, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, rank).backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_replicas_agree(results):
    for result in results[1:]:
        assert_identical(result, results[0])
