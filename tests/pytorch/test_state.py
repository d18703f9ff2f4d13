import copy
import io
from pathlib import Path

import pytest
import torch

from hvd_dgc import DGC
from hvd_dgc._torch import state_dicts
from tests.pytorch.helpers import (
    SGD,
    SMALL,
    assert_identical,
    assert_replicas_agree,
    perceptron,
    train,
    weights_of,
    wrap,
)
from tests.threads import on_ranks

OPTIONS = {"sparsity": [0.5, 0.9], "rampup_begin_step": 3, "rampup_step": 6, **SMALL}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def start(communicator, dtype=torch.float32):
    model = perceptron(dtype)
    return model, wrap(model, DGC(**OPTIONS), communicator)


def save(model, optimizer):
    """As a file of an earlier process."""
    state = optimizer.state_dict()
    state[state_dicts.KEY]["process"] = "earlier"
    torch.save({"model": model.state_dict(), "optimizer": state}, file := io.BytesIO())
    return file.getvalue()


def load(file, model, optimizer):
    saved = torch.load(io.BytesIO(file), weights_only=True)
    optimizer.load_state_dict(saved["optimizer"])
    model.load_state_dict(saved["model"])


def files_and_final_weights(saved_at, dtype=torch.float32):
    def run(communicator):
        model, optimizer = start(communicator, dtype)
        train(model, optimizer, communicator.rank, range(saved_at))
        return save(model, optimizer), train(
            model, optimizer, communicator.rank, range(saved_at, 10)
        )

    files, finals = zip(*on_ranks(2, run), strict=True)
    return files, finals[0]


@pytest.mark.parametrize("saved_at", [0, 2, 3, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_rank_resumes_exactly_from_its_own_file(saved_at, dtype):
    files, expected = files_and_final_weights(saved_at, dtype)

    def resume(communicator):
        model, optimizer = start(communicator, dtype)
        load(files[communicator.rank], model, optimizer)
        optimizer.broadcast_state(0)
        return train(model, optimizer, communicator.rank, range(saved_at, 10))

    assert_identical(on_ranks(2, resume)[1], expected)


@pytest.mark.parametrize("everyone_loads", [False, True])
@pytest.mark.parametrize("saved_at", [2, 3, 7])
def test_file_of_rank_0_keeps_the_position_and_copies_no_residual(everyone_loads, saved_at):
    files, uninterrupted = files_and_final_weights(saved_at, torch.bfloat16)

    def resume(communicator):
        model, optimizer = start(communicator, torch.bfloat16)
        if everyone_loads or communicator.rank == 0:
            load(files[0], model, optimizer)
        if not everyone_loads:
            model.load_state_dict(
                communicator.share("weights", copy.deepcopy(model.state_dict()))()[0]
            )
            optimizer.broadcast_state(0)
        assert optimizer.stats().step == saved_at
        holds_residual = bool(optimizer.state[model[0].weight]["residual"].any())
        assert holds_residual == (communicator.rank == 0 and saved_at > 3)
        return train(model, optimizer, communicator.rank, range(saved_at, 10))

    results = on_ranks(2, resume)
    assert_replicas_agree(results)
    if saved_at <= 3:
        assert_identical(results[0], uninterrupted)


def test_rolling_back_on_rank_0_clears_the_later_residuals_of_the_others():
    def run(communicator):
        model, optimizer = start(communicator)
        train(model, optimizer, communicator.rank, range(5))
        earlier = copy.deepcopy(optimizer.state_dict())
        train(model, optimizer, communicator.rank, range(5, 8))
        if communicator.rank == 0:
            optimizer.load_state_dict(earlier)
        optimizer.broadcast_state(0)
        return optimizer.stats().step, bool(optimizer.state[model[0].weight]["residual"].any())

    assert on_ranks(2, run) == [(5, True), (5, False)]


@pytest.mark.parametrize("loaded", ["before wrapping", "after wrapping"])
def test_dense_checkpoint_continues_with_its_momentum(loaded):
    model = perceptron()
    dense = torch.optim.SGD(model.parameters(), **SGD)
    train(model, dense, 0, range(3))
    saved = copy.deepcopy((model.state_dict(), dense.state_dict()))
    expected = train(model, dense, 0, [3])

    def resume(communicator):
        model = perceptron()
        model.load_state_dict(saved[0])
        inner = torch.optim.SGD(model.parameters(), lr=1.0)
        if loaded == "before wrapping":
            inner.load_state_dict(saved[1])
        optimizer = wrap(model, DGC(1e-9, quantize=False, **SMALL), communicator, inner)
        if loaded == "after wrapping":
            optimizer.load_state_dict(saved[1])
        return train(model, optimizer, 0, [3])

    torch.testing.assert_close(on_ranks(2, resume)[0], expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["hvd_dgc"].update(version=2), "format version 2"),
        (
            lambda saved: saved["state"][1].update(momentum_buffer=torch.ones(7)),
            r"0.bias has the shape \[7\]",
        ),
        (lambda saved: saved["state"][1].update(square_avg=torch.ones(30)), "square_avg"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "for 3 parameters"),
    ],
)
def test_wrong_state_is_refused_and_changes_nothing(spoil, message):
    def run(communicator):
        model, optimizer = start(communicator)
        spoilt = copy.deepcopy(optimizer.state_dict())
        spoil(spoilt)
        train(model, optimizer, communicator.rank, range(5))
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(spoilt)
        return train(model, optimizer, communicator.rank, range(5, 10))

    assert_identical(on_ranks(2, run)[0], files_and_final_weights(0)[1])


def test_version_1_still_opens_whole():
    def resume(communicator):
        model, optimizer = start(communicator)
        file = (FIXTURES / f"state_dict_v1_rank{communicator.rank}.pt").read_bytes()
        load(file, model, optimizer)
        train(model, optimizer, communicator.rank, range(5, 10))
        return weights_of(model)

    torch.testing.assert_close(
        on_ranks(2, resume)[0], files_and_final_weights(5)[1], atol=1e-3, rtol=0
    )
