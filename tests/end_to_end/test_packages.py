import os
import shutil
import sys
import zipfile

import pytest

from tests.end_to_end.launch import ROOT, horovodrun, run
from tests.end_to_end.test_docs import EXAMPLES


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, so that building leaves nothing in it."""
    ignored = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("copy") / "source", ignore=ignored)


def test_a_wheel_from_the_source_package_trains_in_both_frameworks(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_BUILD_CUDA_CC_LIST", "90")
    run([sys.executable, "-m", "build", "--outdir", tmp_path, source], timeout=500)
    (wheel,) = tmp_path.glob("hvd_dgc-*-py3-none-linux_*.whl")
    assert "hvd_dgc/py.typed" in zipfile.ZipFile(wheel).namelist()
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel])

    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    for page in ("guide", "keras"):
        script = tmp_path / f"train_{page}.py"
        script.write_text(f"{EXAMPLES[page]}\nprint(hvd.__file__)")
        assert horovodrun(2, script).count(os.environ["PYTHONPATH"] + "/hvd_dgc/") >= 2


def test_a_missing_compiler_is_named(source, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    output = run([sys.executable, "-m", "build", "--wheel", source], succeeds=False)
    assert "needs a C++17 compiler, and `no-such-compiler` is not on PATH" in output
