import re

from tests.end_to_end.launch import horovodrun, pytest_on_ranks


def test_two_ranks():
    pytest_on_ranks(2, "ranks_keras.py", timeout=550)


def test_example():
    output = horovodrun(2, "examples/keras_mnist.py", "--epochs", 20)
    assert min(float(re.search(rf"{name} +([\d.]+)%", output)[1]) for name in ("dense", "DGC")) > 96
    assert "At 99.9% sparsity" in output
