from functools import partial

import pytest
import torch

from hvd_dgc import DGC
from hvd_dgc._torch import checkpoints
from hvd_dgc.errors import ExchangeError
from tests.pytorch.helpers import SMALL, assert_identical, perceptron, train, wrap
from tests.threads import courier_over, on_ranks, two_levels_over

HOSTS = 2
# Dense steps round otherwise when they average more ranks.
assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-9)


def on_hosts(shards, job):
    """The ranks of a host take the same batch, so their mean is exactly one worker's gradient."""

    def run(communicator):
        model, dgc = perceptron(), DGC([0.5, 0.9], rampup_begin_step=2, rampup_step=2, **SMALL)
        two_level = two_levels_over(communicator, shards) if shards > 1 else None
        adam = torch.optim.AdamW(model.parameters(), 0.01)
        optimizer = wrap(model, dgc, communicator, adam, two_level=two_level)
        return job(model, optimizer, communicator.rank // shards, communicator)

    return on_ranks(HOSTS * shards, run)


def test_freezing_moves_no_tensor_away_from_its_residual():
    def job(model, optimizer, host, _):
        for steps, trainable in [(range(5), True), (range(5, 7), False), (range(7, 9), True)]:
            model[0].weight.requires_grad_(trainable)
            weights = train(model, optimizer, host, steps)
        return weights

    assert_close(on_hosts(2, job)[-1], on_hosts(1, job)[0])


@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 1), (1, 2), (4, 2)])
@pytest.mark.parametrize("saved_at", [1, 5])
def test_checkpoint_resumes_on_hosts_of_any_size(before, after, saved_at, tmp_path):
    def first(model, optimizer, host, communicator):
        train(model, optimizer, host, range(saved_at))
        checkpoints.save(tmp_path / "file", model, optimizer, courier_over(communicator))
        return train(model, optimizer, host, range(saved_at, 9))

    def second(model, optimizer, host, communicator):
        checkpoints.load(tmp_path / "file", model, optimizer, courier_over(communicator))
        return train(model, optimizer, host, range(saved_at, 9))

    expected = on_hosts(before, first)[0]
    (assert_identical if before == after else assert_close)(on_hosts(after, second)[-1], expected)


def test_the_weights_of_every_rank_are_compared():
    def job(model, optimizer, host, communicator):
        if communicator.rank % 2:
            model[2].bias.data += 1
        with pytest.raises(ExchangeError, match="weights differ"):
            train(model, optimizer, host, [0])

    on_hosts(2, job)


@pytest.mark.parametrize("step", [0, 1, 5])
@pytest.mark.parametrize("ranks", [[1], [2, 3], [0, 2]])
def test_some_ranks_freeze_a_layer(step, ranks):
    def job(model, optimizer, host, communicator):
        train(model, optimizer, host, range(step))
        model[0].requires_grad_(communicator.rank not in ranks)
        with pytest.raises(ExchangeError, match="trainable parameters"):
            train(model, optimizer, host, [step])

    on_hosts(2, job)
