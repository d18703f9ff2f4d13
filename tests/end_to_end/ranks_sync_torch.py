"""`sync` in torch. Every rank runs every test; there are four."""

from pathlib import Path

import horovod.torch
import pytest
import torch
from torch import nn

import hvd_dgc.torch as hvd
from hvd_dgc import DGC, AsyncSGD, CheckpointError, GeoSGD, LocalSGD
from tests.pytorch.helpers import assert_identical, assert_replicas_agree, perceptron, train
from tests.pytorch.test_servers import Linear, run_steps

hvd.init()
FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint_v2_servers.zip"  # of 3 steps


@pytest.fixture
def path(tmp_path):
    return hvd.broadcast_object(tmp_path / "checkpoint.zip", name="path")


def assert_all_ranks_agree(model):
    assert_replicas_agree(hvd.allgather_object(model.state_dict()))


def wrap(model, sync, make=torch.optim.SGD, **arguments):
    inner = make(model.parameters())
    return hvd.DistributedOptimizer(inner, model.named_parameters(), sync=sync, **arguments)


def in_role(optimizer, work):
    optimizer.serve() if optimizer.is_server else work()
    optimizer.finish()


@pytest.mark.parametrize(
    ("sync", "compression"),
    [
        (LocalSGD(3), hvd.Compression.none),
        (LocalSGD(3), DGC(0.99)),
        (GeoSGD(2, servers=2), hvd.Compression.none),
        (GeoSGD(2, servers=1), DGC(0.99)),
        (GeoSGD(2, servers=3), DGC()),
        (AsyncSGD(2, independent_recv_thread=True), hvd.Compression.none),
        (AsyncSGD(1, use_thread_barrier=True), hvd.Compression.none),
    ],
)
def test_final_model_has_the_mean_of_all_progress(sync, compression):
    model, steps = Linear(), (11, 4, 0, 7)
    optimizer = wrap(model, sync, compression=compression)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    in_role(optimizer, lambda: run_steps(model, optimizer, hvd.rank(), steps[hvd.rank()]))

    assert_all_ranks_agree(model)
    alone = [Linear() for _ in range(optimizer.worker_num)]
    for rank, replica in enumerate(alone):
        run_steps(replica, torch.optim.SGD(replica.parameters()), rank, steps[rank])
    for ours, *theirs in zip(*(x.parameters() for x in (model, *alone)), strict=True):
        torch.testing.assert_close(ours, sum(theirs) / len(alone), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("sync", "compression"),
    [
        (LocalSGD(3), DGC(0.9, min_size=100)),
        (GeoSGD(100, servers=2), hvd.Compression.none),
        (AsyncSGD(2, max_merge_var_num=1, use_thread_barrier=True), hvd.Compression.none),
    ],
)
@pytest.mark.parametrize("loads_first", [True, False])
def test_a_checkpoint_from_the_middle_of_training_resumes(sync, compression, loads_first, path):
    def make(seed):
        model = nn.Sequential(perceptron(seed=seed), nn.BatchNorm1d(10).double())
        return model, wrap(model, sync, torch.optim.Adam, compression=compression)

    def with_a_pause():
        train(*first, hvd.rank(), range(5))
        hvd.save_checkpoint(path, *first)
        train(*first, hvd.rank(), range(5, 9))

    def resumed():
        if not loads_first:
            hvd.load_checkpoint(path, *second)
        assert second[1].stats().step == 5
        train(*second, hvd.rank(), range(5, 9))

    first = make(seed=0)
    in_role(first[1], with_a_pause)
    second = make(seed=1)
    if loads_first:
        hvd.load_checkpoint(path, *second)
    in_role(second[1], resumed)
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=1e-14)


@pytest.mark.parametrize("sync", [LocalSGD(3), GeoSGD(2, servers=2), AsyncSGD(2)])
def test_a_worker_that_is_done_does_not_hold_up_a_checkpoint(sync, path):
    def work():
        run_steps(model, optimizer, hvd.rank(), 2 + 3 * bool(hvd.rank()))
        if hvd.rank():
            hvd.save_checkpoint(path, model, optimizer)

    model, loaded = Linear(), Linear()
    optimizer = wrap(model, sync)
    in_role(optimizer, work)
    hvd.load_checkpoint(path, loaded, second := wrap(loaded, sync))
    in_role(second, lambda: None)
    torch.testing.assert_close(
        list(loaded.parameters()), list(model.parameters()), rtol=0, atol=1e-14
    )


def test_servers_moments_need_as_many_servers():
    model = perceptron()
    other = wrap(model, AsyncSGD(1), torch.optim.Adam)
    with pytest.raises(CheckpointError, match=r"AsyncSGD\(servers=2\)"):
        hvd.load_checkpoint(FIXTURE, model, other)
    in_role(other, lambda: None)


def test_a_version_2_checkpoint_opens_whole():
    def make():
        model = perceptron()
        sync = AsyncSGD(2, max_merge_var_num=1, use_thread_barrier=True)
        return model, wrap(model, sync, torch.optim.Adam)

    fresh, loaded = make(), make()
    in_role(fresh[1], lambda: train(*fresh, hvd.rank(), range(3)))
    hvd.load_checkpoint(FIXTURE, *loaded)
    for pair in (fresh, loaded):
        in_role(pair[1], lambda pair=pair: train(*pair, hvd.rank(), range(3, 6)))
    torch.testing.assert_close(loaded[0].state_dict(), fresh[0].state_dict())


@pytest.mark.parametrize(
    "arguments",
    [
        {"op": hvd.Sum},
        {"num_groups": 2},
        {"compression": hvd.Compression.fp16},
        {"compression": DGC(clip_norm=1)},
    ],
)
def test_arguments_about_gradients_are_refused(arguments):
    with pytest.raises(ValueError, match="sync"):
        wrap(perceptron(), LocalSGD(2), **arguments)


@pytest.mark.parametrize("compression", [hvd.Compression.none, DGC()])
def test_optimizers_without_sync_have_roles(compression):
    optimizer = wrap(perceptron(), None, compression=compression)
    assert (optimizer.is_server, optimizer.worker_rank, optimizer.worker_num) == (
        False,
        hvd.rank(),
        4,
    )
    optimizer.finish()


def test_horovods_own_broadcast_takes_the_optimizer():
    model = perceptron()
    optimizer = wrap(model, LocalSGD(2), lambda weights: torch.optim.SGD(weights, 1 + hvd.rank()))
    horovod.torch.broadcast_optimizer_state(optimizer, root_rank=0)
    assert optimizer.param_groups[0]["lr"] == 1
    assert_identical(model.state_dict(), perceptron().state_dict())


@pytest.mark.parametrize("sync", [None, GeoSGD()])
def test_local_workers_need_local_sgd_again(sync, path):
    model = perceptron()
    optimizer = wrap(model, LocalSGD(3))
    train(model, optimizer, hvd.rank(), range(2))
    hvd.save_checkpoint(path, model, optimizer)
    other = wrap(fresh := perceptron(), sync)
    with pytest.raises(CheckpointError, match="sync=LocalSGD"):
        hvd.load_checkpoint(path, fresh, other)
    in_role(other, lambda: None)
