"""`hvd_dgc.ddp`. Every rank runs every test, under torchrun."""

import copy
import math
import os
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hvd_dgc import DGC, LARS, ExchangeError, ddp
from hvd_dgc._torch import buckets
from tests.pytorch.helpers import (
    SGD,
    SMALL,
    assert_identical,
    loss_of,
    perceptron,
    seeded,
    train,
    weights_of,
    wrap,
)
from tests.threads import on_ranks

sys.modules["horovod"] = None  # makes importing it an error
dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
WARM_UP = DGC([0.5, 0.9], rampup_begin_step=2, rampup_step=4, **SMALL)
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, **SGD),
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01, fused=True),
    "lars": lambda weights: LARS(torch.optim.SGD(weights, **SGD), lars_coeff=0.1),
}


def registered(model, kind="sgd", dgc=WARM_UP, **ddp_options):
    model = DistributedDataParallel(model, **ddp_options)
    optimizer = OPTIMIZERS[kind](model.parameters())
    ddp.register(model, optimizer, dgc)
    return model, optimizer


def in_threads(loop, make=perceptron, kind="sgd", dgc=WARM_UP, size=SIZE, **arguments):
    """The weights from the same loop on the optimizer that Horovod's users get."""

    def rank(communicator):
        model = make()
        optimizer = wrap(
            model, dgc, communicator, OPTIMIZERS[kind](model.parameters()), **arguments
        )
        loop(model, optimizer, communicator.rank)
        return weights_of(model)

    return on_ranks(size, rank)[0]


def plain_loop(model, optimizer, rank):
    return train(model, optimizer, rank, range(10))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.001}, {"static_graph": True}],
)
def test_same_weights_as_with_horovod(kind, options):
    model, optimizer = registered(perceptron(seed=RANK), kind, **options)
    assert_identical(plain_loop(model, optimizer, RANK), in_threads(plain_loop, kind=kind))
    assert optimizer.stats().ratio > 3


def test_long_payloads_go_by_broadcasts(monkeypatch):
    expected = in_threads(plain_loop)
    monkeypatch.setattr("hvd_dgc._torch.communicator.LONG_BYTES", 100)
    assert_identical(plain_loop(*registered(perceptron()), RANK), expected)


def test_ddp_itself_sends_nothing():
    model, optimizer = registered(perceptron(), dgc=DGC(0.9, **SMALL))
    train(model, optimizer, RANK, range(3))
    with torch.profiler.profile() as profile:
        train(model, optimizer, RANK, range(3, 5))
    assert [e.name for e in profile.events() if e.name.startswith("gloo:")] == [
        "gloo:all_gather"
    ] * 2


def test_registering_after_dense_steps_keeps_the_momentum():
    def loop(model, optimizer, rank):
        train(model, optimizer, rank, range(8))

    model = DistributedDataParallel(perceptron(), gradient_as_bucket_view=True, bucket_cap_mb=0.001)
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    train(model, optimizer, RANK, range(3))  # DDP rebuilds its buckets in these
    ddp.register(model, optimizer, DGC(0.9, **SMALL))
    expected = in_threads(loop, dgc=DGC(0.9, rampup_begin_step=3, **SMALL))
    torch.testing.assert_close(train(model, optimizer, RANK, range(3, 8)), expected)


@pytest.mark.parametrize("uses_no_sync", [True, False])
@pytest.mark.parametrize("clips", [True, False])
def test_accumulation_and_clipping(uses_no_sync, clips):
    def loop(model, optimizer, rank):
        is_ddp = isinstance(model, DistributedDataParallel)
        for step in range(10):
            with model.no_sync() if is_ddp and uses_no_sync else nullcontext():
                loss_of(model, step, rank, 0).backward()
            loss_of(model, step, rank, 1).backward()
            if clips:
                is_ddp or optimizer.synchronize()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            model.zero_grad()

    model, optimizer = registered(perceptron())
    loop(model, optimizer, RANK)
    expected = in_threads(loop, backward_passes_per_step=2)
    torch.testing.assert_close(weights_of(model), expected, rtol=0, atol=1e-7)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(perceptron() for _ in range(3))
        seeded(self)

    def forward(self, inputs):
        first, second = inputs[0, :3].argsort()[:2]
        return self.branches[first](inputs) + self.branches[second](inputs)


def test_ranks_may_use_different_parameters_in_different_orders(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_SIZE", 200)
    dgc = DGC(0.9, rampup_begin_step=6, **SMALL)
    model, optimizer = registered(Branching(), dgc=dgc, find_unused_parameters=True)
    assert_identical(plain_loop(model, optimizer, RANK), in_threads(plain_loop, Branching, dgc=dgc))


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(kind):
    model, optimizer = registered(perceptron(torch.float32), kind)
    scaler = torch.amp.GradScaler("cpu", 1024)
    for step in (0, None, 1, 2, 3, 4, None, 5, 6, 7, 8, 9):
        optimizer.zero_grad()
        overflows = step is None and RANK == 1
        scaler.scale(loss_of(model, step or 0, RANK) * (math.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 256
    assert_identical(
        weights_of(model), in_threads(plain_loop, lambda: perceptron(torch.float32), kind)
    )


def test_clipping_is_noticed_after_a_trainer_has_asked_about_the_scaler():
    def loop(model, optimizer, rank):
        scaler = torch.amp.GradScaler("cpu", 1024)
        for step in range(10):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step, rank)).backward()
            isinstance(model, DistributedDataParallel) or optimizer.synchronize()
            assert not optimizer._step_supports_amp_scaling  # as Lightning asks
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()

    model, optimizer = registered(perceptron(torch.float32))
    loop(model, optimizer, RANK)
    assert_identical(weights_of(model), in_threads(loop, lambda: perceptron(torch.float32)))


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers_and_hooks_of_the_optimizer_keep_working(scheduler_first):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    def loop(model, optimizer, rank, scheduler=None):
        scheduler = scheduler or schedule(optimizer)
        for step in range(6):
            train(model, optimizer, rank, [step])
            scheduler.step()

    model, calls = DistributedDataParallel(perceptron()), []
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    scheduler = scheduler_first and schedule(optimizer)
    ddp.register(model, optimizer, WARM_UP)
    with warnings.catch_warnings(action="error"):
        loop(model, optimizer, RANK, scheduler)
    assert (len(calls), isinstance(optimizer, torch.optim.SGD)) == (6, True)
    assert_identical(weights_of(model), in_threads(loop))


@pytest.mark.parametrize("one_file", [True, False])
def test_checkpoints_resume_bit_for_bit(one_file, tmp_path):
    def run(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            loss_of(model, step, RANK).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return weights_of(model)

    first, second = (registered(perceptron(seed=seed), "adamw") for seed in (0, 1))
    run(*first, range(5))
    if one_file:
        ddp.save_checkpoint(tmp_path / "checkpoint.zip", *first)
        ddp.load_checkpoint(tmp_path / "checkpoint.zip", *second)
    else:
        for target, source in zip(second, first, strict=True):
            target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_identical(run(*second, range(5, 10)), run(*first, range(5, 10)))


def test_buffers_are_still_broadcast():
    model, optimizer = registered(nn.Sequential(perceptron(), nn.BatchNorm1d(10).double()))
    train(model, optimizer, RANK, range(4))
    loss_of(model.eval(), 0)
    means = [None] * SIZE
    dist.all_gather_object(means, model.module[1].running_mean)
    assert_identical(*means)


def test_several_optimizers_must_all_be_registered():
    model = DistributedDataParallel(Branching(), find_unused_parameters=True)
    optimizers = [OPTIMIZERS["sgd"](branch.parameters()) for branch in model.module.branches]
    ddp.register(model, optimizers[0], WARM_UP)
    with pytest.raises(ValueError, match=r"Nothing would average the gradient of branches\.1"):
        loss_of(model, 0)
    for optimizer in optimizers[1:]:
        ddp.register(model, optimizer, WARM_UP)
    for step in range(10):
        model.zero_grad()
        loss_of(model, step, RANK).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_identical(weights_of(model), in_threads(plain_loop, Branching))


def test_mistakes_are_refused():
    model, optimizer = registered(perceptron())
    with pytest.raises(TypeError, match="has DGC already"):
        ddp.register(model, optimizer, DGC())
    hooked = DistributedDataParallel(perceptron())
    hooked.register_comm_hook(None, lambda state, bucket: None)
    with pytest.raises(ValueError, match="communication hook"):
        ddp.register(hooked, torch.optim.SGD(hooked.parameters()), DGC())
    with pytest.raises(ExchangeError, match="sparsity schedule"):
        plain_loop(*registered(perceptron(), dgc=DGC(0.5 + 0.1 * RANK)), RANK)


def test_a_refusal_leaves_ddp_as_it_was():
    model = DistributedDataParallel(perceptron())
    for optimizer in (
        torch.optim.RMSprop(model.parameters()),
        torch.optim.Adam(model.parameters(), amsgrad=True),
    ):
        with pytest.raises((TypeError, ValueError), match=r"RMSprop|amsgrad"):
            ddp.register(model, optimizer, DGC())
        replicas = [None] * SIZE
        dist.all_gather_object(replicas, train(model, optimizer, RANK, range(2)))
        assert_identical(*replicas)


@pytest.mark.skipif(SIZE < 4, reason="needs two hosts of two ranks")
def test_two_levels(monkeypatch):
    def loop(model, optimizer, host):
        for step in range(10):
            optimizer.zero_grad()
            (sum(loss_of(model, step, 2 * host + i) for i in range(2)) / 2).backward()
            optimizer.step()

    monkeypatch.setitem(os.environ, "GROUP_RANK", str(RANK // 2))
    model, optimizer = registered(perceptron())
    torch.testing.assert_close(plain_loop(model, optimizer, RANK), in_threads(loop, size=2))
    assert optimizer.seat == (RANK // 2, 2, RANK % 2, 2)
