"""Run on every rank by test_torch.py."""

import os

import horovod.torch
import numpy as np
import pytest
import torch

import hvd_dgc.torch as hvd
from hvd_dgc import DGC, LAMB, LARS, ExchangeError, engine
from tests.pytorch.helpers import (
    SGD,
    SMALL,
    assert_identical,
    assert_replicas_agree,
    loss_of,
    noise,
    perceptron,
    seeded,
    train,
    weights_of,
)
from tests.pytorch.test_optimizer import SPARSITIES, WARM_UP, Zoo
from tests.reference import SgdReference

RANKS = int(os.environ["HOROVOD_SIZE"])
ENDS = hvd.ProcessSet([0, RANKS - 1])
hvd.init(process_sets=[ENDS])


def wrap(model, compression, module=hvd, **arguments):
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    return module.DistributedOptimizer(
        optimizer, model.named_parameters(), compression, **arguments
    )


def test_module_has_every_name_of_horovods():
    assert {name for name in vars(horovod.torch) if not name.startswith("_")} <= set(vars(hvd))


@pytest.mark.parametrize("module", [hvd, horovod.torch])
@pytest.mark.parametrize("arguments", [{}, {"op": hvd.Sum}, {"gradient_predivide_factor": 4.0}])
def test_follows_the_formulas(module, arguments):
    weight = torch.nn.Parameter(noise(0, 70_000))
    dgc = DGC(**WARM_UP, quantize=False)
    optimizer = wrap(torch.nn.ParameterList([weight]), dgc, module, **arguments)
    expected = SgdReference(weight.detach().numpy(), hvd.size(), momentum=0.9, weight_decay=0.01)
    for step, sparsity in enumerate(SPARSITIES):
        gradients = noise(step, hvd.size(), 70_000)
        optimizer.zero_grad()
        (weight * gradients[hvd.rank()]).sum().backward()
        optimizer.step()
        expected.step(gradients.numpy() * (hvd.size() if "op" in arguments else 1), 0.05, sparsity)
    np.testing.assert_allclose(weight.detach().numpy(), expected.w, atol=1e-12)
    assert_replicas_agree(hvd.allgather_object(weight.detach()))


def test_dense_steps_are_horovods():
    ours, theirs = perceptron(), perceptron()
    actual = train(ours, wrap(ours, DGC(rampup_begin_step=9, **SMALL)), hvd.rank(), range(4))
    expected = train(theirs, wrap(theirs, hvd.Compression.none), hvd.rank(), range(4))
    torch.testing.assert_close(actual, expected, atol=1e-14, rtol=0)


def test_any_model_from_broadcast_to_resume():
    def steps(model, optimizer, numbers):
        for step in numbers:
            optimizer.zero_grad(set_to_none=bool(step % 2))
            model.loss(step, hvd.rank()).backward()
            optimizer.step()
        return weights_of(model)

    def start():
        model = seeded(Zoo(), seed=hvd.rank())
        return model, wrap(model, DGC(**WARM_UP))

    model, optimizer = start()
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    steps(model, optimizer, range(2))
    resumed, resumed_optimizer = start()
    if hvd.rank() == 0:
        resumed.load_state_dict(model.state_dict())
        resumed_optimizer.load_state_dict(optimizer.state_dict())
    hvd.broadcast_parameters(resumed.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(resumed_optimizer, root_rank=0)
    expected = steps(model, optimizer, range(2, 7))
    assert_identical(steps(resumed, resumed_optimizer, range(2, 7)), expected)
    assert_replicas_agree(hvd.allgather_object(expected))


def test_process_set():
    model = perceptron()
    optimizer = wrap(model, DGC(**WARM_UP), process_set=ENDS)
    replicas = hvd.allgather_object(train(model, optimizer, hvd.rank(), range(6)))
    assert_identical(replicas[0], replicas[-1])
    assert not torch.equal(replicas[0][0], replicas[1][0])
    assert optimizer.stats().sparsity == (0.9 if ENDS.included() else 0)


def test_overflow_on_one_rank():
    model = perceptron(torch.float32)
    optimizer, scaler = wrap(model, DGC(**WARM_UP)), torch.amp.GradScaler("cpu", init_scale=64)
    for step in range(6):
        optimizer.zero_grad()
        loss = loss_of(model, step, hvd.rank())
        scaler.scale(loss * (torch.inf if hvd.rank() == 1 and step in (1, 4) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (optimizer.stats().step, scaler.get_scale()) == (4, 16)
    assert_replicas_agree(hvd.allgather_object(weights_of(model)))


@pytest.mark.parametrize("module", [hvd, horovod.torch])
@pytest.mark.parametrize("size", [7, 100_000])
def test_named_allreduce_loses_nothing(module, size):
    dgc = DGC(0.75, quantize=False)
    tensors = noise(0, hvd.size(), size)
    parts = [
        module.allreduce(tensors[hvd.rank()] * (step == 0), name="x", compression=dgc, op=hvd.Sum)
        for step in range(4)
    ]
    assert bool(parts[1].any()) == (size > 7)
    torch.testing.assert_close(sum(parts), tensors.sum(0))


@pytest.mark.parametrize(
    "arguments",
    [{"op": hvd.Adasum}, {"groups": 2}, {"num_groups": 2}, {"backward_passes_per_step": 0}],
)
def test_other_arguments_are_refused_by_name(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        wrap(perceptron(), DGC(), **arguments)


def test_difference_between_ranks_is_named_everywhere():
    model = perceptron()
    optimizer = wrap(model, DGC(0.9 if hvd.rank() else 0.5))
    with pytest.raises(ExchangeError, match=r"0\.5 from step 0 on rank 0, but 0\.9"):
        train(model, optimizer, hvd.rank(), [0])


@pytest.mark.parametrize("module", [hvd, horovod.torch])
@pytest.mark.parametrize("method", ["LARS", "LAMB"])
def test_lars_and_lamb_inside_the_dense_optimizer(module, method):
    def make(model):
        if method == "LAMB":
            return LAMB(torch.optim.AdamW(model.parameters(), 0.01))
        return LARS(torch.optim.SGD(model.named_parameters(), **SGD), 0.05, exclude=["0"])

    model, alone = perceptron(), perceptron()
    optimizer, local = (
        module.DistributedOptimizer(make(model), model.named_parameters()),
        make(alone),
    )
    module.broadcast_optimizer_state(optimizer, root_rank=0)
    for step in range(3):
        local.zero_grad()
        (sum(loss_of(alone, step, rank) for rank in range(RANKS)) / RANKS).backward()
        local.step()
    torch.testing.assert_close(train(model, optimizer, hvd.rank(), range(3)), weights_of(alone))


def test_split_exchange_loses_nothing(monkeypatch):
    monkeypatch.setattr(engine, "MIN_WORKERS_TO_SPLIT", 0)
    monkeypatch.setattr(engine, "_splitting_pays", lambda *_: True)
    weights = [torch.zeros(size, dtype=torch.float64, requires_grad=True) for size in (70_000, 50)]
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(weights, 1.0), compression=DGC([0.9, 0.99], 1, 2)
    )
    for step in range(4):
        for weight in weights:
            weight.grad = noise(step, RANKS, len(weight))[hvd.rank()]
        optimizer.step()
    assert optimizer.stats().collective == "split"
    assert_replicas_agree(hvd.allgather_object([weight.detach() for weight in weights]))
    for weight in weights:
        total = sum(noise(step, RANKS, len(weight)).mean(0) for step in range(4))
        torch.testing.assert_close(
            hvd.allreduce(optimizer.state[weight]["residual"]) - weight, total
        )


def test_gan_with_a_compiled_model_and_a_layer_unfrozen_mid_run():
    generator, critic = seeded(torch.nn.Sequential(torch.nn.Linear(20, 20).double())), perceptron()
    critic[0].requires_grad_(False)
    optimizers = [wrap(model, DGC(**WARM_UP)) for model in (generator, critic)]
    compiled = torch.compile(critic, backend="aot_eager")
    for step in range(7):
        critic[0].requires_grad_(step >= 4)
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            optimizer.zero_grad()
            (sign * compiled(generator(noise((step, hvd.rank()), 8, 20))).mean()).backward()
            optimizer.step()
        assert torch.equal(critic[0].weight, perceptron()[0].weight) == (step < 4)
    assert_replicas_agree(hvd.allgather_object(weights_of(generator) + weights_of(critic)))


def test_everyday_changes_and_each_ranks_own_state():
    def run(restart_at):
        model = perceptron(torch.float32)
        optimizer = wrap(model, DGC(**WARM_UP), backward_passes_per_step=2)
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        for step in range(8):
            if step == restart_at:
                saved, optimizer = (
                    optimizer.state_dict(),
                    wrap(model, DGC(**WARM_UP), backward_passes_per_step=2),
                )
                optimizer.load_state_dict(saved)
            if step == 6:
                model.double()
            optimizer.zero_grad()
            for index in range(1 if step == 3 else 2):  # an epoch ends inside the window
                loss = loss_of(model, step, hvd.rank(), index)
                scaler.scale(loss * (torch.inf if (step, hvd.rank()) == (4, 1) else 1)).backward()
            optimizer.synchronize()
            scaler.unscale_(optimizer)
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
            scaler.update()
        assert (optimizer.stats().step, scaler.get_scale()) == (7, 32)
        return weights_of(model)

    assert_identical(run(restart_at=5), weights := run(restart_at=None))
    assert_replicas_agree(hvd.allgather_object(weights))


def test_other_version_and_forgotten_broadcast_are_caught(monkeypatch):
    model = perceptron(seed=hvd.rank())
    with pytest.raises(ExchangeError, match="weights differ"):
        train(model, wrap(model, DGC()), hvd.rank(), [0])
    monkeypatch.setattr("hvd_dgc.engine.__version__", f"0.{hvd.rank()}")
    with pytest.raises(ExchangeError, match=r"version is 0\.0 on rank 0, but 0\.1"):
        train(model, wrap(model, DGC()), hvd.rank(), [0])
