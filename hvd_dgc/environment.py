"""What is installed on this machine, found without loading any framework."""

import json
import os
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_DISTRIBUTIONS = {
    "torch": ("torch",),
    "tensorflow": ("tensorflow", "tensorflow-cpu", "tensorflow-aarch64", "tf-nightly"),
}


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def framework_versions() -> dict[str, str]:
    return {
        framework: version
        for framework, names in _DISTRIBUTIONS.items()
        for name in names
        if (version := installed_version(name))
    }


def horovod_supports(framework: str) -> bool:
    """Whether Horovod was compiled against the installed release of the framework."""
    horovod = find_spec("horovod")
    if not (horovod and horovod.origin):
        return False
    record = Path(horovod.origin).with_name("metadata.json")
    builds = json.loads(record.read_bytes()) if record.exists() else {}
    built_for = builds.get({"torch": "pytorch"}.get(framework, framework))
    installed = framework_versions().get(framework, "")
    return built_for is not None and built_for.split("+")[0] == installed.split("+")[0]


def require_horovod(framework: str) -> None:
    if not horovod_supports(framework):
        raise ImportError(
            f"Horovod is not built for the installed {framework}. Run `hvd-dgc install-horovod`."
        )


def cache_folder(*parts: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hvd-dgc", *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
