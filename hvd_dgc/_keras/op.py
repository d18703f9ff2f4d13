"""Compiles and loads the TensorFlow op."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf
from filelock import FileLock

from hvd_dgc import native
from hvd_dgc.environment import cache_folder
from hvd_dgc.errors import BuildError

_SOURCE = native.FOLDER / "tensorflow_op.cc"
_FUNCTIONS = ("dgc_scratch_bytes", "dgc_compress", "dgc_apply", "dgc_explain")


@cache
def kernel_op() -> Any:
    devices = ["cpu", "cuda"] if native.path_of("cuda").exists() else ["cpu"]
    path = str(compiled(with_cuda="cuda" in devices))
    module = tf.load_op_library(path)
    for index, device in enumerate(devices):
        functions = [getattr(native.library(device).functions, name) for name in _FUNCTIONS]
        addresses = [ctypes.cast(function, ctypes.c_void_p) for function in functions]
        ctypes.CDLL(path).dgc_bind(index, (ctypes.c_void_p * len(addresses))(*addresses))
    return module.hvd_dgc_kernel


def compiled(*, with_cuda: bool) -> Path:
    """The op for this TensorFlow. Of the processes that start together, one compiles it."""
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    flags += ["-O1", "-shared", "-fPIC", "-DNDEBUG", "-w", *["-DDGC_WITH_CUDA"] * with_cuda]
    inputs = (
        tf.__git_version__,
        flags,
        _SOURCE.read_bytes(),
        (native.FOLDER / "api.h").read_bytes(),
    )
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    library = cache_folder("tensorflow") / f"op-{tf.__version__}-{digest}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _compile(flags, unfinished := library.with_suffix(".part"))
            unfinished.rename(library)
    return library


def _compile(flags: list[str], output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    try:
        subprocess.run([*compiler, _SOURCE, *flags, "-o", output], check=True, capture_output=True)
    except FileNotFoundError:
        raise BuildError(
            f"The TensorFlow op needs a C++ compiler, and `{compiler[0]}` is not on PATH."
        ) from None
    except subprocess.CalledProcessError as error:
        details = error.stderr.decode(errors="replace")[:4000]
        raise BuildError(
            f"The op does not compile against TensorFlow {tf.__version__}:\n{details}"
        ) from None
