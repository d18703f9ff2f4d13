import copy
import subprocess
import sys
import warnings

import lightning
import numpy as np
import pytest
import torch
from torch.optim import SGD, Adam, AdamW

from hvd_dgc import DGC, LAMB, LARS
from tests import reference
from tests.pytorch.helpers import (
    SMALL,
    assert_identical,
    assert_replicas_agree,
    loss_of,
    noise,
    perceptron,
    train,
    weights_of,
    wrap,
)
from tests.threads import on_ranks

RATES = [0.5, 0.25, 0.125, 0.0625]
OPTIMIZERS = {
    "LARS": lambda parameters: LARS(SGD(parameters, 0.5, 0.9, weight_decay=0.01), 0.05),
    "LAMB": lambda parameters: LAMB(AdamW(parameters, 0.02, weight_decay=0.1)),
}


def run(optimizer, schedule_on=None):
    """Takes four steps at RATES. Returns each parameter's start, gradients and end."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    starts = [p.detach().numpy().copy() for p in parameters]
    history = [[noise((t, i), *p.shape) for t in range(4)] for i, p in enumerate(parameters)]
    scheduler = torch.optim.lr_scheduler.ExponentialLR(schedule_on or optimizer, 0.5)
    for t in range(4):
        for parameter, gradients in zip(parameters, history, strict=True):
            parameter.grad = gradients[t]
        optimizer.step()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            scheduler.step()
    arrays = [torch.stack(gradients).numpy() for gradients in history]
    return zip(starts, arrays, [p.detach().numpy() for p in parameters], strict=True)


def matrix(seed=0):
    return noise(seed, 5, 6).requires_grad_()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lars_coeff": 0.1, "epsilon": 3.0, "rescale_grad": 0.5},
        {"lars_coeff": 0.2, "clip": True},
    ],
)
@pytest.mark.parametrize("nesterov", [False, True])
def test_lars_options(options, nesterov):
    inner = SGD([matrix()], 0.5, 0.9, weight_decay=0.7, nesterov=nesterov)
    ((start, gradients, end),) = run(
        LARS(inner, lars_weight_decay=0.1, **options), schedule_on=inner
    )
    expected = reference.lars(
        start, gradients, RATES, momentum=0.9, decay=0.1, nesterov=nesterov, **options
    )
    np.testing.assert_allclose(end, expected, rtol=1e-12)


@pytest.mark.parametrize("method", ["LARS", "LAMB"])
def test_settings_differ_by_group(method):
    def vector():
        return noise(1, 6).requires_grad_()

    groups = [
        {
            "params": [
                matrix(),
                vector(),
                torch.zeros(3, 3, dtype=torch.float64, requires_grad=True),
            ]
        },
        {"params": [matrix()], "adapt": False},
        {"params": [matrix()], "weight_decay": 0},
    ]
    wanted = [(True, 0.1), (False, 0), (True, 0.1), (False, 0.1), (True, 0), (True, 0.1)]
    optimizer = (
        LARS(SGD(groups, 0.5, weight_decay=0.1))
        if method == "LARS"
        else LAMB(Adam(groups, 0.5, weight_decay=0.1))
    )
    optimizer.add_param_group({"params": [vector()], "exclude": []})
    formula, options = (
        (reference.lars, {"momentum": 0})
        if method == "LARS"
        else (reference.lamb, {"epsilon": 1e-8})
    )
    for (start, gradients, end), (adapts, decay) in zip(run(optimizer), wanted, strict=True):
        assert not np.any(start == end)
        np.testing.assert_allclose(
            end, formula(start, gradients, RATES, adapts=adapts, decay=decay, **options), rtol=1e-11
        )


def test_exclude_by_name():
    optimizer = LARS(SGD(perceptron().named_parameters()), exclude=["2"])
    assert optimizer.param_groups[0]["excluded"] == [False, False, True, True]
    with pytest.raises(ValueError, match="named_parameters"):
        LARS(SGD(perceptron().parameters()), exclude=["bias"])


@pytest.mark.parametrize("method", ["LARS", "LAMB"])
def test_agrees_with_timm(method, timm_optimizers):
    ours, theirs = perceptron(), perceptron()
    groups = [
        {"params": [p for p in theirs.parameters() if p.dim() > 1]},
        {"params": [p for p in theirs.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    if method == "LARS":
        # timm keeps the learning rate outside the momentum, which is the same while it is constant.
        peer = timm_optimizers.Lars(groups, 0.5, 0.9, weight_decay=0.01, trust_coeff=0.05, eps=0)
    else:
        peer = timm_optimizers.Lamb(groups, 0.02, eps=1e-8, weight_decay=0.1, max_grad_norm=None)
    actual = train(ours, OPTIMIZERS[method](ours.parameters()), 0, range(10))
    torch.testing.assert_close(actual, train(theirs, peer, 0, range(10)), atol=1e-10, rtol=0)


@pytest.fixture
def timm_optimizers():
    from benchmarks.peers import timm_optimizers

    return timm_optimizers()


@pytest.mark.parametrize("method", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_saves_loads_and_copies_exactly(method, dtype, tmp_path):
    model = perceptron(dtype)
    optimizer = OPTIMIZERS[method](model.parameters())
    train(model, optimizer, 0, range(3))
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    resumed, copied = copy.deepcopy(model), copy.deepcopy((model, optimizer))
    fresh = OPTIMIZERS[method](resumed.parameters())
    fresh.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    expected = train(model, optimizer, 0, range(3, 6))
    assert_identical(train(resumed, fresh, 0, range(3, 6)), expected)
    assert_identical(train(*copied, 0, range(3, 6)), expected)


def test_lamb_takes_over_adams_moments():
    model = perceptron()
    train(model, adam := Adam(model.parameters(), 0.01), 0, range(3))
    actual = train(model, LAMB(adam, exclude=lambda name, parameter: True), 0, range(3, 6))
    model = perceptron()
    torch.testing.assert_close(actual, train(model, Adam(model.parameters(), 0.01), 0, range(6)))


@pytest.mark.parametrize("method", OPTIMIZERS)
def test_grad_scaler_and_lightning(method):
    model = perceptron(torch.float32)
    expected = train(model, OPTIMIZERS[method](model.parameters()), 0, range(4))

    model, scaler = perceptron(torch.float32), torch.amp.GradScaler("cpu")
    optimizer = OPTIMIZERS[method](model.parameters())
    for step, factor in [(0, 1), (1, torch.inf), (1, 1), (2, 1), (3, 1)]:
        optimizer.zero_grad()
        scaler.scale(factor * loss_of(model, step, 0)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_identical(weights_of(model), expected)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = perceptron(torch.float32)

        def training_step(self, step):
            return loss_of(self.model, step, 0)

        def configure_optimizers(self):
            return OPTIMIZERS[method](self.parameters())

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(module := Module(), range(4))
    assert_identical(weights_of(module), expected)


def test_parameter_without_a_gradient_is_left_alone():
    used, unused = matrix(), matrix()
    optimizer = OPTIMIZERS["LARS"]([used, unused])
    used.grad = torch.ones_like(used)
    optimizer.step()
    assert (torch.equal(used, matrix()), torch.equal(unused, matrix())) == (False, True)


def test_dgc_does_not_change_the_step_size_of_lars():
    def distance_moved(communicator, **options):
        model = perceptron()
        inner = LARS(SGD(model.parameters(), 0.1, weight_decay=0.01), 0.01)
        weights = train(
            model,
            wrap(model, DGC(**options, **SMALL), communicator, inner),
            communicator.rank,
            range(60),
        )
        return (weights[0] - weights_of(perceptron())[0]).norm(), weights

    dense = on_ranks(8, lambda c: distance_moved(c, rampup_begin_step=100))
    sparse = on_ranks(8, lambda c: distance_moved(c, sparsity=0.8, rampup_begin_step=2))
    assert_replicas_agree(sparse)
    assert float(sparse[0][0] / dense[0][0]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: LARS(Adam(p)), TypeError, "LARS wraps torch.optim.SGD, not Adam"),
        (lambda p: LARS(LARS(SGD(p))), TypeError, "not Lars"),
        (lambda p: LAMB(SGD(p)), TypeError, "not SGD"),
        (lambda p: LARS(p), TypeError, "not list"),
        (lambda p: LAMB(Adam(p, amsgrad=True)), ValueError, "amsgrad"),
        (lambda p: LARS(SGD(p), lars_coeff=-1), ValueError, "lars_coeff"),
        (lambda p: LARS(SGD([{"params": p, "epsilon": -1}])), ValueError, "epsilon"),
    ],
)
def test_misuse_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make([matrix()])


def test_needs_no_horovod():
    script = (
        "import sys, torch, hvd_dgc; sys.modules['horovod'] = None;"
        "w = torch.ones(2, 2, requires_grad=True); w.grad = torch.ones(2, 2);"
        "hvd_dgc.LARS(torch.optim.SGD([w], 1), 0.5).step(); print(w.sum().item())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120) == b"2.0\n"
