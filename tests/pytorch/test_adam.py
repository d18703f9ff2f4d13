import copy

import pytest
import torch

from hvd_dgc import DGC
from tests.pytorch.helpers import (
    SMALL,
    assert_identical,
    assert_replicas_agree,
    loss_of,
    noise,
    perceptron,
    train,
    wrap,
)
from tests.threads import on_ranks

KINDS = [torch.optim.Adam, torch.optim.AdamW]


@pytest.mark.parametrize("kind", KINDS)
def test_dense_steps_continue_torchs_own(kind):
    def run(communicator):
        model = perceptron()
        train(model, inner := kind(model.parameters(), 0.01, weight_decay=0.1), 0, range(3))
        return train(
            model, wrap(model, DGC(rampup_begin_step=9), communicator, inner), 0, range(3, 6)
        )

    model = perceptron()
    expected = train(model, kind(model.parameters(), 0.01, weight_decay=0.1), 0, range(6))
    torch.testing.assert_close(on_ranks(2, run)[0], expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("ranks", [4, 16])
def test_bare_dgc_learns_and_resumes_exactly(ranks):
    def run(communicator):
        def start(model):
            return wrap(
                model,
                DGC(rampup_step=40, **SMALL),
                communicator,
                torch.optim.AdamW(model.parameters(), 0.01),
            )

        optimizer = start(model := perceptron())
        train(model, optimizer, communicator.rank, range(50))
        resumed = start(twin := copy.deepcopy(model))
        resumed.load_state_dict(optimizer.state_dict())
        weights = train(model, optimizer, communicator.rank, range(50, 55))
        assert_identical(train(twin, resumed, communicator.rank, range(50, 55)), weights)
        assert optimizer.stats().sparsity == 0.99
        assert loss_of(model, 999) < 0.2 * loss_of(perceptron(), 999)
        return weights

    assert_replicas_agree(on_ranks(ranks, run))


@pytest.mark.parametrize("way", ["broadcast", "all load", "dense steps"])
def test_steps_keep_their_size_after_a_checkpoint_of_rank_0(way):
    def run(communicator):
        def start(dgc):
            model = torch.nn.Linear(1000, 1, bias=False, dtype=torch.float64)
            model.weight.data.zero_()
            return model.weight, wrap(model, dgc, communicator, torch.optim.Adam([model.weight]))

        def distance(steps):
            before = weight.detach().clone()
            for step in range(steps):
                weight.grad = noise((step, communicator.rank), 1, 1000)
                optimizer.step()
            return (weight - before).norm()

        weight, optimizer = start(DGC(0.9, **SMALL))
        distance(200)
        saved = communicator.share("file", copy.deepcopy(optimizer.state_dict()))()[0]
        saved["hvd_dgc"]["process"] = "earlier"
        usual = distance(20)
        begin = 1000 if way == "dense steps" else 0
        weight, optimizer = start(DGC(0.9, rampup_begin_step=begin, **SMALL))
        if way != "broadcast" or communicator.rank == 0:
            optimizer.load_state_dict(saved)
        if way == "broadcast":
            optimizer.broadcast_state(0)
        assert 0.5 * usual < distance(20) < 1.5 * usual

    on_ranks(2, run)
