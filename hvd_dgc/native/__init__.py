"""Loads the kernel libraries. They link no framework, so one build serves every version."""

import ctypes
from functools import cache
from pathlib import Path

from hvd_dgc.errors import ExchangeError, MalformedPayloadError
from hvd_dgc.native.abi import Call, Status

FOLDER = Path(__file__).parent
CPU_BUILDS = ("generic", "avx2", "avx512")

_ERRORS = {Status.MALFORMED: MalformedPayloadError, Status.DEVICE_ERROR: RuntimeError}


class Library:
    """One back end of api.h."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.functions = ctypes.CDLL(str(self.path))
        self.functions.dgc_scratch_bytes.argtypes = [ctypes.c_void_p]
        self.functions.dgc_scratch_bytes.restype = ctypes.c_int64
        self.functions.dgc_explain.restype = ctypes.c_char_p

    def scratch_bytes(self, layout_address: int) -> int:
        return int(self.functions.dgc_scratch_bytes(layout_address))

    def run(self, kernel: str, call: Call) -> None:
        self.check(getattr(self.functions, f"dgc_{kernel}")(ctypes.byref(call)))

    def check(self, status: int) -> None:
        if status:
            kind = _ERRORS.get(Status(status), ExchangeError)
            raise kind(self.functions.dgc_explain(status).decode())


def path_of(build: str) -> Path:
    return FOLDER / f"libdgc_{build}.so"


def cpu_builds() -> tuple[str, ...]:
    """The builds that this processor can run, the fastest last."""
    if not path_of("generic").exists():
        raise ImportError("hvd-dgc's kernels are not built. Install the package with pip.")
    return CPU_BUILDS[: Library(path_of("generic")).functions.dgc_cpu_level() + 1]


@cache
def library(device: str) -> Library:
    """The back end for tensors on this kind of device."""
    if device == "cpu":
        return Library(path_of(cpu_builds()[-1]))
    if device != "cuda":
        raise ValueError(f"hvd-dgc has kernels for cpu and cuda tensors, not for {device}.")
    if not path_of("cuda").exists():
        raise RuntimeError(
            "hvd-dgc was built without its CUDA kernels. Put nvcc on PATH or set "
            "HOROVOD_CUDA_HOME, then install it again with `pip install --no-cache-dir`."
        )
    return Library(path_of("cuda"))
