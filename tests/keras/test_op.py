import sys
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvd_dgc import LARS
from hvd_dgc._keras import op
from hvd_dgc.errors import BuildError


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Counts the runs of a slow compiler that writes its output in two parts."""
    compiler = tmp_path / "compiler.py"
    compiler.write_text(
        "import pathlib, sys, time\n"
        "pathlib.Path(sys.argv[0]).with_name('runs').open('a').write('x')\n"
        "with open(sys.argv[-1], 'w', 1) as out:\n"
        "    print('half', file=out); time.sleep(0.3); print('whole', file=out)"
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", f"{sys.executable} {compiler}")
    return lambda: len((tmp_path / "runs").read_text())


def test_eight_starts_compile_once_and_an_upgrade_again(compilations, monkeypatch):
    def start(rank):
        time.sleep(0.05 * rank)
        return op.compiled(with_cuda=False).read_text()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(start, range(8))) == {"half\nwhole\n"}
    assert compilations() == 1
    monkeypatch.setattr(tf, "__version__", "99.0")
    start(0)
    assert compilations() == 2


def test_missing_compiler_is_named(compilations, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match="no-such-compiler"):
        op.compiled(with_cuda=False)


def test_earlier_read_of_a_variable_keeps_its_value():
    variable = tf.Variable([1.0, 2.0])
    before = variable.read_value()
    LARS(keras.optimizers.SGD(1.0)).apply([tf.ones(2)], [variable])
    assert (before.numpy().tolist(), variable.numpy().tolist()) == ([1, 2], [0, 1])


def test_gradient_of_another_size_never_reaches_a_kernel():
    with pytest.raises(tf.errors.InvalidArgumentError, match="differs in size"):
        LARS(keras.optimizers.SGD(1.0)).apply([np.ones(2, np.float32)], [tf.Variable(tf.ones(300))])
