"""The same gradients give the same weights in both frameworks, and on one level or two."""

from pathlib import Path

import numpy as np
import pytest

from tests.end_to_end.launch import horovodrun

SCRIPT = Path(__file__).with_name("same_gradients.py")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    horovodrun(2, SCRIPT, "torch", folder / "rank", "--pairs")
    return np.load(folder / "rank0.npz")


def assert_all_ranks_match(folder, ranks, expected):
    results = [np.load(folder / f"rank{rank}.npz") for rank in range(ranks)]
    for method in expected:
        np.testing.assert_allclose(results[0][method], expected[method], atol=1e-11, err_msg=method)
        assert all(np.array_equal(result[method], results[0][method]) for result in results)


def test_tensorflow_equals_torch(expected, tmp_path):
    assert "split used split" in horovodrun(2, SCRIPT, "tensorflow", tmp_path / "rank", "--pairs")
    assert_all_ranks_match(tmp_path, 2, expected)


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_each_of_two_hosts_acts_as_one_worker(framework, expected, tmp_path):
    output = horovodrun(4, SCRIPT, framework, tmp_path / "rank", two_hosts=True, timeout=200)
    assert output.count("sgd used two-level allgather") == 4
    assert_all_ranks_match(tmp_path, 4, expected)
