import os
import shutil
import subprocess
import sys

import pytest
import torch

from hvd_dgc import native
from hvd_dgc.native.abi import Settings
from tests.kernels.cluster import Cluster, noise
from tests.kernels.conftest import FLAGS, ROOT, emulated_cuda


def test_number_of_launches_does_not_depend_on_the_number_of_tensors(monkeypatch, tmp_path_factory):
    library = emulated_cuda(tmp_path_factory.getbasetemp())
    monkeypatch.setattr(native, "library", lambda _: library)

    def launches(pairs):
        weights = [torch.zeros(size) for size in (200, 5) * pairs]
        before = library.functions.emulated_launches()
        cluster = Cluster(weights, "cpu", min_size=100, quantize=True)
        cluster.step([[noise(0, len(w)) for w in weights]], Settings(lr=1), 0.99)
        return library.functions.emulated_launches() - before

    assert launches(1) == launches(20) == 17


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_has_built_the_gpu_library():
    assert native.library("cuda").functions.dgc_explain(0) == b"no error"


def test_missing_gpu_library_says_how_to_build_it(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "FOLDER", tmp_path)
    with pytest.raises(RuntimeError, match="Put nvcc on PATH"):
        native.library.__wrapped__("cuda")


def test_cpu_kernels_under_address_sanitizer(tmp_path):
    source, library = ROOT / "hvd_dgc/native/cpu/kernels.cc", tmp_path / "libdgc_sanitized.so"
    options = ("-O1", "-fopenmp", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    subprocess.run(["c++", *FLAGS, *options, source, "-o", library], check=True)
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    env = {"LD_PRELOAD": ":".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    files = [ROOT / "tests/kernels" / f"test_{name}.py" for name in ("wire", "selection", "split")]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-s", "--library", library, *files]
    subprocess.run(command, cwd=ROOT, env=os.environ | env, check=True, timeout=500)
