import numpy as np
import pytest
import torch

from hvd_dgc import rules
from hvd_dgc.native.abi import TILE, Settings
from tests import reference
from tests.kernels.cluster import Cluster, noise, numpy
from tests.kernels.test_momentum import DTYPES

RATES = [0.5, 0.0, 0.25]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", [rules.LARS, rules.LAMB], ids=["LARS", "LAMB"])
@pytest.mark.parametrize("sparsity", [0, 0.5], ids=["averaged", "received"])
def test_dense_steps_follow_the_formulas(rule, dtype, sparsity, device):
    # The first is large enough for its norm to overflow half precision.
    weights = [300 * noise(0, TILE + 7, dtype=dtype), torch.zeros(40, dtype=dtype)]
    history = [[300 * noise(step + 1, len(w), dtype=dtype) for w in weights] for step in range(3)]
    cluster = Cluster(weights, device, 1, rule, min_size=10**6)
    for gradients, lr in zip(history, RATES, strict=True):
        lars = Settings(lr, 0.9, decay=0.1, trust=0.1, velocity=True)
        lamb = Settings(lr, 0.9, 0.999, 1e-6, shrink=0.1, trust=1.0)
        cluster.step([gradients], lamb if rule.adam else lars, sparsity)

    for index, weight in enumerate(weights):
        inputs = (numpy(weight), [numpy(step[index]) for step in history], RATES)
        if rule.adam:
            expected = reference.lamb(*inputs, decay=0.1, epsilon=1e-6)
        else:
            expected = reference.lars(*inputs, momentum=0.9, decay=0.1, lars_coeff=0.1)
        actual = (
            cluster.array("master", 0, index)
            if dtype.itemsize == 2
            else numpy(cluster.weights[0][index])
        )
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=1e-9 if dtype is torch.float64 else 2e-3
        )


def test_sparse_lars_takes_the_ratio_of_the_mean_gradient(device):
    def length_of_a_step(seed):
        cluster = Cluster([weights := noise(seed, 2000)], device, 9, rules.LARS)
        gradients = [[noise((seed, rank + 1), 2000)] for rank in range(9)]
        cluster.step(gradients, Settings(1.0, trust=0.01, velocity=True), 1e-9)
        return float((cluster.weights[0][0].cpu() - weights).norm() / weights.norm())

    # A rank's own gradient would give a third of this.
    assert np.mean([length_of_a_step(seed) for seed in range(6)]) == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize("last_lr", [0.25, 0.0])
def test_velocity_becomes_momentum_at_the_first_sparse_step(last_lr, device):
    cluster = Cluster([torch.zeros(4)], device, rule=rules.LARS)
    gradient = torch.tensor([8.0, 4.0, 2.0, 1.0])
    cluster.step([[gradient]], Settings(last_lr, 0.5, velocity=True), 0)
    cluster.step([[gradient]], Settings(1.0, 0.5, velocity=True), 0.75)
    assert cluster.array("velocity").tolist() == ([0, 6, 3, 1.5] if last_lr else [0, 4, 2, 1])
