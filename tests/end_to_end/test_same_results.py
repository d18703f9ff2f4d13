"""The same gradients give the same weights in both frameworks, and on one level or two."""

from pathlib import Path

import numpy as np
import pytest

from hvd_dgc.layout import WORD
from hvd_dgc.native.abi import HEADER_BYTES
from tests.end_to_end.launch import horovodrun

SCRIPT = Path(__file__).with_name("same_gradients.py")


def results_of(framework, folder, *, two_hosts):
    """Two workers' weights and bytes for each method, which must be the same on all ranks."""
    ranks, flags = (4, []) if two_hosts else (2, ["--pairs"])
    output = horovodrun(ranks, SCRIPT, framework, folder, *flags, two_hosts=two_hosts, timeout=200)
    for method, collective in [("sgd", "allgather"), ("split", "split")]:
        assert output.count(f"{method} used {'two-level ' * two_hosts}{collective}") == ranks
    first, *others = (dict(np.load(folder / f"{rank}.npz")) for rank in range(ranks))
    np.testing.assert_equal(others, [first] * len(others))
    return first


def assert_match(actual, expected, methods):
    for method in methods:
        np.testing.assert_allclose(actual[method], expected[method], atol=1e-11, err_msg=method)


@pytest.fixture(scope="module")
def one_level(tmp_path_factory):
    return results_of("torch", tmp_path_factory.mktemp("one"), two_hosts=False)


@pytest.fixture(scope="module")
def two_levels(tmp_path_factory):
    return results_of("torch", tmp_path_factory.mktemp("two"), two_hosts=True)


def test_tensorflow_equals_torch(one_level, tmp_path):
    expected = one_level | {"split bytes": one_level["split bytes"] - WORD}  # less torch's greeting
    assert_match(results_of("tensorflow", tmp_path, two_hosts=False), expected, expected)


def test_tensorflow_equals_torch_on_two_levels(two_levels, tmp_path):
    assert_match(results_of("tensorflow", tmp_path, two_hosts=True), two_levels, two_levels)


def test_each_of_two_hosts_acts_as_one_worker(one_level, two_levels):
    # The split exchange cuts each shard into ranges, and so selects other values.
    assert_match(two_levels, one_level, ["sgd", "lars", "adamw", "lamb"])
    assert two_levels["sgd bytes"] == one_level["sgd bytes"] + HEADER_BYTES
