import numpy as np
import pytest
import torch

from hvd_dgc import rules
from hvd_dgc.native.abi import Note, Route, Settings
from tests.kernels.cluster import Cluster, noise, numpy
from tests.reference import SgdReference

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def test_worked_example(device):
    cluster = Cluster([torch.zeros(4)], device, rule=rules.MOMENTUM)
    table = [
        ([0, -2, 0, 0], [1, 0, 0.5, 0], [1, 0, 0.5, 0]),
        ([2.5, -2, 0, 0], [0, -2, 0.75, 0], [0, -2, 1.25, 0]),
        ([2.5, -7, 0, 0], [1, 0, 0.875, 0], [1, 0, 2.125, 0]),
    ]
    for total_sent, u, v in table:
        cluster.step([[torch.tensor([1, -2, 0.5, 0])]], Settings(lr=-1, momentum=0.5), 0.75)
        assert cluster.weights[0][0].tolist() == total_sent
        assert cluster.array("momentum_buffer").tolist() == u
        assert cluster.array("residual").tolist() == v


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize(("planned_for", "route"), [(1, Route.EXACT), (5000, Route.SUMMED)])
def test_follows_the_formulas(dtype, nesterov, planned_for, route, device):
    weights = [noise(0, 3000, dtype=dtype), noise(1, 100, dtype=dtype)]
    cluster = Cluster(weights, device, 3, rules.MOMENTUM, planned_for, min_size=1000)
    options = {"momentum": 0.9, "weight_decay": 0.01, "nesterov": nesterov}
    large, small = (SgdReference(numpy(w), 3, **options) for w in weights)
    for step, sparsity in enumerate([0, 0, 0.75, 0.75, 0.995, 0.995]):
        lr = 0.1 / (1 + step)
        seeds = [(step, rank if sparsity else 0) for rank in range(3)]
        gradients = [[noise(seed, len(w), dtype=dtype) for w in weights] for seed in seeds]
        cluster.step(gradients, Settings(lr, 0.9, decay=0.01, nesterov=nesterov), sparsity)
        large.step([numpy(own[0]) for own in gradients], lr, sparsity)
        small.step([numpy(own[1]) for own in gradients], lr, 0)

    assert [row.route for row in cluster.layout.rows] == [route, route]
    tolerance = 1e-12 if dtype is torch.float64 else 1e-5
    for index, expected in enumerate((large, small)):
        actual = cluster.weights[0][index].cpu()
        exact = cluster.array("master", 0, index) if dtype.itemsize == 2 else numpy(actual)
        if dtype.itemsize == 2:
            exact = np.where(exact == 0, numpy(actual), exact)  # a master that no step has touched
            assert torch.equal(actual, torch.from_numpy(exact).to(dtype))
        np.testing.assert_allclose(exact, expected.w, atol=tolerance, rtol=0)
    np.testing.assert_allclose(
        cluster.array("residual", 2), large.v[2], atol=10 * tolerance, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_converts_as_torch_does(dtype, device):
    every_value = torch.arange(2**16).to(torch.int16).view(dtype)
    cluster = Cluster([torch.zeros_like(every_value)], device)
    gradient = every_value.nan_to_num(0, 0, 0)
    gradient[gradient.abs().float() < torch.finfo(torch.float32).tiny] = 0
    cluster.step([[gradient]], Settings(lr=-1.5), 0)
    np.testing.assert_array_equal(cluster.array("master"), numpy(gradient.float() * 1.5))
    assert torch.equal(cluster.weights[0][0].cpu(), (gradient.float() * 1.5).to(dtype))


def test_master_follows_weights_changed_from_outside(device):
    cluster = Cluster([torch.ones(64, dtype=torch.bfloat16)], device)
    gradient = torch.full((64,), 2**-12, dtype=torch.bfloat16)
    cluster.step([[gradient]], Settings(lr=1), 0)
    cluster.weights[0][0][:32] = 3
    cluster.step([[gradient]], Settings(lr=1), 0)
    assert cluster.array("master").tolist() == [3 - 2**-12] * 32 + [1 - 2**-11] * 32


def test_ranks_are_added_in_rank_order(device):
    values = [1e8, 1.0, -1e8, 4.0]  # the 1 is lost only in this order
    cluster = Cluster([torch.zeros(100)], device, ranks=4)
    cluster.step([[torch.eye(100)[7] * value] for value in values], Settings(lr=-1), 0.99)
    assert cluster.weights[0][0][7] == 1.0


def test_idle_momentum_never_becomes_subnormal(device):
    cluster = Cluster([torch.zeros(100)], device, rule=rules.MOMENTUM)
    cluster.step([[torch.full((100,), 1e-37)]], Settings(lr=1, momentum=0.01), 0.99)
    cluster.step([[None]], Settings(lr=1, momentum=0.01), 0.99)
    assert not cluster.array("momentum_buffer").any()


@pytest.mark.parametrize(("shared", "spread"), [(1.0, 1.0), (0.0, 2.0), (0.5, 1.265)])
def test_spread_is_the_local_norm_over_the_norm_of_the_mean(shared, spread, device):
    cluster = Cluster([torch.zeros(2000)], device, ranks=4)
    for step in range(20):
        common = shared**0.5 * noise(step, 2000)
        gradients = [[common + (1 - shared) ** 0.5 * noise((step, r + 1), 2000)] for r in range(4)]
        cluster.step(gradients, Settings(lr=0), 0.99)
    assert float(cluster.ledgers[0][0, Note.SPREAD]) == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize(("sparsity", "norm"), [(0, 2.0), (0.9, 3.0)])
def test_clipping_allows_for_the_spread_in_sparse_steps(sparsity, norm, device):
    cluster = Cluster([torch.zeros(500), torch.zeros(70)], device, min_size=100)
    cluster.ledgers[0][0, Note.SPREAD] = 1.5
    cluster.step([[noise(0, 500), noise(1, 70)]], Settings(lr=-1), sparsity, clip_norm=2.0)
    large, small = map(numpy, cluster.weights[0])
    taken_in = np.concatenate([large + cluster.array("residual"), small])
    assert np.linalg.norm(taken_in) == pytest.approx(norm, rel=1e-5)


def test_sum_of_squares_survives_half_precision(device):
    weights = [torch.zeros(70_000, dtype=torch.float16), torch.zeros(3)]
    cluster = Cluster(weights, device)
    cluster.compress([[torch.full_like(weights[0], 60_000), None]], Settings(lr=0), 0.99)
    assert cluster.kernels[0].sum_of_squares().item() == 70_000 * 60_000**2


def test_result_is_the_same_for_any_number_of_threads(device):
    def run(threads):
        torch.set_num_threads(threads)
        weights = [noise(size, size) for size in (300_000, 5, 70_000)]
        cluster = Cluster(weights, device, 2, rules.MOMENTUM, min_size=100, quantize=True)
        gradients = [[noise((rank, 1), len(w)) for w in weights] for rank in range(2)]
        received = cluster.step(gradients, Settings(0.1, 0.9, decay=0.1), 0.999, clip_norm=1.0)
        return received.payload, cluster.weights[0], cluster.ledgers[0]

    before = torch.get_num_threads()
    try:
        torch.testing.assert_close(run(1), run(5), rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)
