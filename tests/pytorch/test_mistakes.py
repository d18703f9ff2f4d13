import pytest
import torch
from torch import nn

from hvd_dgc import DGC, ExchangeError
from hvd_dgc._torch.distributed import DGCOptimizer
from hvd_dgc.engine import AUDIT_PERIOD
from tests.pytorch.helpers import SMALL, loss_of, perceptron, train, wrap
from tests.threads import on_ranks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"sparsity": 0.99},
            "schedule is 0.9 from step 0 on rank 0, but 0.99 from step 0 on rank 2",
        ),
        ({"rampup_begin_step": 5}, "sparsity schedule"),
        ({"quantize": False}, "quantize=False"),
        ({"min_size": 400}, "2.weight .* dense by min_size"),
        ({"clip_norm": 1.0}, "clip_norm"),
    ],
)
def test_ranks_with_different_options(options, message):
    def run(communicator):
        model = perceptron()
        dgc = DGC(**{"sparsity": 0.9, **SMALL} | (options if communicator.rank == 2 else {}))
        with pytest.raises(ExchangeError, match=message):
            train(model, wrap(model, dgc, communicator), communicator.rank, [0])

    on_ranks(3, run)


@pytest.mark.parametrize("dense_steps", [0, 1000])
@pytest.mark.parametrize(
    ("mistake", "after", "message"),
    [
        (lambda model, _: model[0].weight.data.add_(1e-9), 0, "weights differ"),
        (lambda model, _: model[2].bias.data.add_(1e-9), AUDIT_PERIOD - 2, "weights differ"),
        (
            lambda model, _: model[0].bias.requires_grad_(False),
            0,
            "trainable parameters is 4 on rank 0, but 3",
        ),
        (
            lambda model, optimizer: optimizer.state[model[0].weight]["dgc_step"].add_(1),
            3,
            "steps taken",
        ),
    ],
)
def test_one_rank_goes_its_own_way(mistake, after, message, dense_steps):
    def run(communicator):
        model = perceptron()
        optimizer = wrap(model, DGC(0.9, dense_steps, **SMALL), communicator)
        train(model, optimizer, communicator.rank, range(after))
        if communicator.rank == 1:
            mistake(model, optimizer)
        with pytest.raises(ExchangeError, match=message):
            train(model, optimizer, communicator.rank, range(3))

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, _: model[0].requires_grad_(False), "trainable parameters"),
        (lambda _, optimizer: setattr(optimizer._bind(), "step", 0), "steps taken"),
    ],
)
@pytest.mark.parametrize("kind", ["dense", "allgather", "with sums", "split", "scaler"])
def test_one_rank_changes_mid_run(kind, mistake, message, monkeypatch):
    def run(communicator):
        def step():
            optimizer.zero_grad()
            scaler.scale(loss_of(model, 0, communicator.rank)).backward()
            scaler.step(optimizer)
            scaler.update()

        model, scaler = perceptron(), torch.amp.GradScaler("cpu", enabled=kind == "scaler")
        exclude = ["2.weight"] if kind == "with sums" else []
        dgc = DGC(0.9, 1000 if kind == "dense" else 1, exclude=exclude, **SMALL)
        optimizer = wrap(model, dgc, communicator)
        for _ in range(3):
            step()
        assert optimizer._bind().kernels.plan.is_one_allgather == (
            kind not in ("with sums", "split")
        )
        if communicator.rank == 1:
            mistake(model, optimizer)
        with pytest.raises(ExchangeError, match=message):
            step()

    monkeypatch.setattr("hvd_dgc.engine._splits", lambda *_: kind == "split")
    on_ranks(3, run)


def test_one_rank_may_drop_its_gradients():
    def run(communicator):
        model = perceptron()
        optimizer = wrap(model, DGC(0.9, exclude=["2.weight"], **SMALL), communicator)
        train(model, optimizer, communicator.rank, range(2))
        loss_of(model, 2, communicator.rank).backward()
        if communicator.rank == 1:
            optimizer.zero_grad()
        optimizer.step()
        return train(model, optimizer, communicator.rank, [3])

    first, *others = on_ranks(3, run)
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


class OwnStep(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: torch.optim.RMSprop(p), TypeError, "RMSprop"),
        (lambda p: OwnStep(p), TypeError, "OwnStep"),
        (lambda p: torch.optim.SGD(p, momentum=0.9, dampening=0.1), ValueError, "dampening"),
        (lambda p: torch.optim.SGD(p, differentiable=True), ValueError, "differentiable"),
        (
            lambda p: torch.optim.SGD([nn.Parameter(torch.ones(3, dtype=torch.cfloat))]),
            TypeError,
            "complex",
        ),
        (lambda p: torch.optim.SGD([nn.Parameter(torch.ones(8)[::2])]), ValueError, "contiguous"),
        (
            lambda p: torch.optim.SGD([*p, nn.Parameter(torch.ones(3, device="meta"))]),
            ValueError,
            "cpu and meta",
        ),
    ],
)
def test_unsupported_optimizer_is_refused_by_name(make, error, message):
    with pytest.raises(error, match=message):
        on_ranks(
            2,
            lambda communicator: DGCOptimizer(make(perceptron().parameters()), DGC(), communicator),
        )


def test_names_must_be_usable():
    def run(communicator):
        model = perceptron()
        inner = torch.optim.SGD(model.parameters())
        with pytest.raises(ValueError, match="leaves out"):
            DGCOptimizer(inner, DGC(), communicator, model[0].named_parameters())
        with pytest.raises(ValueError, match="repeats"):
            DGCOptimizer(inner, DGC(), communicator, [("w", p) for p in model.parameters()])
        with pytest.raises(ValueError, match="pass named_parameters"):
            DGCOptimizer(inner, DGC(exclude=["bias"]), communicator)
        with pytest.warns(UserWarning, match="'bais' matches no parameter"):
            wrap(model, DGC(exclude=["bais"]), communicator)

    on_ranks(1, run)


@pytest.mark.parametrize("long_bytes", [1, 1000])
def test_long_payloads_that_differ_in_length_are_explained(long_bytes, monkeypatch):
    def run(communicator):
        model = perceptron()
        optimizer = wrap(model, DGC([0.1, 0.9], rampup_step=6, min_size=1), communicator)
        train(model, optimizer, communicator.rank, range(2))
        optimizer._bind().step += communicator.rank
        with pytest.raises(ExchangeError, match="number of steps taken"):
            train(model, optimizer, communicator.rank, range(1))

    monkeypatch.setattr("hvd_dgc._torch.communicator.LONG_BYTES", long_bytes + 8)
    on_ranks(2, run)
