"""One small job in either framework, behind one interface."""

from importlib import import_module

import numpy as np

from hvd_dgc import DGC, DistributedStrategy

OPTIONS = {"sparsity": [0.5, 0.9], "rampup_begin_step": 2, "rampup_step": 4, "min_size": 100}


def batch(*seed):
    inputs = np.random.default_rng(seed).standard_normal((8, 20)).astype(np.float32)
    return inputs, inputs[:, :10].copy()


class TorchJob:
    def __init__(self, hvd, adam=False, passes=1, width=30, **options):
        import torch
        from torch import nn

        torch.manual_seed(0)
        self.hvd, self.torch, self.passes = hvd, torch, passes
        self.model = nn.Sequential(
            nn.Linear(20, width), nn.BatchNorm1d(width), nn.Linear(width, 10)
        )
        weights = self.model.parameters()
        inner = torch.optim.AdamW(weights, 0.01) if adam else torch.optim.SGD(weights, 0.05, 0.9)
        self.optimizer = hvd.DistributedOptimizer(inner, None, DGC(**OPTIONS | options), passes)

    def train(self, batches):
        for index in batches:
            inputs, targets = map(self.torch.from_numpy, batch(index, self.hvd.rank()))
            (self.model(inputs) - targets).square().mean().backward()
            if (index + 1) % self.passes == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()

    def weights(self):
        return [weight.detach().numpy().copy() for weight in self.model.parameters()]

    def everything(self):
        return [tensor.numpy().copy() for tensor in self.model.state_dict().values()]

    def residual(self):
        return self.optimizer.state[self.model[0].weight]["residual"].numpy().copy()

    def elastic_state(self, **values):
        return self.hvd.elastic.TorchState(self.model, self.optimizer, **values)


class StrategyJob(TorchJob):
    """LocalSGD with DGC, from a strategy."""

    def __init__(self, hvd):
        import torch

        self.hvd, self.torch, self.model = hvd, torch, torch.nn.Linear(20, 10)
        strategy = DistributedStrategy(elastic=True, localsgd=True, localsgd_k_step=1)
        strategy.dgc, strategy.dgc_configs = True, OPTIONS
        inner = torch.optim.SGD(self.model.parameters(), 0.05, 0.9)
        _, self.optimizer = hvd.distribute(self.model, inner, strategy)

    def train(self, batches):
        for index in batches:
            inputs, targets = map(self.torch.from_numpy, batch(index, self.hvd.rank()))
            self.optimizer.minimize((self.model(inputs) - targets).square().mean())

    def residual(self):
        return self.optimizer.cadence.state().get("residual0", np.zeros(1))

    def elastic_state(self, **values):
        state = self.optimizer.elastic_state
        state._saved_state.update(values)
        vars(state).update(values)
        return state


class KerasJob:
    def __init__(self, hvd, adam=False, passes=1, width=30, **options):
        import keras
        from keras import layers

        keras.utils.set_random_seed(0)
        self.hvd = hvd
        self.model = keras.Sequential(
            [keras.Input((20,)), layers.Dense(width), layers.BatchNormalization(), layers.Dense(10)]
        )
        inner = keras.optimizers.AdamW(0.01) if adam else keras.optimizers.SGD(0.05, 0.9)
        self.optimizer = hvd.DistributedOptimizer(
            inner, compression=DGC(**OPTIONS | options), backward_passes_per_step=passes
        )
        self.model.compile(self.optimizer, "mse")

    def train(self, batches):
        for index in batches:
            self.model.train_on_batch(*batch(index, self.hvd.rank()))

    def weights(self):
        return [weight.numpy() for weight in self.model.trainable_weights]

    def everything(self):
        return self.model.get_weights()

    def residual(self):
        return self.optimizer._state.local_slots()[1][1].numpy()

    def elastic_state(self, **values):
        return self.hvd.elastic.KerasState(self.model, **values)


def front_end(framework):
    """The framework's Horovod module, and its kind of job."""
    jobs = {"torch": TorchJob, "strategy": StrategyJob, "keras": KerasJob}
    return import_module("hvd_dgc.keras" if framework == "keras" else "hvd_dgc.torch"), jobs[
        framework
    ]
