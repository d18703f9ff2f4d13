import copy
import json
import os
import warnings
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import pytest

from hvd_dgc import DistributedJobInfo, DistributedStrategy, rules, timing
from hvd_dgc.strategy import auto, limits
from hvd_dgc.strategy.builder import Builder

ROOT = Path(__file__).parents[2]
SWITCHED_ON = {
    **{name: {name: True} for name in limits.TECHNIQUES},
    "geo": {"sync": False, "async_k_step": 2},
    "async": {"sync": False},
    "fusion": {"fuse_bn_act_ops": True},
    "recompute": {"recompute": True, "recompute_checkpoints": ["0"]},
    "gradient_merge": {"gradient_merge": True, "gradient_merge_k_step": 2},
}
PAIRS = [pair for pair in combinations(SWITCHED_ON, 2) if pair != ("geo", "async")]


def conflict_of(pair, framework):
    for technique, others, reason, where in limits.CONFLICTS:
        if where in (None, framework) and any({technique, x} == set(pair) for x in others):
            return reason
    return None


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_every_pair_is_accepted_or_refused_by_name(framework):
    for pair in PAIRS:
        strategy = DistributedStrategy(**SWITCHED_ON[pair[0]], **SWITCHED_ON[pair[1]])
        if framework == "tensorflow" and "pipeline" in pair:
            pair, reason = ["pipeline"], "no pipeline schedule"
        elif not (reason := conflict_of(pair, framework)):
            limits.check(strategy, framework)
            continue
        with pytest.raises(ValueError, match=reason) as refusal:
            limits.check(strategy, framework)
        assert all(name in str(refusal.value) for name in pair)


def test_the_docs_print_the_table_and_name_every_option():
    page = (ROOT / "docs/strategy.md").read_text()
    assert limits.conflicts_table() in page
    assert [name for name in vars(DistributedStrategy()) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("name", "value", "kind", "message"),
    [
        ("dcg", True, AttributeError, "Did you mean 'dgc'"),
        ("dgc", 1, TypeError, "dgc must be True or False"),
        ("localsgd_k_step", 0, ValueError, "localsgd_k_step must be at least 1"),
        ("server_num", True, TypeError, "server_num must be an integer"),
        ("amp_loss_scaling", "1", TypeError, "amp_loss_scaling must be a number"),
        ("dgc_configs", [], TypeError, "dgc_configs must be a dict"),
        ("dgc_configs", {"sparsty": 0.9}, ValueError, "Did you mean 'sparsity'"),
        ("dgc_configs", {"sparsity": 1}, ValueError, "In dgc_configs, sparsity must be"),
        ("lars_configs", {"lars_coeff": 0}, ValueError, "In lars_configs, lars_coeff"),
        ("lamb_configs", {"exclude_from_weight_decay": []}, ValueError, "Did you mean 'exclude'"),
        ("recompute_checkpoints", "layer1", TypeError, "list of modules or their names"),
        ("recompute_checkpoints", [1], TypeError, "list of modules or their names"),
    ],
)
def test_a_mistake_raises_at_once_and_changes_nothing(name, value, kind, message):
    strategy = DistributedStrategy()
    with pytest.raises(kind, match=message):
        setattr(strategy, name, value)
    assert strategy == DistributedStrategy()


def test_configs_are_checked_when_changed_in_place():
    strategy = DistributedStrategy()
    strategy.dgc_configs["sparsity"] = []
    assert strategy.dgc_configs.build().sparsity == (0.999,)
    with pytest.raises(ValueError, match="Did you mean 'rampup_step'"):
        strategy.dgc_configs["rampup_steps"] = 5
    assert DistributedStrategy().dgc_configs == {}


def test_it_prints_as_the_call_that_makes_it():
    strategy = DistributedStrategy(dgc=True, hierachical_allreduce=True)
    assert strategy.hierachical_allreduce
    assert (
        repr(strategy) == "DistributedStrategy(\n    dgc=True,\n    hierarchical_allreduce=True,\n)"
    )
    assert eval(repr(strategy)) == strategy == copy.deepcopy(strategy)


def test_a_setting_of_a_technique_that_is_off_is_pointed_out():
    with pytest.warns(UserWarning, match="send_queue_size has no effect without sync=False"):
        limits.check(DistributedStrategy(sync=False, async_k_step=5, send_queue_size=9), "torch")
    with warnings.catch_warnings(action="error"):
        limits.check(DistributedStrategy(sync=False, send_queue_size=9), "torch")


EXAMPLE = {
    "dgc": True,
    "dgc_configs": {"sparsity": [0.9, 0.99], "exclude": ["größe"]},
    "amp_loss_scaling": 8,
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saving_and_loading(encoding, tmp_path):
    DistributedStrategy(**EXAMPLE).save(path := tmp_path / "strategy.json")
    path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False), encoding)
    assert DistributedStrategy.load(path) == DistributedStrategy(**EXAMPLE)


def test_version_1_files_open():
    strategy = DistributedStrategy.load(ROOT / "tests/fixtures/strategy_v1.json")
    job = DistributedJobInfo.load(ROOT / "tests/fixtures/job_v1.json")
    assert strategy == job.strategy
    assert {name: getattr(strategy, name) for name in EXAMPLE} == EXAMPLE
    assert job.workers == [{"rank": 0, "host": "a"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{HEAD, "lar": true}', "has no 'lar'. Did you mean 'lars'"),
        ('{HEAD, "amp": "true"}', "amp must be True or False"),
        ('{HEAD, "dgc_configs": {"min_size": -1}}', "In dgc_configs, min_size"),
        ('{HEAD, "version": 2}', '"version": 2'),
        ("{HEAD,}", "is not JSON"),
        ("[]", 'lacks the entry "format"'),
    ],
)
def test_a_fault_in_a_file_is_named(text, message, tmp_path):
    path = tmp_path / "bad.json"
    path.write_text(text.replace("HEAD", '"format": "hvd-dgc strategy", "version": 1'))
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        DistributedStrategy.load(path)


def test_a_function_cannot_be_saved(tmp_path):
    with pytest.raises(ValueError, match="lars_configs holds objects"):
        DistributedStrategy(lars_configs={"exclude": callable}).save(tmp_path / "strategy.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rule", "dense", "sparse", "chosen"),
    [
        (rules.MOMENTUM, 1.0, {0.999: 0.02, 0.99: 0.05}, [0.999]),
        (rules.MOMENTUM, 0.1, {0.999: 0.02, 0.99: 0.022, 0.9: 0.04}, [0.99]),
        (rules.ADAM, 1.0, {0.99: 0.05, 0.9: 0.3}, [0.99]),
        (rules.MOMENTUM, 0.03, {0.999: 0.02, 0.99: 0.05}, []),
        (rules.MOMENTUM, 0.004, {0.999: 0.001, 0.99: 0.002}, []),
        (None, 1.0, {}, []),
    ],
)
def test_auto_chooses_by_the_times(rule, dense, sparse, chosen, monkeypatch):
    monkeypatch.setattr(timing, "dense_seconds", lambda *_, longest: (dense, False))
    monkeypatch.setattr(timing, "median_seconds", lambda _, dgc, budget: sparse[dgc.sparsity])
    warm_up, report = auto.choose(
        SimpleNamespace(size=2), rule, SimpleNamespace(step=lambda dgc: dgc)
    )
    assert warm_up[-1:] == chosen
    assert ("dense training" in report) == (not chosen)


def test_horovod_is_started_with_the_streams_and_levels_asked_for(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    at_start = {}
    hvd = SimpleNamespace(
        nccl_built=lambda: 1, mpi_built=lambda: 1, is_initialized=lambda: at_start
    )
    hvd.init = lambda: at_start.update(os.environ)
    courier = SimpleNamespace(rank=0, gather=lambda value: [value])
    strategy = DistributedStrategy(nccl_comm_num=3, hierarchical_allreduce=True)
    Builder(strategy, "torch", hvd, courier, {})
    assert at_start == {"HOROVOD_NUM_NCCL_STREAMS": "3", "HOROVOD_HIERARCHICAL_ALLREDUCE": "1"}
    with pytest.raises(ValueError, match="too late to set nccl_comm_num"):
        Builder(DistributedStrategy(nccl_comm_num=2), "torch", hvd, courier, {})
    strategy.dgc = True
    assert Builder(strategy, "torch", hvd, courier, {}).compression().hierarchical is True
