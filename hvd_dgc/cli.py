"""The `hvd-dgc` command."""

import argparse
import platform
import shutil
from collections.abc import Sequence
from pathlib import Path

from hvd_dgc import bench, horovod_build, native
from hvd_dgc.environment import framework_versions, horovod_supports, installed_version
from hvd_dgc.errors import BuildError
from hvd_dgc.horovod_build.recipe import Recipe
from hvd_dgc.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hvd-dgc")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    install = commands.add_parser("install-horovod", help="build Horovod and install it")
    for library in ("NCCL", "MPI"):
        install.add_argument(
            f"--{library.lower()}",
            action=argparse.BooleanOptionalAction,
            help=f"build with {library}; by default, if it is present",
        )
    install.add_argument(
        "--wheel-dir", type=Path, help="write the wheel here for other hosts, and do not install it"
    )
    install.set_defaults(run=_install_horovod)
    commands.add_parser("check", help="show what is installed and missing").set_defaults(run=_check)
    bench.add_arguments(
        commands.add_parser("bench", help="time dense training and DGC; run it under horovodrun")
    )

    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except BuildError as error:
        parser.exit(1, f"{error}\n")


def _install_horovod(arguments: argparse.Namespace) -> int:
    recipe = Recipe.detect(mpi=arguments.mpi, nccl=arguments.nccl)
    if arguments.wheel_dir:
        arguments.wheel_dir.mkdir(parents=True, exist_ok=True)
        print("Wrote", shutil.copy(horovod_build.wheel(recipe), arguments.wheel_dir))
    else:
        horovod_build.install(recipe)
    return 0


def _check(_: argparse.Namespace) -> int:
    """Exits with 1 if something that training needs is missing."""
    frameworks = framework_versions()
    facts = {"hvd-dgc": __version__, "Python": platform.python_version()}
    facts |= {name: frameworks.get(name, "not installed") for name in ("torch", "tensorflow")}
    facts["Horovod"] = installed_version("horovod") or "not installed"
    for device in ("cpu", "cuda"):
        try:
            facts[f"{device.upper()} kernels"] = native.library(device).path.name
        except (ImportError, OSError, RuntimeError) as error:
            facts[f"{device.upper()} kernels"] = str(error)

    missing = [] if frameworks else ["a framework: install torch or TensorFlow"]
    missing += [
        f"Horovod for {name} {version}: run `hvd-dgc install-horovod`"
        for name, version in frameworks.items()
        if not horovod_supports(name)
    ]
    for subject, fact in [*facts.items(), *(("Missing", what) for what in missing or ["nothing"])]:
        print(f"{subject:14}{fact}")
    return 1 if missing else 0
