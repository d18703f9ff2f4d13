import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hvd_dgc.native.abi import TILE, Settings
from tests import reference
from tests.kernels.cluster import Cluster, noise, numpy

ADD = Settings(lr=-1.0)
PATTERNS = {
    "normal": lambda x: x,
    "all zero": torch.zeros_like,
    "all equal": lambda x: x.sign(),
    "few values": lambda x: x.round(),
    "rising": lambda x: x.abs().sort().values,
    "one hot stretch": lambda x: x * (1 + 1000 * (torch.arange(len(x)) // 500 == 3)),
    "hot end": lambda x: x * (1 + 1000 * (torch.arange(len(x)) > len(x) - 300)),
    "periodic": lambda x: x * (1 + 1000 * (torch.arange(len(x)) % 64 == 0)),
    "mostly zero": lambda x: x * (x > 3.5),
    "wide range": lambda x: x * torch.exp(15 * x.roll(1)),
    "tiny": lambda x: x.sign() * 1e-37 + x * 1e-36,
    "not finite": lambda x: x.masked_fill(x > 3, torch.nan).masked_fill(x < -2.8, -torch.inf),
}


def assert_sends_top_k(gradient, sparsity, device, earlier=None):
    cluster = Cluster([torch.zeros_like(gradient)], device)
    values = numpy(gradient)
    if earlier is not None:
        cluster.step([[earlier]], Settings(lr=0.0), sparsity)
        values = (cluster.array("residual") + values).astype(np.float32)
    cluster.step([[gradient]], ADD, sparsity)
    chosen = reference.top_k(values, reference.count_to_send(len(values), sparsity))
    sent, kept = np.zeros_like(values), values.copy()
    sent[chosen], kept[chosen] = kept[chosen], 0
    np.testing.assert_array_equal(numpy(cluster.weights[0][0]), sent)
    np.testing.assert_array_equal(cluster.array("residual"), kept)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("sparsity", [0.75, 0.9375, 0.999])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hard_inputs(pattern, sparsity, dtype, device):
    assert_sends_top_k(PATTERNS[pattern](noise(0, 70_001, dtype=dtype)), sparsity, device)


@pytest.mark.parametrize("size", [1, 31, 32, 33, 97, 4095, 4097, TILE - 1, TILE, 2 * TILE + 1])
@pytest.mark.parametrize("sparsity", [1e-9, 0.995, 0.9999999])
def test_sizes_at_boundaries_with_k_from_one_to_all(size, sparsity, device):
    values = noise(size, size)
    values[-1] = 10
    assert_sends_top_k(values, sparsity, device)


@given(
    size=st.integers(1, 20_000),
    sparsity=st.sampled_from([0.1, 0.5, 0.9, 0.99, 0.996, 0.999]),
    pattern=st.sampled_from(sorted(PATTERNS)),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
)
def test_any_input(size, sparsity, pattern, dtype, device):
    assert_sends_top_k(PATTERNS[pattern](noise(size, size)).to(dtype), sparsity, device)


def test_scale_that_jumps_both_ways(device):
    cluster = Cluster([torch.zeros(50_000, dtype=torch.float64)], device)
    expected = reference.SgdReference(np.zeros(50_000), 1)
    for step, scale in enumerate([1, 100, 1e4, 1, 1e-2]):
        gradient = scale * noise(step, 50_000, dtype=torch.float64)
        cluster.step([[gradient]], Settings(lr=1.0), 0.999)
        expected.step([gradient.numpy()], 1.0, 0.999)
    np.testing.assert_array_equal(numpy(cluster.weights[0][0]), expected.w)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("sparsity", [0.99, 0.999])
@pytest.mark.parametrize("kept", [1, 0.1], ids=["steady", "cancelled"])
def test_residual_suggests_a_floor(pattern, sparsity, kept, device):
    earlier = noise(1, TILE + 1001).float()
    gradient = 0.3 * PATTERNS[pattern](noise(2, len(earlier)).float()) - (1 - kept) * earlier
    gradient[-1] = 10
    assert_sends_top_k(gradient, sparsity, device, earlier)
