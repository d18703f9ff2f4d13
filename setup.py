"""Builds the kernel libraries with CMake. The metadata is in pyproject.toml."""

import os
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class BuildKernels(build_ext):
    def run(self) -> None:
        compiler = os.environ.get("CXX", "c++").split()[0]
        if not shutil.which(compiler):
            raise SystemExit(f"hvd-dgc needs a C++17 compiler, and `{compiler}` is not on PATH.")
        package_root = ROOT if self.inplace else Path(self.build_lib).resolve()
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package_root / 'hvd_dgc' / 'native'}",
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
