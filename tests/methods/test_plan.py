import pytest

from hvd_dgc import DGC, rules
from hvd_dgc.bench.shapes import MODELS
from hvd_dgc.engine import Engine
from hvd_dgc.exchange import Seat
from hvd_dgc.layout import TensorSpec
from hvd_dgc.native.abi import DType
from hvd_dgc.plan import GatherPlan


def engine(shapes, workers, **options):
    specs = [TensorSpec(f"w{i}", shape, DType.float32, 0, i + 1) for i, shape in enumerate(shapes)]
    return Engine(
        rules.MOMENTUM, [(spec, None) for spec in specs], DGC(**options), Seat(0, workers)
    )


def test_resnet50_needs_under_150_kilobytes():
    plan = engine(MODELS["resnet50"], 2).plan(10**6)
    assert plan.dense_bytes == 4 * 25_557_032
    assert plan.message_bytes < 150_000


@pytest.mark.parametrize("workers", [2, 3, 8, 64, 1024])
@pytest.mark.parametrize("quantize", [False, True])
def test_no_stage_costs_more_traffic_than_a_dense_step(workers, quantize):
    for plan in engine(MODELS["resnet50"], workers, quantize=quantize).plans.values():
        assert plan.received_bytes <= 1.01 * 2 * plan.dense_bytes


def test_early_warm_up_on_many_workers_uses_allreduce():
    plans = engine(MODELS["gpt2"], 15).plans
    assert [plans[s].collective for s in (0.75, 0.984375)] == ["allreduce", "allgather"]


def test_sizes_beyond_the_limits_are_refused_at_the_start():
    with pytest.raises(ValueError, match=r"limit is 2\*\*32 - 1"):
        engine([(2**16, 2**16)], 2)
    with pytest.raises(ValueError, match="Start at a higher sparsity"):
        engine([(2**30,)] * 3, 15)
    assert engine([(2**30,)] * 3, 15, sparsity=0.999).plan(0).collective == "allgather"


@pytest.mark.parametrize("model", ["resnet50", "gpt2"])
def test_traffic_stops_growing_with_many_workers(model):
    split = {n: engine(MODELS[model], n, sparsity=0.999) for n in (32, 64, 256)}
    plans = {n: each.plan(0) for n, each in split.items()}
    assert {plan.collective for plan in plans.values()} == {"split"}
    gather = GatherPlan(rules.MOMENTUM, split[64].tensors, 0.999, Seat(0, 64))
    assert gather.received_bytes > 8 * plans[64].received_bytes
    assert plans[256].received_bytes < 1.2 * plans[32].received_bytes


def test_an_owner_is_not_sent_far_more_than_it_passes_on():
    _, received, passed_on, _ = engine([(64 * 10**6,)], 64, sparsity=0.999).plan(0).layouts
    assert (64 * received.rows[0].k, passed_on.rows[0].k) == (30_016, 6_000)
