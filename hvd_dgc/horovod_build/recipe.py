"""What to build Horovod for: the frameworks and communication libraries of this machine."""

import hashlib
import os
import platform
import shutil
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from hvd_dgc.environment import framework_versions
from hvd_dgc.errors import BuildError
from hvd_dgc.horovod_build.edits import EDITS

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"


@dataclass(frozen=True)
class Nccl:
    cuda_home: Path
    header: Path
    library: Path


@dataclass(frozen=True)
class Recipe:
    frameworks: dict[str, str]
    mpi: bool
    nccl: Nccl | None

    @classmethod
    def detect(cls, *, mpi: bool | None = None, nccl: bool | None = None) -> "Recipe":
        """True demands a library, False leaves it out, and None takes it if it is present."""
        frameworks = framework_versions()
        if not frameworks:
            raise BuildError("Install torch or TensorFlow first: Horovod is compiled against them.")
        has_mpi = mpi is not False and shutil.which("mpicxx") is not None
        if mpi and not has_mpi:
            raise BuildError("--mpi needs mpicxx on PATH.")
        found_nccl = None if nccl is False else _find_nccl()
        if nccl and not found_nccl:
            raise BuildError(
                "--nccl needs nvcc (on PATH or under HOROVOD_CUDA_HOME), and nccl.h and "
                "libnccl.so.2 (under HOROVOD_NCCL_HOME, from pip, or in /usr)."
            )
        return cls(frameworks, has_mpi, found_nccl)

    def __str__(self) -> str:
        parts = [f"{name} {version}" for name, version in self.frameworks.items()]
        return ", ".join([*parts, "Gloo"] + ["MPI"] * self.mpi + ["NCCL"] * bool(self.nccl))

    @property
    def label(self) -> str:
        """The wheel's local version. It changes whenever a new build is needed."""
        machine = (sysconfig.get_config_var("SOABI"), platform.libc_ver())
        gpus = os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST")
        return "dgc" + hashlib.sha256(repr((self, EDITS, machine, gpus)).encode()).hexdigest()[:10]

    def variables(self, work: Path) -> dict[str, str]:
        """The environment for Horovod's setup.py. May put links into the folder `work`."""
        parts = {
            "PYTORCH": "torch" in self.frameworks,
            "TENSORFLOW": "tensorflow" in self.frameworks,
            "MXNET": False,
            "MPI": self.mpi,
            "GLOO": True,
        }
        variables = {f"HOROVOD_{'WITH' if on else 'WITHOUT'}_{p}": "1" for p, on in parts.items()}
        variables["HOROVOD_LOCAL_VERSION"] = self.label
        if self.nccl:
            # The linker wants the unversioned name, which pip's NCCL lacks.
            (work / "libnccl.so").symlink_to(self.nccl.library)
            variables |= {
                "CUDA_HOME": str(self.nccl.cuda_home),
                "HOROVOD_CUDA_HOME": str(self.nccl.cuda_home),
                "HOROVOD_GPU_OPERATIONS": "NCCL",
                "HOROVOD_NCCL_INCLUDE": str(self.nccl.header.parent),
                "HOROVOD_NCCL_LIB": str(work),
                "HOROVOD_NCCL_LINK": "SHARED",
                "HOROVOD_WITHOUT_NVTX": "1",
            }
        return variables


def _find_nccl() -> Nccl | None:
    toolkits = [os.environ.get("HOROVOD_CUDA_HOME"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    if nvcc := shutil.which("nvcc"):
        toolkits.append(str(Path(nvcc).resolve().parents[1]))
    cuda_home = next((Path(t) for t in toolkits if t and Path(t, "bin/nvcc").exists()), None)
    if cuda_home is None:
        return None

    homes = [Path(home)] if (home := os.environ.get("HOROVOD_NCCL_HOME")) else []
    if nvidia := find_spec("nvidia"):
        homes += [Path(folder, "nccl") for folder in nvidia.submodule_search_locations or ()]
    for folder in (*homes, cuda_home, Path("/usr")):
        header = folder / "include/nccl.h"
        libraries = [*folder.glob("lib*/libnccl.so.2"), *folder.glob("lib/*/libnccl.so.2")]
        if header.exists() and libraries:
            return Nccl(cuda_home, header, libraries[0])
    return None
