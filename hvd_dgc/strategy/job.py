"""`DistributedJobInfo`."""

from dataclasses import dataclass, fields
from typing import Any

from hvd_dgc.strategy import files
from hvd_dgc.strategy.options import DistributedStrategy

FORMAT = "hvd-dgc job"


@dataclass(frozen=True)
class DistributedJobInfo:
    """What is needed to debug or repeat a run. `hvd.distribute` puts it at `optimizer.job_info`."""

    workers: list[dict[str, Any]]  # each has a rank and a host
    servers: list[dict[str, Any]]
    versions: dict[str, str]
    optimizer: str  # as it was given
    strategy: DistributedStrategy  # with the choice of `auto`, and names in place of modules
    auto_report: str | None
    model_before: str
    model_after: str

    def save(self, path: files.File) -> None:
        files.write(path, FORMAT, vars(self) | {"strategy": self.strategy.to_dict()})

    @classmethod
    def load(cls, path: files.File) -> "DistributedJobInfo":
        content = files.read(path, FORMAT)
        if odd := sorted(content.keys() ^ {field.name for field in fields(cls)}):
            raise ValueError(f"{path} has missing or unknown entries: {', '.join(odd)}.")
        try:
            return cls(strategy=DistributedStrategy(**content.pop("strategy")), **content)
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None
