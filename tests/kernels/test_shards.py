from dataclasses import replace

import numpy as np
import pytest
import torch

from hvd_dgc import rules
from hvd_dgc._torch.kernels import Kernels
from hvd_dgc.exchange import Seat
from hvd_dgc.native.abi import TILE, Settings
from hvd_dgc.plan import GatherPlan
from hvd_dgc.sharding import ShardedPlan
from hvd_dgc.split import SplitPlan
from tests.kernels.cluster import Cluster, noise, numpy
from tests.threads import on_ranks, two_levels_over

HOSTS, SHARDS = 2, 3
# Size, dtype and shard. The second shard is empty, and the excluded tensors go by allreduce.
TENSORS = [
    (TILE + 500, torch.float32, 2),
    (300, torch.float64, 0),
    (40, torch.float64, 2),
    (7, torch.bfloat16, 0),
    (TILE + 1, torch.float32, 2),
    (TILE + 2, torch.float32, 0),
]
SGD = Settings(0.1, 0.9, decay=0.01)
LAMB = Settings(0.1, 0.9, 0.999, 1e-8, shrink=0.1, trust=1.0)


def arrays(*seed):
    return [noise((*seed, size), size, dtype=dtype) for size, dtype, _ in TENSORS]


def train(kind, rule, settings, device, shards, steps=2):
    ranks = HOSTS * shards
    cluster = Cluster(
        arrays(), device, ranks, rule, min_size=100, quantize=True, exclude=["w4", "w5"]
    )
    specs = [replace(spec, shard=t[2]) for spec, t in zip(cluster.specs, TENSORS, strict=True)]

    def run(communicator):
        rank = communicator.rank
        if shards > 1:
            communicator = two_levels_over(communicator, shards)
            plan = ShardedPlan(kind, rule, specs, 0.99, communicator.seat)
        else:
            plan = kind(rule, cluster.specs, 0.99, Seat(rank, ranks))
        kernels = Kernels(plan, cluster.weights[rank], cluster.state[rank], cluster.ledgers[rank])
        for step in range(steps):
            gradients = [gradient.to(device) for gradient in arrays(step, communicator.rank)]
            kernels.load(gradients, [settings], step=step, audit=True)
            plan.run(kernels, communicator, "test")
            kernels.raise_device_fault()

    on_ranks(ranks, run)
    for replica in zip(cluster.weights, cluster.ledgers, strict=True):
        torch.testing.assert_close(
            replica, (cluster.weights[0], cluster.ledgers[0]), rtol=0, atol=0
        )
    return cluster


@pytest.mark.parametrize(
    ("rule", "settings"), [(rules.MOMENTUM, SGD), (rules.LAMB, LAMB)], ids=["SGD", "LAMB"]
)
def test_a_host_steps_like_one_worker(rule, settings, device):
    hosts, workers = (train(GatherPlan, rule, settings, device, shards) for shards in (SHARDS, 1))
    torch.testing.assert_close(hosts.weights[0], workers.weights[0], rtol=0, atol=0)
    name = "exp_avg" if rule.adam else "residual"
    held = [hosts.array(name, rank) for rank in range(SHARDS)]
    np.testing.assert_array_equal(held, [0 * held[0], 0 * held[0], workers.array(name)])


def test_shards_of_the_split_exchange_lose_nothing(device):
    cluster = train(SplitPlan, rules.PLAIN, Settings(lr=-1), device, SHARDS, steps=1)
    for index in range(3):
        change = numpy(cluster.weights[0][index]) - numpy(arrays()[index])
        held = sum(cluster.array("residual", rank, index) for rank in range(HOSTS * SHARDS))
        given = sum(numpy(arrays(0, host)[index]) for host in range(HOSTS))
        assert change.any()
        np.testing.assert_allclose(HOSTS * change + held, given, atol=1e-5)


def test_shards_of_the_split_exchange_agree_on_norms(device):
    assert train(SplitPlan, rules.LAMB, LAMB, device, SHARDS).ledgers[0].any()
