"""`hvd.distribute` in torch. Every rank runs every test; there are two, or four for pipelines."""

import copy
import functools
import math
import os
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

import hvd_dgc.torch as hvd
from hvd_dgc import (
    DGC,
    LAMB,
    LARS,
    AsyncSGD,
    CheckpointError,
    DistributedJobInfo,
    DistributedStrategy,
    ExchangeError,
    GeoSGD,
    LocalSGD,
)
from tests.methods.test_strategy import PAIRS, SWITCHED_ON, conflict_of
from tests.pytorch.helpers import (
    assert_identical,
    assert_replicas_agree,
    loss_of,
    noise,
    perceptron,
    seeded,
    train,
    weights_of,
)

hvd.init()
SPARSE = {"sparsity": 0.9, "min_size": 100}
mse = nn.functional.mse_loss


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def distribute(model, make=sgd, **options):
    return hvd.distribute(model, make(model), DistributedStrategy(**options))


def minimize(model, optimizer, steps):
    for step in steps:
        optimizer.minimize(loss_of(model, step, hvd.rank()))
    return weights_of(model)


def normed(dtype=torch.float64, dropout=0.0):
    block = nn.Sequential(nn.Linear(20, 30), nn.BatchNorm1d(30), nn.Dropout(dropout), nn.ReLU(True))
    return seeded(nn.Sequential(block, nn.Linear(30, 10)).to(dtype))


def assert_ranks_agree(value):
    assert_replicas_agree(hvd.allgather_object(value))


@pytest.mark.parametrize(
    ("options", "make", "layerwise", "arguments"),
    [
        ({}, sgd, None, {}),
        ({"dgc": True, "dgc_configs": SPARSE}, sgd, None, {"compression": DGC(**SPARSE)}),
        (
            {"lars": True, "lars_configs": {"lars_coeff": 0.1, "exclude": ["bias"]}},
            sgd,
            functools.partial(LARS, lars_coeff=0.1),
            {},
        ),
        ({"lamb": True}, adam, LAMB, {}),
        ({"localsgd": True, "localsgd_k_step": 3}, adam, None, {"sync": LocalSGD(3)}),
    ],
)
def test_it_builds_the_pieces(options, make, layerwise, arguments):
    ours = minimize(*distribute(perceptron(seed=hvd.rank()), make, **options), range(6))
    model = perceptron()
    optimizer = layerwise(make(model)) if layerwise else make(model)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **arguments)
    assert_identical(ours, train(model, optimizer, hvd.rank(), range(6)))


QUEUE = {"send_queue_size": 7, "max_merge_var_num": 3, "send_wait_times": 1, "thread_pool_size": 2}
QUEUE |= {"min_send_grad_num_before_recv": 4, "independent_recv_thread": True}


@pytest.mark.parametrize(
    ("options", "sync"),
    [
        ({"async_k_step": 5}, GeoSGD(5)),
        (QUEUE, AsyncSGD(**QUEUE)),
        (
            {"async_k_step": -1, "use_thread_barrier": True, "runtime_split_send_recv": True},
            AsyncSGD(use_thread_barrier=True, runtime_split_send_recv=True),
        ),
    ],
)
def test_servers(options, sync):
    model, optimizer = distribute(perceptron(), sync=False, **options)
    assert optimizer.cadence.sync == sync
    optimizer.serve() if optimizer.is_server else minimize(model, optimizer, range(6))
    optimizer.finish()
    assert_ranks_agree(weights_of(model))
    assert not torch.equal(model[0].weight, perceptron()[0].weight)
    assert [server["rank"] for server in optimizer.job_info.servers] == [1]


@pytest.mark.parametrize("dgc", [False, True])
def test_gradient_merge_steps_once_on_the_mean(dgc):
    options = {"dgc": True, "dgc_configs": SPARSE} if dgc else {}
    model, optimizer = distribute(
        perceptron(), gradient_merge=True, gradient_merge_k_step=3, **options
    )
    stepped = [optimizer.minimize(loss_of(model, i, hvd.rank()), clip_norm=1.0) for i in range(6)]
    twin, plain = distribute(perceptron(), **options)
    for first in (0, 3):
        mean = sum(loss_of(twin, first + i, hvd.rank()) for i in range(3)) / 3
        plain.minimize(mean, clip_norm=1.0)
    assert stepped == [False, False, True] * 2
    torch.testing.assert_close(weights_of(model), weights_of(twin), rtol=0, atol=1e-9)
    with pytest.raises(RuntimeError, match="minimize"):
        optimizer.step()


def test_long_payloads_go_by_broadcasts(monkeypatch):
    expected = minimize(*distribute(perceptron(), dgc=True, dgc_configs=SPARSE), range(4))
    monkeypatch.setattr("hvd_dgc._torch.communicator.LONG_BYTES", 100)
    actual = minimize(*distribute(perceptron(), dgc=True, dgc_configs=SPARSE), range(4))
    assert_identical(actual, expected)


def test_clipping_acts_on_the_unscaled_mean():
    model, optimizer = distribute(perceptron(torch.float32), amp=True, amp_loss_scaling=64)
    before = nn.utils.parameters_to_vector(model.parameters())
    optimizer.minimize(loss_of(model, hvd.rank()), clip_norm=0.01)
    step = nn.utils.parameters_to_vector(model.parameters()) - before
    assert step.norm().item() == pytest.approx(0.05 * 0.01, rel=1e-2)


@pytest.mark.parametrize("dgc", [False, True])
def test_amp_computes_in_half_and_skips_an_overflow_on_all_ranks(dgc):
    model, optimizer = distribute(
        perceptron(torch.float32), amp=True, amp_loss_scaling=1024, dgc=dgc
    )
    dtypes = []
    model[0].register_forward_hook(lambda *seen: dtypes.append(seen[2].dtype))
    before = minimize(model, optimizer, range(2))
    optimizer.minimize(loss_of(model, 2) * (math.inf if hvd.rank() else 1))
    assert_identical(weights_of(model), before)
    assert (set(dtypes), optimizer.scaler.get_scale()) == ({torch.float16}, 512)


def test_recompute_lowers_peak_memory():
    def peak(**options):
        blocks = (nn.Sequential(*[nn.Linear(20, 20), nn.Tanh()] * 6) for _ in range(6))
        model = nn.Sequential(*blocks)
        options = {"recompute": True, "recompute_checkpoints": list(model)} if options else {}
        model, optimizer = distribute(model, **options)
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.minimize(model(torch.ones(2000, 20)).mean())
        events = sorted(
            profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()
        )
        return torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"]).cumsum(0).max()

    assert peak(recompute=True) < 0.5 * peak()


def test_recompute_changes_no_result_and_survives_copying():
    def run(**options):
        model, optimizer = distribute(normed(dropout=0.5), **options)
        torch.manual_seed(hvd.rank())
        minimize(model, optimizer, range(3))
        return model

    model = run(recompute=True, recompute_checkpoints=["0"])
    assert_identical(model.state_dict(), run().state_dict())
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        loss_of(clone, 0).backward()
        assert (clone[0][0].weight.grad is None, model[0][0].weight.grad is None) == (False, True)


@pytest.mark.parametrize("recompute", [{}, {"recompute": True, "recompute_checkpoints": ["0"]}])
def test_synchronized_batch_norm_equals_one_large_batch(recompute):
    def make():
        layers = (
            nn.Conv1d(2, 3, 3),
            nn.BatchNorm1d(3),
            nn.Flatten(),
            nn.BatchNorm1d(9, momentum=None, affine=False),
        )
        return seeded(nn.Sequential(nn.Sequential(*layers), nn.Linear(9, 1)).double())

    model, optimizer = distribute(make(), sync_batch_norm=True, **recompute)
    large = make()
    plain = sgd(large)
    for step in range(3):
        batch = 100 + noise(step, 8, 2, 5)
        optimizer.minimize(2 * model(batch.split([1, 7])[hvd.rank()]).square().sum() / 8)
        plain.zero_grad()
        large(batch).square().mean().backward()
        plain.step()
    torch.testing.assert_close(model.state_dict(), large.state_dict(), rtol=1e-8, atol=1e-8)
    assert_identical(model.eval()(batch), copy.deepcopy(model)(batch))


@pytest.mark.parametrize(
    "options",
    [{}, {"dgc": True, "dgc_configs": SPARSE}, {"localsgd": True, "localsgd_k_step": 2}],
)
def test_all_together_and_a_checkpoint_inside_a_window(options, tmp_path):
    def make():
        return distribute(
            normed(torch.float32),
            **SWITCHED_ON["recompute"] | SWITCHED_ON["gradient_merge"] | options,
            amp=True,
            amp_loss_scaling=2.0**17,  # overflows at first
            lars=True,
            lars_configs={"lars_coeff": 0.1},
        )

    path = hvd.broadcast_object(tmp_path / "checkpoint.zip", name="path")
    first, second = make(), make()
    minimize(*first, range(21))
    hvd.save_checkpoint(path, *first)
    hvd.load_checkpoint(path, *second)
    assert_identical(minimize(*first, range(21, 42)), minimize(*second, range(21, 42)))
    assert_ranks_agree(weights_of(first[0]))
    assert loss_of(first[0], 99) < 0.9 * loss_of(normed(torch.float32), 99)


@pytest.mark.parametrize("options", [{}, {"dgc": True}, {"lars": True}])
@pytest.mark.filterwarnings("error:Detected call of")
def test_rank_zeros_momentum_and_an_earlier_scheduler_carry_over(options):
    model = perceptron()
    plain = sgd(model)
    train(model, plain, 0, range(2 * (hvd.rank() == 0)))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
    model, optimizer = hvd.distribute(model, plain, DistributedStrategy(**options))
    optimizer.load_state_dict(optimizer.state_dict())
    assert_ranks_agree(minimize(model, optimizer, range(2)))
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.025


def test_fused_optimizer():
    model, optimizer = distribute(perceptron(), adam, fuse_all_optimizer_ops=True)
    with torch.profiler.profile() as profile:
        minimize(model, optimizer, range(1))
    assert "aten::_fused_adamw_" in {event.name for event in profile.events()}
    with pytest.raises(ValueError, match="no fused form"):
        distribute(
            perceptron(),
            lambda m: torch.optim.SparseAdam(m.parameters()),
            fuse_all_optimizer_ops=True,
        )


@pytest.fixture
def graphs(monkeypatch):
    """Torch's compiler, short of its slow code generation."""
    torch.compiler.reset()
    seen = []
    backend = {"backend": lambda *traced: seen.append(traced) or aot_eager(*traced)}
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, **backend))
    return seen


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = perceptron()

    def forward(self, inputs):
        return self.layers(inputs).sigmoid()


@pytest.mark.parametrize("make", [Gated, perceptron])
@pytest.mark.parametrize(
    "flag",
    [
        "enable_auto_fusion",
        "fuse_elewise_add_act_ops",
        "fuse_bn_act_ops",
        "fuse_relu_depthwise_conv",
    ],
)
def test_fusion_compiles_the_model(flag, make, graphs):
    compiled = minimize(*distribute(make(), **{flag: True}), range(2))
    assert len(graphs) == 1
    assert_identical(compiled, minimize(*distribute(make()), range(2)))


@pytest.mark.parametrize("sync_batch_norm", [False, True])
def test_compiled_recompute_counts_each_batch_once(sync_batch_norm, graphs):
    options = {"enable_auto_fusion": True, "sync_batch_norm": sync_batch_norm}
    model, optimizer = distribute(normed(), **options, **SWITCHED_ON["recompute"])
    minimize(model, optimizer, range(2))
    assert model[0][1].num_batches_tracked == 2


def test_execution_controls():
    options = {
        "sequential_execution": True,
        "enable_inplace": False,
        "num_iteration_per_drop_scope": 2,
    }
    model, optimizer = distribute(normed(), **options)
    threaded, dropped = [], []
    model[1].bias.register_hook(
        lambda _: threaded.append(torch.autograd.is_multithreading_enabled())
    )
    for step in range(4):
        minimize(model, optimizer, [step])
        dropped.append(model[1].bias.grad is None)
    assert (set(threaded), dropped, model[0][3].inplace) == ({False}, [False, True] * 2, False)
    assert_identical(weights_of(model), minimize(*distribute(normed()), range(4)))


def test_elastic_state_restores_and_synchronizes():
    model, optimizer = distribute(perceptron(torch.float32), elastic=True, amp=True, dgc=True)
    state = optimizer.elastic_state
    minimize(model, optimizer, range(3))
    state.batch = 3 + hvd.rank()
    state.commit()
    expected = minimize(model, optimizer, range(3, 6))
    state.restore()
    state.sync()
    assert_identical(minimize(model, optimizer, range(state.batch, 6)), expected)


def test_auto_agrees_on_all_ranks_and_its_record_repeats_the_run(tmp_path):
    def make():
        return seeded(nn.Sequential(nn.Linear(20, 400_000), nn.Linear(400_000, 10)))

    _, optimizer = distribute(make(), auto=True)
    optimizer.job_info.save(tmp_path / "job.json")
    info = DistributedJobInfo.load(tmp_path / "job.json")
    assert hvd.allgather_object(info) == [optimizer.job_info] * 2
    assert "A dense exchange takes" in info.auto_report
    assert (info.strategy.auto, info.strategy.dgc) == (False, "chose sparsity" in info.auto_report)
    model = make()
    assert (
        hasattr(hvd.distribute(model, sgd(model), info.strategy)[1], "stats") == info.strategy.dgc
    )


def test_job_info():
    model = normed()
    options = {"recompute": True, "recompute_checkpoints": [model[0]], "sync_batch_norm": True}
    info = distribute(model, **options)[1].job_info
    assert [worker["host"] for worker in info.workers] == [os.uname().nodename] * 2
    assert info.strategy.recompute_checkpoints == ["0"]
    assert "momentum: 0.9" in info.optimizer
    assert info.versions["torch"] == torch.__version__
    for change in ("SyncBatchNorm", "recompute: 0"):
        assert (change in info.model_before, change in info.model_after) == (False, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nccl_comm_num": 2}, "needs NCCL"),
        ({"hierachical_allreduce": True}, "needs dgc, or a job with both NCCL and MPI"),
        ({"fuse_all_reduce_ops": False}, "too late"),
        ({"enable_backward_optimizer_op_deps": False}, "does not work in torch"),
        ({"recompute": True}, "needs recompute_checkpoints"),
        ({"recompute": True, "recompute_checkpoints": ["22"]}, "Did you mean '2'"),
        ({"sync": False, "server_num": 2}, "leaves no worker"),
        ({"pipeline": True, "pipeline_stages": 3}, "does not divide 2 ranks"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        distribute(perceptron(), **options)


def test_ranks_must_have_one_strategy():
    with pytest.raises(ExchangeError, match="amp is False on rank 0, but True on rank 1"):
        distribute(perceptron(), amp=bool(hvd.rank()))


@pytest.mark.parametrize(
    "pair", [pair for pair in PAIRS if not conflict_of(pair, "torch")], ids="+".join
)
def test_every_allowed_pair_trains(pair, graphs, monkeypatch):
    monkeypatch.setattr("hvd_dgc.timing.median_seconds", lambda *_, **__: 1.0)
    options = (
        SWITCHED_ON[pair[0]]
        | SWITCHED_ON[pair[1]]
        | ({"amp_loss_scaling": 8} if "amp" in pair else {})
    )
    options |= {"dgc": True} if "hierarchical_allreduce" in pair else {}  # for want of NCCL
    model, optimizer = distribute(normed(torch.float32), adam if "lamb" in pair else sgd, **options)
    before = weights_of(model)
    if optimizer.is_server:
        optimizer.serve()
    elif "pipeline" in pair:
        for step in range(2):
            optimizer.minimize(mse, noise(step, 8, 20).float(), noise(step, 8, 10).float())
    else:
        minimize(model, optimizer, range(2))
    optimizer.finish()
    assert not torch.equal(weights_of(model)[0], before[0])
    if "pipeline" not in pair:
        assert_ranks_agree(weights_of(model))


def deep():
    return nn.Sequential(
        perceptron(),
        nn.Tanh(),
        *seeded(nn.Sequential(*(nn.Linear(10, 10) for _ in range(3))).double()),
    )


@pytest.mark.parametrize(("stages", "micro_batches", "merge"), [(2, 4, 1), (2, 1, 2), (4, 2, 1)])
def test_pipelines_weights_equal_the_unsplit_models(stages, micro_batches, merge):
    if hvd.size() % stages:
        pytest.skip("needs more ranks")
    options = {"pipeline_stages": stages, "pipeline_micro_batch": micro_batches}
    options |= {"gradient_merge": True, "gradient_merge_k_step": merge}
    model, optimizer = distribute(deep(), pipeline=True, **options)
    whole = deep()
    plain, replicas = sgd(whole), optimizer.worker_num
    for step, size in enumerate((8, 8, 6, 8)):
        inputs, target = noise(step, replicas, size, 20), noise(step + 9, replicas, size, 10)
        own = inputs[optimizer.worker_rank], target[optimizer.worker_rank]
        expected = mse(whole(own[0]), own[1])
        (mse(whole(inputs), target) / merge).backward()
        if optimizer.minimize(mse, *own):
            plain.step()
            plain.zero_grad()
        assert optimizer.last_loss.item() == pytest.approx(expected.item())
    assert replicas == hvd.size() // stages
    assert len(model.state_dict()) < len(whole.state_dict())
    torch.testing.assert_close(model.whole_state_dict(), whole.state_dict(), rtol=0, atol=1e-12)
    torch.testing.assert_close(model(own[0]), whole(own[0]))
    with pytest.raises(CheckpointError, match="pipeline"):
        hvd.save_checkpoint("never", model, optimizer)


def test_pipelines_replicas_use_dgc_as_the_unsplit_model_would():
    if hvd.size() < 4:
        pytest.skip("needs more ranks")
    dgc = {"dgc": True, "dgc_configs": SPARSE}
    model, optimizer = distribute(deep(), pipeline=True, pipeline_micro_batch=2, **dgc)
    whole, plain = distribute(deep(), **dgc)  # in which each batch is taken by two ranks
    for step in range(4):
        inputs, target = (noise((step, optimizer.worker_rank), 8, n) for n in (20, 10))
        optimizer.minimize(mse, inputs, target)
        plain.minimize(mse(whole(inputs), target))
    assert optimizer.stats().ratio > 3
    torch.testing.assert_close(model.whole_state_dict(), whole.state_dict(), rtol=0, atol=1e-9)


def test_pipeline_counts_each_batch_once_in_batch_norm():
    model, optimizer = distribute(normed(), pipeline=True)
    optimizer.minimize(mse, noise(0, 8, 20), noise(0, 8, 10))
    assert model.whole_state_dict()["0.1.num_batches_tracked"] == 1
