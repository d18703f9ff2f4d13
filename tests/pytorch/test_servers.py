import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

from hvd_dgc import DGC, LAMB, AsyncSGD, ExchangeError, GeoSGD
from hvd_dgc.sync import post
from hvd_dgc.sync.asynchronous import Asynchronous
from tests.pytorch.helpers import (
    assert_replicas_agree,
    noise,
    perceptron,
    seeded,
    synced,
    train,
    weights_of,
)
from tests.threads import on_ranks


class Linear(nn.Module):
    """Its gradients do not depend on its weights, so the order of arrival cannot matter."""

    def __init__(self, rows=50, sparse=True):
        super().__init__()
        self.table = nn.Embedding(rows, 4, sparse=sparse)
        self.dense = nn.ParameterList(torch.zeros(size) for size in (20_000, 7, 300))
        self.norm = nn.BatchNorm1d(3, affine=False)
        seeded(self.double())

    def forward(self, *seed):
        ids = torch.from_numpy(np.random.default_rng(seed).integers(50, size=6))
        self.norm(noise(seed, 5, 3))
        dense = sum(weight @ noise(seed, len(weight)) for weight in self.dense)
        return dense + (self.table(ids) * noise(seed, 6, 4)).sum()


def run_steps(model, optimizer, rank, steps):
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        optimizer.zero_grad()
        model(step, rank).backward()
        optimizer.step()


def job(sync, workers, work, make=Linear, make_optimizer=None, dgc=None):
    """Each rank's final state dict, and what `work` returned on the workers."""

    def rank(communicator):
        model = make()
        inner = make_optimizer and make_optimizer(model.parameters())
        optimizer = synced(model, sync, communicator, inner, dgc)
        if optimizer.is_server:
            result = optimizer.serve()
        else:
            assert (optimizer.worker_rank, optimizer.worker_num) == (communicator.rank, workers)
            result = work(model, optimizer, optimizer.worker_rank)
        optimizer.finish()
        return model.state_dict(), result

    states, results = zip(*on_ranks(workers + sync.servers, rank), strict=True)
    assert_replicas_agree(states)
    return states[0], results[:workers]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("sync", "dgc"),
    [
        (GeoSGD(3), None),
        (GeoSGD(3, servers=3), None),
        (GeoSGD(2, servers=2), DGC(0.99)),
        (GeoSGD(1, servers=2), DGC([0.5, 0.9], 2, 4, min_size=1, exclude="dense.1")),
        (AsyncSGD(), None),
        (AsyncSGD(3, send_queue_size=8, max_merge_var_num=5, thread_pool_size=2), None),
        (AsyncSGD(2, independent_recv_thread=True, runtime_split_send_recv=True), None),
        (AsyncSGD(2, max_merge_var_num=3, use_thread_barrier=True), None),
        (AsyncSGD(min_send_grad_num_before_recv=4, send_wait_times=2), None),
    ],
)
@pytest.mark.parametrize("sparse", [True, False])
def test_final_model_has_the_mean_of_all_progress(sync, dgc, sparse, monkeypatch):
    monkeypatch.setattr(post, "PIECE_BYTES", 50_000)
    steps = (13, 4, 0)
    state, _ = job(
        sync,
        3,
        lambda m, o, r: run_steps(m, o, r, steps[r]),
        lambda: Linear(sparse=sparse),
        dgc=dgc,
    )

    alone = [Linear() for _ in steps]
    for rank, model in enumerate(alone):
        run_steps(model, torch.optim.SGD(model.parameters()), rank, steps[rank])
    for name, _ in alone[0].named_parameters():
        mean = sum(model.state_dict()[name] for model in alone) / 3
        torch.testing.assert_close(state[name], mean, rtol=0, atol=1e-12)
    trained = sum(model.norm.running_var for model in alone[:2]) / 2
    torch.testing.assert_close(state["norm.running_var"], trained)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
        lambda weights: torch.optim.Adagrad(weights),
    ],
)
@pytest.mark.parametrize("sync", [GeoSGD(2, servers=2), AsyncSGD(2, max_merge_var_num=1)])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_one_worker_equals_plain_training(sync, make_optimizer):
    state, _ = job(sync, 1, lambda *a: run_steps(*a, 9), make_optimizer=make_optimizer)
    model = Linear()
    run_steps(model, make_optimizer(model.parameters()), 0, 9)
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=1e-12)


def test_servers_keep_tensors_whole_for_a_layerwise_optimizer():
    def lamb(weights):
        return LAMB(torch.optim.AdamW(weights, 0.01))

    sync = AsyncSGD(2, max_merge_var_num=1, use_thread_barrier=True)
    state, _ = job(sync, 1, lambda *a: train(*a, range(6)), perceptron, lamb)
    model = perceptron()
    train(model, lamb(model.parameters()), 0, range(6))
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=1e-12)


def test_barrier_with_single_gradients_is_synchronous_sgd():
    sync = AsyncSGD(2, max_merge_var_num=1, use_thread_barrier=True)
    state, _ = job(sync, 2, lambda *a: train(*a, range(6)), perceptron)
    model = perceptron()
    for step in range(6):
        replicas = [perceptron() for _ in range(2)]
        for rank, replica in enumerate(replicas):
            replica.load_state_dict(model.state_dict())
            train(replica, torch.optim.SGD(replica.parameters(), 0.05), rank, [step])
        for weight, *values in zip(model.parameters(), *map(weights_of, replicas), strict=True):
            weight.data.copy_(sum(values) / 2)
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=1e-12)


def test_geo_worker_takes_the_servers_values_plus_its_progress_since_the_push():
    def work(model, optimizer, rank):
        def step():
            model[0].grad = torch.full((3,), -20.0 * (1 + rank), dtype=torch.float64)
            optimizer.step()
            return model[0][0].item()

        if rank == 1:
            step(), step()
            wait_until(lambda: optimizer.cadence._post.has("reply", 1))
            return pushed.set()
        step()
        assert pushed.wait(20)
        before = step()
        wait_until(lambda: optimizer.cadence._post.has("reply", 1))
        return before, step()

    pushed = threading.Event()
    _, (values, _) = job(GeoSGD(2), 2, work, lambda: nn.ParameterList([torch.zeros(3).double()]))
    assert values == (2, (2 + 4) / 2 + 1)


@pytest.mark.parametrize("sync", [GeoSGD(1), AsyncSGD()])
def test_a_worker_does_not_wait_for_another(sync):
    def work(model, optimizer, rank):
        run_steps(model, optimizer, rank, 1)
        while rank == 0 and optimizer.stats().exchanges < 10:
            run_steps(model, optimizer, rank, 1)
        done.set() if rank == 0 else None
        assert done.wait(20)

    done = threading.Event()
    job(sync, 2, work)


@pytest.mark.parametrize("sync", [GeoSGD(1, servers=2), AsyncSGD(2, max_merge_var_num=1)])
@pytest.mark.parametrize("sparse", [True, False])
def test_bytes_follow_the_rows_touched(sync, sparse, monkeypatch):
    def bytes_for(rows):
        sizes.clear()
        job(sync, 1, lambda *a: run_steps(*a, 1), lambda: Linear(rows, sparse))
        return sum(sizes)

    sizes, send = [], post.Post.send
    monkeypatch.setattr(post.Post, "send", lambda *a: sizes.append(send(*a)) or sizes[-1])
    assert bytes_for(100_000) == bytes_for(50)


def test_dgc_shrinks_pushes_and_replies(monkeypatch):
    def work(model, optimizer, rank):
        run_steps(model, optimizer, rank, 1)
        wait_until(lambda: optimizer.cadence._post.has("reply", 1))
        return optimizer.stats().bytes_sent, len(
            optimizer.cadence._post._boxes["reply"][0].encode()
        )

    dense, compressed = (job(GeoSGD(1), 1, work, dgc=dgc)[1][0] for dgc in (None, DGC(0.99)))
    assert min(np.divide(dense, compressed)) > 20


def test_a_full_queue_holds_the_worker_back_and_is_then_merged(monkeypatch):
    def slow_step(self, push):
        assert may_step.wait(20)
        step(self, push)

    def work(model, optimizer, rank):
        run_steps(model, optimizer, rank, 1)
        wait_until(lambda: optimizer.stats().exchanges == 1)
        run_steps(model, optimizer, rank, 4)
        threading.Timer(0.1, may_step.set).start()
        run_steps(model, optimizer, rank, 1)
        assert may_step.is_set()
        optimizer.finish()
        return optimizer.stats().exchanges

    may_step, step = threading.Event(), Asynchronous._step
    monkeypatch.setattr(Asynchronous, "_step", slow_step)
    assert job(AsyncSGD(send_queue_size=4, max_merge_var_num=3), 1, work)[1] == (3,)


def test_waiting_fills_pushes_and_pulls_are_spaced(monkeypatch):
    def work(model, optimizer, rank):
        for _ in range(12):
            run_steps(model, optimizer, rank, 1)
            time.sleep(0.02)
        optimizer.finish()
        return optimizer.stats().exchanges

    boxes, send_news = [], Asynchronous._send_news
    monkeypatch.setattr(Asynchronous, "_send_news", lambda *a: boxes.append(a[2]) or send_news(*a))
    sync = AsyncSGD(max_merge_var_num=3, send_wait_times=2000, min_send_grad_num_before_recv=6)
    assert job(sync, 1, work)[1] == (4,)
    assert boxes.count("reply") == 2


@pytest.mark.parametrize("sync", [GeoSGD(2), AsyncSGD()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_starts_from_rank_zeros_weights_and_can_run_twice(sync, dtype):
    def rank(communicator):
        model = perceptron(dtype, seed=communicator.rank)
        optimizer = synced(model, sync, communicator, torch.optim.SGD(model.parameters(), 0.0))
        for _ in range(2):
            if optimizer.is_server:
                optimizer.serve()
            else:
                train(model, optimizer, communicator.rank, range(5))
                optimizer.finish()
        return weights_of(model)

    assert_replicas_agree([weights_of(perceptron(dtype)), *on_ranks(3, rank)])


@pytest.mark.parametrize("sync", [AsyncSGD(), AsyncSGD(independent_recv_thread=True)])
def test_a_servers_error_reaches_the_workers(sync):
    def rank(communicator):
        model = Linear()
        optimizer = synced(model, sync, communicator, torch.optim.Adam(model.parameters()))
        kind = RuntimeError if optimizer.is_server else ExchangeError
        with pytest.raises(kind, match="Adam does not support sparse gradients"):
            optimizer.serve() if optimizer.is_server else run_steps(model, optimizer, 0, 10_000)

    on_ranks(3, rank)


def test_mistakes_are_refused():
    def rank(communicator):
        model = perceptron()
        with pytest.raises(ValueError, match="servers=2 leaves no worker among 2 ranks"):
            synced(model, GeoSGD(servers=2), communicator)
        with pytest.raises(ValueError, match="DGC does not work with AsyncSGD"):
            synced(model, AsyncSGD(), communicator, dgc=DGC())
        with pytest.raises(TypeError, match="sync must be"):
            synced(model, GeoSGD, communicator)
        first, second = (synced(model, GeoSGD(), communicator) for _ in range(2))
        with pytest.raises(RuntimeError, match="This rank is a"):
            first.step() if first.is_server else first.serve()
        if first.is_server:
            return first.serve()
        first.step()
        with pytest.raises(RuntimeError, match="Another optimizer"):
            second.step()
        return first.finish()

    on_ranks(2, rank)


def test_ranks_with_different_models_are_told_how():
    def rank(communicator):
        model = Linear(50 + communicator.rank)
        optimizer = synced(model, GeoSGD(), communicator)
        with pytest.raises(ExchangeError, match=r"\[50, 4\].* on rank 0, but .*\[51, 4\]"):
            optimizer.serve() if optimizer.is_server else optimizer.step()

    on_ranks(2, rank)
