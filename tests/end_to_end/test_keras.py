import re
from pathlib import Path

import numpy as np

from tests.end_to_end.launch import horovodrun, pytest_on_ranks


def test_two_ranks():
    pytest_on_ranks(2, "ranks_keras.py", timeout=550)


def test_same_gradients_give_the_same_weights_as_in_torch(tmp_path):
    for framework in ("torch", "tensorflow"):
        horovodrun(
            2, Path(__file__).with_name("same_gradients.py"), framework, tmp_path / framework
        )
    ours, theirs = (np.load(tmp_path / f"{name}.npz") for name in ("torch", "tensorflow"))
    for method in ours:
        np.testing.assert_allclose(ours[method], theirs[method], atol=1e-12, rtol=0)


def test_example():
    output = horovodrun(2, "examples/keras_mnist.py", "--epochs", 20)
    assert min(float(re.search(rf"{name} +([\d.]+)%", output)[1]) for name in ("dense", "DGC")) > 96
    assert "At 99.9% sparsity" in output
