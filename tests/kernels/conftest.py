"""Runs every kernel test on each back end that this machine can run."""

import subprocess
import threading
from functools import cache
from pathlib import Path

import pytest
import torch

from hvd_dgc import native

ROOT = Path(__file__).parents[2]
BACK_ENDS = [*native.cpu_builds(), "cuda" if torch.cuda.is_available() else "emulated_cuda"]
FLAGS = ("-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing")


@cache
def emulated_cuda(folder):
    # A fortified longjmp refuses to switch stacks.
    options = ("-O1", "-U_FORTIFY_SOURCE", "-I", Path(__file__).with_name("emulator"), "-x", "c++")
    library = folder / "emulated_cuda.so"
    subprocess.run(["c++", *FLAGS, *options, ROOT / "cuda/kernels.cu", "-o", library], check=True)
    emulated, lock = native.Library(library), threading.Lock()
    run = emulated.run

    def run_alone(kernel, call):
        with lock:
            run(kernel, call)

    emulated.run = run_alone
    return emulated


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        given = metafunc.config.getoption("library")
        metafunc.parametrize("device", [given] if given else BACK_ENDS, indirect=True)


@pytest.fixture
def device(request, monkeypatch, tmp_path_factory):
    """Routes the kernels to one back end, and returns the device of its tensors."""
    if request.param == "emulated_cuda":
        library = emulated_cuda(tmp_path_factory.getbasetemp())
    else:
        library = native.Library(
            request.config.getoption("library") or native.path_of(request.param)
        )
    monkeypatch.setattr(native, "library", lambda _: library)
    return "cuda" if request.param == "cuda" else "cpu"
