"""Clipping and loss scaling, which touch the gradients just before the step."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from hvd_dgc import DGC
from tests.pytorch.helpers import (
    SMALL,
    assert_identical,
    assert_replicas_agree,
    loss_of,
    perceptron,
    weights_of,
    wrap,
)
from tests.threads import on_ranks

OPTIONS = {"sparsity": 0.9, "rampup_begin_step": 2, "quantize": False, **SMALL}


def run_with(update, *, steps=range(12), ranks=4, arguments=None, dtype=torch.float64, **options):
    def run(communicator):
        model = perceptron(dtype)
        optimizer = wrap(model, DGC(**OPTIONS | options), communicator, **arguments or {})
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step in steps:
            model.zero_grad()
            update(model, optimizer, scaler, step, communicator.rank)
        state = [optimizer.state[p] for p in model.parameters()]
        return weights_of(model), state, scaler.get_scale()

    results = on_ranks(ranks, run)
    assert_replicas_agree([(weights, scale) for weights, _, scale in results])
    return results


def plain(model, optimizer, scaler, step, rank):
    loss_of(model, step, rank).backward()
    optimizer.step()


@pytest.mark.parametrize("sums", [False, True])
def test_users_clipping_equals_clip_norm(sums):
    def clip(model, optimizer, scaler, step, rank):
        loss_of(model, step, rank).backward()
        optimizer.synchronize()
        optimizer.synchronize()
        clip_grad_norm_(model.parameters(), 0.5)
        with optimizer.skip_synchronize():
            optimizer.step()

    by_hand = run_with(clip, arguments={"sums": sums})[0][0]
    torch.testing.assert_close(
        by_hand, run_with(plain, arguments={"sums": sums}, clip_norm=0.5)[0][0], atol=1e-5, rtol=0
    )
    assert not torch.allclose(
        by_hand[0], run_with(plain, arguments={"sums": sums})[0][0][0], atol=1e-3
    )


def test_synchronize_shows_about_the_norm_of_the_mean():
    seen, local = {}, {}

    def look(model, optimizer, scaler, step, rank):
        loss_of(model, step, rank).backward()
        local[step, rank] = torch.cat([p.grad.flatten() for p in model.parameters()])
        optimizer.synchronize()
        seen[step, rank] = float(clip_grad_norm_(model.parameters(), 1e9))
        optimizer.step()

    run_with(look, steps=range(30), ranks=8)
    true = sum(float(sum(local[step, r] for r in range(8)).norm()) / 8 for step in range(20, 30))
    assert sum(float(local[step, 0].norm()) for step in range(20, 30)) > 1.7 * true
    assert sum(seen[step, 0] for step in range(20, 30)) == pytest.approx(true, rel=0.25)


def test_synchronize_between_passes_changes_nothing():
    def two_passes(model, optimizer, scaler, step, rank, synchronize=True):
        for index in range(2):
            loss_of(model, step, rank, index).backward()
            if synchronize:
                optimizer.synchronize()
        optimizer.step()

    arguments = {"backward_passes_per_step": 2, "sums": True}
    expected = run_with(lambda *a: two_passes(*a, synchronize=False), arguments=arguments)
    torch.testing.assert_close(run_with(two_passes, arguments=arguments), expected)


@pytest.mark.parametrize(
    ("idiom", "passes"),
    [("plain", 1), ("plain", 2), ("unscale", 1), ("horovod", 1), ("horovod", 2)],
)
def test_overflow_on_one_rank_skips_the_step_everywhere(idiom, passes):
    overflows = {0: 1, 5: 0, 6: 2}  # step: rank

    def scaled(model, optimizer, scaler, step, rank):
        loss = loss_of(model, step, rank)
        scaler.scale(loss * torch.inf if overflows.get(step) == rank else loss).backward()
        if idiom == "horovod":
            optimizer.synchronize()
        if idiom != "plain":
            scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()

    arguments = {"backward_passes_per_step": passes}
    actual = run_with(scaled, arguments=arguments)
    expected = run_with(plain, steps=[step for step in range(12) if step not in overflows])
    torch.testing.assert_close(
        [result[:2] for result in actual], [result[:2] for result in expected]
    )
    assert actual[0][2] == 1024 / 8


def test_first_step_may_overflow_when_it_is_sparse():
    def scaled(model, optimizer, scaler, step, rank):
        scaler.scale(loss_of(model, step, rank) * (torch.inf if rank else 1)).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    weights, _, scale = run_with(scaled, steps=[0], ranks=2, rampup_begin_step=0)[0]
    assert_identical(weights, weights_of(perceptron()))
    assert scale == 512


def test_without_a_scaler_nan_reaches_every_replica():
    def poisoned(model, optimizer, scaler, step, rank):
        (loss_of(model, step, rank) * (torch.nan if (step, rank) == (3, 1) else 1)).backward()
        optimizer.step()

    assert all(weight.isnan().any() for weight in run_with(poisoned, steps=range(4))[0][0])
