"""Builds and installs Horovod, whose last release no longer installs with pip."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from hvd_dgc.environment import cache_folder, installed_version
from hvd_dgc.errors import BuildError
from hvd_dgc.horovod_build.edits import EDITS
from hvd_dgc.horovod_build.recipe import SHA256, VERSION, Recipe

# Horovod's build files predate setuptools 80 and CMake 4. These go into a temporary folder.
_BUILD_TOOLS = ("setuptools<80", "wheel", "cmake<4")
_SETUP_REQUIRES = ("cloudpickle", "psutil", "pyyaml", "packaging", "cffi")


def install(recipe: Recipe) -> None:
    """Installs the recipe's Horovod into this environment, unless it is there already."""
    if installed_version("horovod") != f"{VERSION}+{recipe.label}":
        _pip("Installing Horovod", "install", wheel(recipe))
    print(f"Horovod {VERSION} is installed for {recipe}.")


def wheel(recipe: Recipe) -> Path:
    """The recipe's wheel in the cache, built first if it is missing."""
    folder = cache_folder("horovod", recipe.label)
    with FileLock(folder / "lock"):
        if not any(folder.glob("*.whl")):
            with tempfile.TemporaryDirectory(dir=folder) as work:
                built = _build(recipe, Path(work))
                built.rename(folder / built.name)
    return next(folder.glob("*.whl"))


def _build(recipe: Recipe, work: Path) -> Path:
    for program in (os.environ.get("CXX", "c++").split()[0], "make"):
        if not shutil.which(program):
            raise BuildError(f"Building Horovod needs `{program}`, which is not on PATH.")
    print(f"Building Horovod {VERSION} for {recipe}. This takes a few minutes, once.")

    tools = work / "tools"
    _pip("Fetching build tools", "install", "--target", tools, *_BUILD_TOOLS, *_SETUP_REQUIRES)
    env = {
        "MAKEFLAGS": f"-j{min(len(os.sched_getaffinity(0)), 16)}",
        **os.environ,
        "HOROVOD_CMAKE": str(tools / "cmake/data/bin/cmake"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tools), os.environ.get("PYTHONPATH")])),
    }
    source = _fetch(work, env)
    for edit in EDITS:
        edit.apply(source)
    options = ("--verbose", "--no-deps", "--no-build-isolation", "--wheel-dir", work)
    _pip("Compiling Horovod", "wheel", *options, source, env=env | recipe.variables(work))
    return next(work.glob("horovod-*.whl"))


def _fetch(work: Path, env: Mapping[str, str]) -> Path:
    # Given the hash this way, pip checks it before it runs any of the package's code.
    requirement = work / "requirements.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ("--no-deps", "--no-build-isolation", "--no-binary", "horovod", "--dest", work)
    _pip("Fetching Horovod", "download", *options, "--requirement", requirement, env=env)
    with tarfile.open(work / f"horovod-{VERSION}.tar.gz") as archive:
        archive.extractall(work, filter="data")
    return work / f"horovod-{VERSION}"


def _pip(task: str, *arguments: str | Path, env: Mapping[str, str] | None = None) -> None:
    """Runs pip behind a progress bar that follows make's percentages."""
    command = [sys.executable, "-m", "pip", *arguments]
    output = []
    with (
        tqdm(desc=task, total=100, bar_format="{desc:22}{percentage:3.0f}% {elapsed}") as bar,
        subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as pip,
    ):
        for line in pip.stdout or ():
            output.append(line)
            if progress := re.match(r"\s*\[\s*(\d+)%\]", line):
                bar.update(max(int(progress[1]) - bar.n, 0))
        if pip.wait() == 0:
            bar.update(100 - bar.n)
            return
    log = cache_folder("horovod") / "failed.log"
    log.write_text("".join(output), encoding="utf-8")
    raise BuildError(f"{''.join(output[-20:])}\n{task} failed. The whole output is in {log}.")
