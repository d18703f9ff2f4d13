import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hvd_dgc import native, rules
from hvd_dgc.errors import ExchangeError, MalformedPayloadError
from hvd_dgc.exchange import Message
from hvd_dgc.native.abi import HEADER_BYTES, TILE, Settings
from tests.kernels.cluster import Cluster, noise, numpy
from tests.kernels.test_selection import ADD, PATTERNS


@given(
    size=st.integers(1, 5000),
    min_size=st.sampled_from([0, 10_000]),
    sparsity=st.sampled_from([0.5, 0.99]),
    pattern=st.sampled_from(sorted(set(PATTERNS) - {"not finite"})),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    overshoot=st.sampled_from([0, 80]),
)
def test_sent_plus_residual_is_exactly_what_went_in(
    size, min_size, sparsity, pattern, dtype, overshoot, device
):
    values = PATTERNS[pattern](noise(size, size, dtype=dtype))
    rule = replace(rules.PLAIN, overshoot=overshoot)
    cluster = Cluster([torch.zeros_like(values)], device, 1, rule, min_size=min_size, quantize=True)
    cluster.step([[values]], ADD, sparsity)
    sent = numpy(cluster.weights[0][0]).astype(np.longdouble)
    np.testing.assert_array_equal(sent + cluster.array("residual"), numpy(values))


@pytest.mark.parametrize(("min_size", "error"), [(0, 0.005), (10**6, 0.07)])
def test_one_byte_comes_close(min_size, error, device):
    values = noise(0, 100_000)
    cluster = Cluster([torch.zeros_like(values)], device, min_size=min_size, quantize=True)
    cluster.step([[values]], ADD, 0.999)
    sent = numpy(cluster.weights[0][0])
    assert np.count_nonzero(sent) >= (99_900 if min_size else 100)
    np.testing.assert_allclose(sent[sent != 0], numpy(values)[sent != 0], rtol=error)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("min_size", [0, 10**6])
def test_a_value_that_is_not_finite_reaches_the_weights_at_once(value, min_size, device):
    cluster = Cluster([torch.zeros(5000)], device, 2, min_size=min_size, quantize=True)
    poisoned = noise(1, 5000).index_fill(0, torch.tensor(77), value)
    cluster.step([[noise(0, 5000)], [poisoned]], ADD, 0.99)
    assert np.flatnonzero(~np.isfinite(numpy(cluster.weights[0][0]))).tolist() == [77]
    assert np.isfinite(cluster.array("residual", rank=1)).all()


@pytest.mark.parametrize("quantize", [False, True])
def test_every_back_end_sends_the_same_entries(quantize, device, monkeypatch):
    def run(device):
        dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
        weights = [noise(size, size, dtype=dtype) for size in (TILE + 9, 50) for dtype in dtypes]
        cluster = Cluster(weights, device, 2, rules.MOMENTUM, min_size=100, quantize=quantize)
        for step, sparsity in enumerate([0.9, 0.999]):
            gradients = [[noise((step, r), len(w), dtype=w.dtype) for w in weights] for r in (0, 1)]
            received = cluster.step(gradients, Settings(0.1, 0.9, decay=0.1), sparsity, audit=True)
        first_rank = received.payload.cpu().view(2, -1)[0].view(torch.uint8)
        sketch_end = HEADER_BYTES + 64  # a sketch's sums may be taken in another order
        return (
            first_rank[:HEADER_BYTES],
            first_rank[sketch_end:],
            [w.cpu() for w in cluster.weights[0]],
        )

    actual = run(device)
    monkeypatch.setattr(native, "library", lambda _: native.Library(native.path_of("generic")))
    torch.testing.assert_close(actual, run("cpu"), rtol=0, atol=0)


def pending_step(device, quantize=True):
    weights = [torch.zeros(TILE + 100), torch.zeros(40)]
    cluster = Cluster(weights, device, 2, min_size=100, quantize=quantize)
    gradients = [[noise(rank, len(w)) for w in weights] for rank in range(2)]
    received = cluster.compress(gradients, ADD, 0.99, audit=True)
    return cluster, received.payload.cpu().numpy().view(np.uint8).reshape(2, -1)


def deliver(cluster, payloads):
    words = torch.from_numpy(payloads.ravel().view(np.int64)).to(cluster.device)
    cluster.apply(Message(words, None, None))


@pytest.mark.parametrize(
    ("section", "dtype", "position", "value", "message"),
    [
        (None, np.int64, 0, 1, "differ in their options"),
        (None, np.int64, 1, 1, "different numbers of steps"),
        (None, np.int64, 2, 7, "weights differ"),
        ("starts_at", np.uint32, 0, 1, "malformed"),
        ("starts_at", np.uint32, 1, 2**32 - 1, "malformed"),
        ("starts_at", np.uint32, 2, 656, "malformed"),
        ("indices_at", np.uint16, 5, 0, "malformed"),
        ("indices_at", np.uint16, 656, 100, "malformed"),
    ],
)
def test_bad_payload_is_refused_whole(section, dtype, position, value, message, device):
    cluster, payloads = pending_step(device)
    offset = getattr(cluster.layout.rows[0], section) if section else 0
    payloads[1, offset:].view(dtype)[position] = value
    with pytest.raises(ExchangeError, match=message):
        deliver(cluster, payloads)
    assert not any(weight.any() for weight in cluster.weights[0])


def test_truncated_payload_is_refused(device):
    cluster, payloads = pending_step(device)
    with pytest.raises(ExchangeError):
        deliver(cluster, payloads.ravel()[:-8])


@given(
    quantize=st.booleans(),
    damage=st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_damaged_payload_writes_at_most_its_own_entries(quantize, damage, device):
    cluster, payloads = pending_step(device, quantize)
    for position, byte in damage:
        payloads[1, HEADER_BYTES + position % (payloads.shape[1] - HEADER_BYTES)] = byte
    with contextlib.suppress(MalformedPayloadError):
        deliver(cluster, payloads)
    assert cluster.weights[0][0].count_nonzero() <= 2 * cluster.layout.rows[0].k
    assert all(weight._base[0] == 0 for weight in cluster.weights[0])
