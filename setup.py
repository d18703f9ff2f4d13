"""Builds the kernel libraries with CMake. The metadata is in pyproject.toml."""

import os
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


# Turing to Blackwell. The oldest also gets PTX, which the driver compiles for any other GPU.
ARCHITECTURES = ("75", "80", "86", "90", "100", "120")


def cuda_options() -> list[str]:
    """Builds the CUDA kernels whenever there is an nvcc."""
    if home := os.environ.get("HOROVOD_CUDA_HOME"):
        nvcc = shutil.which("nvcc", path=Path(home, "bin"))
        if not nvcc:
            raise SystemExit(f"HOROVOD_CUDA_HOME is {home}, which has no bin/nvcc.")
    elif not (nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")):
        return []
    if asked := os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST"):
        wanted = asked.split(",")
    else:
        known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
        wanted = [number for number in ARCHITECTURES if f"sm_{number}" in known]
    targets = [f"{number}-real" for number in wanted] + [f"{wanted[0]}-virtual"]
    return [f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(targets)}"]


class BuildKernels(build_ext):
    def run(self) -> None:
        compiler = os.environ.get("CXX", "c++").split()[0]
        if not shutil.which(compiler):
            raise SystemExit(f"hvd-dgc needs a C++17 compiler, and `{compiler}` is not on PATH.")
        package_root = ROOT if self.inplace else Path(self.build_lib).resolve()
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package_root / 'hvd_dgc' / 'native'}",
            *cuda_options(),
        ]
        jobs = str(len(os.sched_getaffinity(0)))
        subprocess.run(
            ["cmake", "--fresh", "-S", ROOT, "-B", self.build_temp, *options], check=True
        )
        subprocess.run(["cmake", "--build", self.build_temp, "--parallel", jobs], check=True)

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class AnyPythonWheel(bdist_wheel):
    """The libraries are loaded with ctypes, so they depend on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("hvd_dgc.native.kernels", sources=[])],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
