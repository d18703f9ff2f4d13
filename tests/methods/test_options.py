import dataclasses
import re
import subprocess
import sys

import numpy as np
import pytest

from hvd_dgc import DGC, exclusion, rules
from hvd_dgc.schedule import values_to_send


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"sparsity": 1}, ValueError),
        ({"sparsity": -0.1}, ValueError),
        ({"sparsity": float("nan")}, ValueError),
        ({"sparsity": [0.5, 99.9]}, ValueError),
        ({"sparsity": []}, ValueError),
        ({"sparsity": [0.5, 0]}, ValueError),
        ({"sparsity": "0.9"}, TypeError),
        ({"rampup_step": 2, "sparsity": [0.5, 0.9, 0.99]}, ValueError),
        ({"rampup_step": 4}, ValueError),
        ({"rampup_step": 100.0}, TypeError),
        ({"rampup_begin_step": -1}, ValueError),
        ({"min_size": True}, TypeError),
        ({"clip_norm": 0}, ValueError),
        ({"exclude": [3]}, TypeError),
        ({"quantize": "no"}, TypeError),
        ({"hierarchical": "yes"}, TypeError),
    ],
)
def test_bad_option_fails_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        DGC(**options)


def test_options_are_read_only():
    sparsities = [0.5, 0.9]
    dgc = DGC(sparsities)
    sparsities.clear()
    assert dgc.sparsity == (0.5, 0.9)
    with pytest.raises(dataclasses.FrozenInstanceError):
        dgc.min_size = 1


def test_schedule_spreads_the_list_after_the_dense_steps():
    schedule = DGC(np.array([0.5, 0.9, 0.99]), rampup_begin_step=2, rampup_step=7).schedule(
        rules.PLAIN
    )
    expected = [0, 0, 0.5, 0.5, 0.5, 0.9, 0.9, 0.99, 0.99, 0.99, 0.99]
    assert [schedule.sparsity(step) for step in range(11)] == expected
    assert schedule.stages == [(0, 0), (2, 0.5), (5, 0.9), (7, 0.99)]


def test_one_number_has_no_warm_up_and_the_default_has_one():
    assert DGC(0.99).schedule(rules.MOMENTUM).stages == [(0, 0.99)]
    stages = DGC().schedule(rules.MOMENTUM).stages
    assert (stages[0], stages[-1]) == ((0, 0.75), (160, 0.999))


@pytest.mark.parametrize(
    ("size", "sparsity", "k"),
    [(20_000, 0.999, 20), (20_001, 0.999, 21), (5, 0.999, 1), (10**9, 0.999, 10**6)],
)
def test_k_is_not_pushed_up_by_rounding(size, sparsity, k):
    assert values_to_send(size, sparsity) == k


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        (["fc1"], [True, False, False]),
        (["bias", "fc10.*"], [False, True, True]),
        (["body/norm"], [False, False, True]),
        ([re.compile(r"c\d")], [True, True, False]),
        (lambda name: name.endswith("bias"), [False, False, True]),
        (lambda name, value: value == 2, [False, True, False]),
    ],
)
def test_exclude(exclude, expected):
    named = [("fc1.weight", 1), ("fc10.weight", 2), ("body.norm.bias", 3)]
    assert exclusion.excluded(exclude, named) == expected


def test_importing_the_package_loads_no_framework():
    script = (
        "import sys, hvd_dgc; print({'torch', 'tensorflow', 'keras', 'horovod'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"set()\n"
