import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

from hvd_dgc import DGC, LARS, ExchangeError, LocalSGD
from hvd_dgc._torch import checkpoints
from tests.pytorch.helpers import (
    assert_identical,
    assert_replicas_agree,
    loss_of,
    noise,
    perceptron,
    synced,
    train,
    weights_of,
)
from tests.threads import on_ranks

OPTIMIZERS = {
    "momentum": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 0.01),
    "lars": lambda weights: LARS(torch.optim.SGD(weights, 1.0, momentum=0.9)),
}


def vector(size=40, dtype=torch.float64):
    return nn.ParameterList([torch.zeros(size, dtype=dtype)])


def push(model, optimizer, gradient):
    model[0].grad = gradient.to(model[0])
    optimizer.step()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    ("begin_step", "averages"), [(1, {1, 4, 7}), (3, {1, 2, 3, 6}), (0, {3, 6})]
)
def test_equals_local_training_with_averages(kind, begin_step, averages):
    def rank(communicator):
        model = perceptron()
        inner = OPTIMIZERS[kind](model.parameters())
        optimizer = synced(model, LocalSGD(3, begin_step), communicator, inner)
        return train(model, optimizer, communicator.rank, range(8)), optimizer.stats()

    models = [perceptron() for _ in range(3)]
    optimizers = [OPTIMIZERS[kind](model.parameters()) for model in models]
    for step in range(8):
        weights = [
            train(*pair, r, [step]) for r, pair in enumerate(zip(models, optimizers, strict=True))
        ]
        for model in models if step + 1 in averages else ():
            for parameter, *values in zip(model.parameters(), *weights, strict=True):
                parameter.data.copy_(sum(values) / 3)
    for (weights, stats), model in zip(on_ranks(3, rank), models, strict=True):
        torch.testing.assert_close(weights, weights_of(model), rtol=1e-12, atol=1e-12)
        assert (stats.step, stats.exchanges, stats.bytes_sent) == (8, len(averages), 8 * 940)


def test_adaptive_period_follows_the_mean_loss_and_the_rate():
    def losses(step):
        return 9 / step, 1 / step**2

    def rate(step):
        return 0.1 if step < 20 else 1e-4

    def rank(communicator):
        model, averaged_at = vector(), []
        optimizer = synced(model, LocalSGD(25, adaptive=True), communicator)
        for step in range(1, 60):
            optimizer.param_groups[0]["lr"] = rate(step)
            optimizer.record_loss(losses(step)[communicator.rank])
            push(model, optimizer, noise(step, 40))
            averaged_at += [step] * (optimizer.stats().exchanges - len(averaged_at))
        return averaged_at

    expected = [1]
    while True:
        step = expected[-1]
        ratio = rate(1) / rate(step) * np.mean(losses(step)) / np.mean(losses(1))
        if (due := step + min(max(math.ceil(math.sqrt(25 * ratio)), 1), 16)) >= 60:
            break
        expected.append(due)
    assert {2, 5, 16} <= set(np.diff(expected))
    assert on_ranks(2, rank) == [expected] * 2


def test_adaptive_period_asks_for_the_loss():
    def rank(communicator):
        model = vector()
        with pytest.raises(ValueError, match="record_loss"):
            push(model, synced(model, LocalSGD(4, adaptive=True), communicator), noise(0, 40))

    on_ranks(2, rank)


def test_dgc_sends_the_largest_changes_and_keeps_the_rest():
    def rank(communicator):
        model = vector()
        dgc = DGC(0.9, min_size=1, quantize=False)
        optimizer = synced(model, LocalSGD(2, begin_step=0), communicator, dgc=dgc)
        for step in range(8):
            push(model, optimizer, noise((step, communicator.rank), 40))
        return weights_of(model)

    expected, residuals = np.zeros(40), np.zeros((2, 40))
    for step in range(8):
        residuals -= [0.05 * noise((step, r), 40).numpy() for r in range(2)]
        for residual in residuals if step % 2 else ():
            top = np.argsort(-abs(residual))[:4]
            expected[top] += residual[top] / 2
            residual[top] = 0
    results = on_ranks(2, rank)
    assert_replicas_agree(results)
    np.testing.assert_allclose(results[0][0], expected, atol=1e-14)


@pytest.mark.parametrize(
    ("dgc", "workers"), [(None, 3), (DGC(0.99), 3), (DGC(0.99), 24), (DGC(0.99, 3), 2), (DGC(), 1)]
)
def test_finish_counts_all_progress_once_whatever_the_numbers_of_steps(dgc, workers):
    steps = [(7, 12, 0)[r % 3] for r in range(workers)]

    def rank(communicator):
        model = vector(100_000)
        optimizer = synced(model, LocalSGD(3), communicator, dgc=dgc)
        for step in range(steps[communicator.rank]):
            push(model, optimizer, noise((step, communicator.rank), 100_000))
        ratio = optimizer.stats().ratio
        optimizer.finish()
        return weights_of(model), ratio

    weights, ratios = zip(*on_ranks(workers, rank), strict=True)
    total = sum(noise((step, r), 100_000) for r in range(workers) for step in range(steps[r]))
    assert_replicas_agree(weights)
    torch.testing.assert_close(weights[0][0], -0.05 * total / workers, rtol=0, atol=1e-13)
    assert (ratios[0] > 50) == (dgc is not None and workers > 1)


def test_dgc_starts_from_different_weights():
    def rank(communicator):
        model = perceptron(seed=communicator.rank)
        optimizer = synced(model, LocalSGD(2), communicator, dgc=DGC(0.9, min_size=1))
        return train(model, optimizer, communicator.rank, range(5))

    assert_replicas_agree(on_ranks(2, rank))


def test_finish_shares_batch_norm_statistics():
    def rank(communicator):
        model = nn.Sequential(perceptron(), nn.BatchNorm1d(10, affine=False).double())
        model.register_buffer("mask", torch.tensor([-math.inf, 0.1]))
        optimizer = synced(model, LocalSGD(2), communicator)
        train(model, optimizer, communicator.rank, range(3 + communicator.rank))
        own = model[1].running_mean
        model[1].running_mean = own.clone()
        optimizer.finish()
        return own, model.state_dict()

    means, states = zip(*on_ranks(3, rank), strict=True)
    assert_replicas_agree(states)
    torch.testing.assert_close(states[0]["1.running_mean"], sum(means) / 3)
    assert_identical(states[0]["mask"], torch.tensor([-math.inf, 0.1]))


@pytest.mark.parametrize("dgc", [None, DGC(0.9, min_size=100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_rank_resumes_from_its_own_state_dict(dgc, dtype):
    def rank(communicator):
        def make():
            model = perceptron(dtype)
            inner = OPTIMIZERS["momentum"](model.parameters())
            return model, synced(model, LocalSGD(3), communicator, inner, dgc)

        first, second = make(), make()
        train(*first, communicator.rank, range(5))
        for target, source in zip(second, first, strict=True):
            target.load_state_dict(copy.deepcopy(source.state_dict()))
        assert_identical(
            *(train(*pair, communicator.rank, range(5, 11)) for pair in (first, second))
        )

    on_ranks(2, rank)


def test_an_overflow_on_one_rank_keeps_the_ranks_in_time():
    def rank(communicator):
        model, scaler = perceptron(torch.float32), torch.amp.GradScaler("cpu")
        optimizer = synced(model, LocalSGD(2, begin_step=0), communicator)
        for step in range(2):
            optimizer.zero_grad()
            factor = math.inf if (step, communicator.rank) == (1, 1) else 1
            scaler.scale(factor * loss_of(model, step, communicator.rank)).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights_of(model)

    models = [perceptron(torch.float32) for _ in range(2)]
    alone = [
        train(m, torch.optim.SGD(m.parameters(), 0.05), r, range(2 - r))
        for r, m in enumerate(models)
    ]
    for weights in on_ranks(2, rank):
        torch.testing.assert_close(weights, [(a + b) / 2 for a, b in zip(*alone, strict=True)])


def test_unfreezing_a_layer():
    def rank(communicator):
        model = perceptron()
        model[0].requires_grad_(False)
        optimizer = synced(model, LocalSGD(2), communicator, dgc=DGC(0.5, min_size=1))
        train(model, optimizer, communicator.rank, range(4))
        model[0].requires_grad_(True)
        return train(model, optimizer, communicator.rank, range(4, 9))

    results = on_ranks(2, rank)
    assert_replicas_agree(results)
    assert not torch.equal(results[0][0], perceptron()[0].weight)


def test_ranks_that_differ_are_told_how():
    def rank(communicator):
        model = vector()
        optimizer = synced(model, LocalSGD(2 + communicator.rank), communicator)
        with pytest.raises(ExchangeError, match=r"k_step=2.* on rank 0, but .*k_step=3"):
            push(model, optimizer, noise(0, 40))

    on_ranks(2, rank)


def test_a_checkpoint_loads_the_mean_at_another_size(tmp_path):
    def make(communicator):
        model = vector(100_000)
        optimizer = synced(model, LocalSGD(3), communicator, dgc=DGC(0.99))
        return model, optimizer, optimizer.cadence.courier

    def save(communicator):
        model, optimizer, courier = make(communicator)
        for step in range(5):
            push(model, optimizer, noise((step, communicator.rank), 100_000))
        checkpoints.save(tmp_path / "file", model, optimizer, courier)

    def load(communicator):
        model, optimizer, courier = make(communicator)
        checkpoints.load(tmp_path / "file", model, optimizer, courier)
        return weights_of(model)[0]

    on_ranks(3, save)
    total = sum(noise((step, rank), 100_000) for rank in range(3) for step in range(5))
    for weights in on_ranks(2, load):
        torch.testing.assert_close(weights, -0.05 * total / 3, rtol=0, atol=1e-13)
