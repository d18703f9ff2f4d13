import numpy as np
import pytest
import torch

from hvd_dgc import rules
from hvd_dgc.native.abi import Note, Settings
from tests.kernels.cluster import Cluster, noise, numpy
from tests.reference import AdamReference, top_k


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("planned_for", [1, 5000], ids=["gathered", "summed"])
def test_follows_the_formulas(dtype, planned_for, device):
    weights = [noise(0, 3000, dtype=dtype), noise(1, 100, dtype=dtype)]
    cluster = Cluster(weights, device, 4, rules.ADAM, planned_for, min_size=1000)
    large, small = (AdamReference(numpy(w), 4, epsilon=0.5, weight_decay=0.1) for w in weights)
    for step, sparsity in enumerate([0, 0, 0.75, 0.75, 0.99, 0.99]):
        seeds = [(step, rank if sparsity else 0) for rank in range(4)]
        gradients = [
            [noise(seed, len(w), dtype=torch.float32).to(dtype) for w in weights] for seed in seeds
        ]
        cluster.step(gradients, Settings(0.1, 0.9, 0.999, 0.5, shrink=0.1), sparsity)
        spread = float(cluster.ledgers[0][1, Note.SPREAD])
        large.step([numpy(own[0]) for own in gradients], 0.1, sparsity, spread)
        small.step([numpy(own[1]) for own in gradients], 0.1, 0)

    assert spread == pytest.approx(2, rel=0.15)
    assert len(cluster.state[0][0]) == 2 + (dtype.itemsize == 2)
    for index, expected in enumerate((large, small)):
        half = dtype.itemsize == 2
        actual = cluster.array("master", 0, index) if half else numpy(cluster.weights[0][index])
        np.testing.assert_allclose(
            actual, expected.w, atol=1e-12 if dtype is torch.float64 else 1e-5
        )


def test_sparse_lamb_travels_as_far_as_dense_lamb(device):
    def distance(sparsity):
        cluster = Cluster([start := noise(0, 1000)], device, 2, rules.LAMB)
        for step in range(30):
            gradients = [[noise((step, rank), 1000)] for rank in range(2)]
            if not sparsity:
                gradients = [[(gradients[0][0] + gradients[1][0]) / 2]] * 2
            cluster.step(
                gradients, Settings(0.01, 0.5, 0.999, 1e-8, shrink=0.1, trust=1.0), sparsity
            )
        return float((cluster.weights[0][0].cpu() - start).norm())

    assert distance(0.5) == pytest.approx(distance(0), rel=0.1)


@pytest.mark.parametrize(("quantize", "factor"), [(False, 1), (True, 1.5)])
def test_rounded_values_overshoot_and_owe_the_excess(quantize, factor, device):
    gradient = noise(0, 5000, dtype=torch.float64)
    cluster = Cluster([torch.zeros_like(gradient)], device, rule=rules.ADAM, quantize=quantize)
    cluster.step([[gradient]], Settings(-1, 0.9, 0.999, 1.0), 0.99)
    sent, due = numpy(cluster.weights[0][0]), numpy(gradient / (gradient.abs() + 1))
    chosen = top_k(due, 50)
    np.testing.assert_array_equal(np.flatnonzero(sent), chosen)
    np.testing.assert_allclose(sent[chosen], factor * due[chosen], rtol=0.002)
    np.testing.assert_allclose(sent + cluster.array("exp_avg"), due, atol=1e-12)
