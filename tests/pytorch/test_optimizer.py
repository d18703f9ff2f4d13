import logging
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hvd_dgc import DGC, engine
from hvd_dgc._torch.distributed import DGCOptimizer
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
    wrap,
)
from tests.reference import SgdReference
from tests.threads import on_ranks

WARM_UP = {"sparsity": [0.5, 0.9], "rampup_begin_step": 2, "rampup_step": 4, **SMALL}
SPARSITIES = [0, 0, 0.5, 0.5, 0.9, 0.9, 0.9]


def in_memory_order(parameter, tensor):
    tensor = torch.zeros_like(parameter) if tensor is None else tensor.detach().to_dense()
    return (
        torch.empty_like(parameter).copy_(tensor).as_strided([tensor.numel()], [1]).double().numpy()
    )


def check_against_reference(
    make_model, make_loss, ranks=3, tolerance=1e-9, excluded=(), sums=False
):
    """Trains under DGC, and feeds the same local gradients to the reference."""

    def run(communicator):
        model = make_model()
        dgc = DGC(**WARM_UP, quantize=False, exclude=excluded)
        optimizer = wrap(model, dgc, communicator, sums=sums)
        trainable = [p for p in model.parameters() if p.requires_grad]
        history = []
        for step in range(len(SPARSITIES)):
            optimizer.zero_grad()
            loss = make_loss(model, step, communicator.rank)
            local = torch.autograd.grad(loss, trainable, allow_unused=True, retain_graph=True)
            history.append([in_memory_order(p, g) for p, g in zip(trainable, local, strict=True)])
            loss.backward()
            optimizer.step()
        exact = [optimizer.state[p].get("master", p) for p in trainable]
        final = [x.detach().as_strided([x.numel()], [1]).double().numpy() for x in exact]
        return history, final, weights_of(model)

    histories, finals, replicas = zip(*on_ranks(ranks, run), strict=True)
    assert_replicas_agree(replicas)
    trainable = [(name, p) for name, p in make_model().named_parameters() if p.requires_grad]
    for index, (name, parameter) in enumerate(trainable):
        start = in_memory_order(parameter, parameter)
        expected = SgdReference(start, ranks, momentum=0.9, weight_decay=0.01)
        for step, sparsity in enumerate(SPARSITIES):
            gradients = np.array([history[step][index] for history in histories])
            compressed = parameter.numel() >= 100 and name not in excluded
            expected.step(gradients * (ranks if sums else 1), 0.05, sparsity * compressed)
        atol = tolerance if parameter.dtype.itemsize > 2 else 2e-3  # dense steps average in half
        np.testing.assert_allclose(finals[0][index], expected.w, atol=atol, rtol=0, err_msg=name)
    return replicas[0]


@pytest.mark.parametrize("ranks", [2, 3, 9])
def test_follows_the_formulas_through_warm_up(ranks):
    check_against_reference(perceptron, loss_of, ranks)


def test_op_sum():
    check_against_reference(perceptron, loss_of, sums=True)


def test_excluded_tensor_is_dense():
    check_against_reference(perceptron, loss_of, excluded=["0.weight"])


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 8, sparse=True)
        self.convolution = nn.Conv2d(8, 6, 3).to(memory_format=torch.channels_last)
        self.tied, self.twin, self.frozen, self.sometimes, self.never = (
            nn.Linear(12, 12) for _ in range(5)
        )
        self.twin.weight = self.tied.weight
        self.frozen.requires_grad_(False)
        self.scalar, self.empty = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(0, 3))
        self.wide = nn.Parameter(torch.ones(120, dtype=torch.float64))
        self.halves = nn.ParameterList(
            torch.ones(12, dtype=d) for d in (torch.float16, torch.bfloat16)
        )

    def loss(self, step, rank):
        tokens = torch.from_numpy(np.random.default_rng((step, rank)).integers(50, size=(2, 3, 4)))
        x = self.convolution(self.embedding(tokens).permute(0, 3, 1, 2)).flatten(1)
        x = self.frozen(self.twin(self.tied(x).tanh())) * self.halves[0] * self.halves[1]
        if (step + rank) % 2:
            x = self.sometimes(x)
        return (
            (x * self.scalar).square().mean()
            + self.empty.sum()
            + (self.wide * noise((step, rank), 120)).sum()
        )


def test_any_model():
    weights = check_against_reference(lambda: seeded(Zoo()), Zoo.loss, tolerance=1e-5)
    model = seeded(Zoo())
    for parameter, trained in zip(model.parameters(), weights, strict=True):
        assert torch.equal(parameter, trained) == (
            not parameter.requires_grad or not parameter.numel()
        )


@pytest.mark.parametrize("options", [{}, {"nesterov": True}, {"maximize": True}, {"momentum": 0}])
def test_one_worker_is_torch_sgd_and_says_so_once(options, caplog):
    engine.say_once.cache_clear()

    def run(communicator):
        model = perceptron(torch.float32)
        inner = torch.optim.SGD(model.parameters(), **SGD | options)
        return train(model, wrap(model, DGC(**SMALL), communicator, inner), 0, range(5))

    model = perceptron(torch.float32)
    expected = train(model, torch.optim.SGD(model.parameters(), **SGD | options), 0, range(5))
    for _ in range(2):
        torch.testing.assert_close(on_ranks(1, run)[0], expected, rtol=0, atol=1e-7)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_default_schedule_is_logged_once(caplog):
    engine.say_once.cache_clear()
    caplog.set_level(logging.INFO, "hvd_dgc")
    on_ranks(2, lambda communicator: [wrap(perceptron(), DGC(), communicator) for _ in range(2)])
    (message,) = caplog.messages
    assert "0.999 from step 160" in message


def plain_run(steps=8, **options):
    def run(communicator):
        model = perceptron()
        optimizer = wrap(model, DGC(**WARM_UP | options), communicator)
        return train(model, optimizer, communicator.rank, range(steps))

    return on_ranks(2, run)[0]


@pytest.mark.parametrize("made", ["before", "after"])
def test_scheduler_acts_even_after_loading(made):
    def run(communicator, by_hand=False):
        model = perceptron()
        inner = torch.optim.SGD(model.parameters(), **SGD)
        if made == "before":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
        optimizer = wrap(model, DGC(**WARM_UP), communicator, inner)
        if made == "after":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.load_state_dict(optimizer.state_dict())
        for step in range(5):
            train(model, optimizer, communicator.rank, [step])
            if by_hand:
                optimizer.param_groups[0]["lr"] *= 0.5
            else:
                scheduler.step()
        return weights_of(model)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_identical(on_ranks(2, run), on_ranks(2, lambda c: run(c, by_hand=True)))


def test_closure():
    def run(communicator):
        model = perceptron()
        optimizer = wrap(model, DGC(**WARM_UP), communicator)
        for step in range(8):

            def closure(step=step):
                optimizer.zero_grad()
                (loss := loss_of(model, step, communicator.rank)).backward()
                return loss

            assert optimizer.step(closure) > 0
        return weights_of(model)

    assert_identical(on_ranks(2, run)[0], plain_run())


@pytest.mark.parametrize("passes", [(3, 3), (2, 2), (3, 1)], ids=["full", "short", "uneven"])
def test_accumulated_passes_equal_one_large_pass(passes):
    def run(communicator, merged=False):
        model = perceptron()
        dgc = DGC(**WARM_UP, quantize=False)
        optimizer = wrap(model, dgc, communicator, backward_passes_per_step=1 if merged else 3)
        for step in range(6):
            model.zero_grad()
            losses = [
                loss_of(model, step, communicator.rank, i) for i in range(passes[communicator.rank])
            ]
            for loss in [sum(losses)] if merged else losses:
                loss.backward()
            optimizer.step()
        return weights_of(model), optimizer.stats().bytes_sent

    torch.testing.assert_close(on_ranks(2, run), on_ranks(2, lambda c: run(c, merged=True)))


def test_reentrant_checkpointing():
    def run(communicator):
        model = perceptron()
        optimizer = wrap(model, DGC(**WARM_UP), communicator)
        for step in range(8):
            optimizer.zero_grad()
            inputs = noise((step, communicator.rank), 8, 20)
            outputs = checkpoint(model[2], model[:2](inputs), use_reentrant=True)
            (outputs - inputs[:, :10]).square().mean().backward()
            optimizer.step()
        return weights_of(model)

    assert_identical(on_ranks(2, run)[0], plain_run())


def test_dense_steps_overlap_the_backward_pass(monkeypatch):
    monkeypatch.setattr("hvd_dgc._torch.buckets.BUCKET_SIZE", 10)

    def run(communicator):
        model = perceptron()
        optimizer = wrap(model, DGC(**WARM_UP), communicator)
        hidden = model[:2](noise(communicator.rank, 8, 20))
        sent_midway = []
        hidden.register_hook(lambda _: sent_midway.append(communicator.bytes_sent))
        model[2](hidden).sum().backward()
        optimizer.step()
        return sent_midway

    assert on_ranks(2, run)[0] == [8 + 8 * (300 + 10)]  # a greeting, and the last layer


def test_groups_added_or_unfrozen_later_train_with_their_own_settings():
    def run(communicator):
        model = perceptron()
        model[0].bias.requires_grad_(False)
        inner = torch.optim.SGD(model[0].parameters(), **SGD)
        optimizer = wrap(model, DGC(0.5, **SMALL), communicator, inner)
        train(model, optimizer, communicator.rank, range(2))
        residual = optimizer.state[model[0].weight]["residual"].clone()
        optimizer.add_param_group({"params": model[2].weight, "lr": 0.0})
        optimizer.add_param_group({"params": model[2].bias})
        model[0].bias.requires_grad_(True)
        assert optimizer.stats().step == 2
        assert_identical(optimizer.state[model[0].weight]["residual"], residual)
        model.zero_grad()
        before, after = weights_of(model), train(model, optimizer, communicator.rank, [2])
        assert list(map(torch.equal, before, after)) == [False, False, True, False]
        return after

    assert_replicas_agree(on_ranks(2, run))


def test_model_may_change_dtype_after_wrapping():
    def run(communicator):
        model = perceptron(torch.float32)
        optimizer = wrap(model, DGC(**WARM_UP), communicator)
        train(model, optimizer, communicator.rank, range(4))
        return train(model.double(), optimizer, communicator.rank, range(4, 8))

    torch.testing.assert_close(on_ranks(2, run)[0], plain_run(), atol=1e-3, rtol=0)


def test_one_dgc_serves_two_optimizers():
    dgc = DGC(**WARM_UP)

    def run(communicator):
        models = [perceptron(), perceptron(seed=1)]
        optimizers = [wrap(model, dgc, communicator) for model in models]
        for step in range(8):
            for model, optimizer in zip(models, optimizers, strict=True):
                train(model, optimizer, communicator.rank, [step])
        return weights_of(models[0])

    assert_identical(on_ranks(2, run)[0], plain_run())


def test_stats_count_what_the_collectives_got():
    def run(communicator):
        model = perceptron()
        optimizer = wrap(model, DGC(**WARM_UP), communicator)
        share, handed, records = communicator.share, [], []
        communicator.share = lambda name, array: handed.append(array.nbytes) or share(name, array)
        for step in range(7):
            handed.clear()
            train(model, optimizer, communicator.rank, [step])
            assert optimizer.stats().bytes_sent == sum(handed)
            records.append(optimizer.stats())
        return records

    records = on_ranks(2, run)[0]
    assert [(stats.step, stats.sparsity) for stats in records] == list(enumerate(SPARSITIES, 1))
    assert (records[0].collective, records[-1].collective) == ("allreduce", "allgather")
    assert records[-1].dense_bytes == 8 * 940
    assert records[-1].ratio == 8 * 940 / records[-1].bytes_sent > 10


def test_64_workers_receive_what_the_plan_says():
    def run(communicator):
        weights = [torch.zeros(size, requires_grad=True) for size in (400_000, 1000)]
        optimizer = DGCOptimizer(torch.optim.SGD(weights, 0.1), DGC(0.99), communicator)
        for step in range(2):
            for weight in weights:
                weight.grad = noise((step, communicator.rank), len(weight)).float()
            communicator.bytes_received = 0
            optimizer.step()
        plan = optimizer._bind().engine.plan(0)
        greetings = 8 * 63
        assert plan.collective == "split"
        assert communicator.bytes_received == plan.received_bytes + greetings
        return [weight.detach() for weight in weights]

    assert_replicas_agree(on_ranks(64, run))


@pytest.mark.parametrize("exclude", [[], ["2.weight"]], ids=["one allgather", "greeted"])
def test_buffer_for_long_payloads_lasts_as_long_as_its_stage(exclude, monkeypatch):
    def run(communicator):
        model = perceptron()
        dgc = DGC([0.6, 0.99], rampup_step=8, exclude=exclude, **SMALL)
        optimizer = wrap(model, dgc, communicator)
        held = []
        for step in range(5):
            train(model, optimizer, communicator.rank, [step])
            held.append(list(communicator._gathered.values()))
        assert list(map(len, held)) == [1, 1, 1, 1, 0]
        assert held[1][0] is held[2][0] is held[3][0]  # the first step's may have another name

    monkeypatch.setattr("hvd_dgc._torch.communicator.LONG_BYTES", 600)
    on_ranks(3, run)
