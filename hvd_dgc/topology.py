"""Finds the hosts of a Horovod job, for the two-level exchange. `hvd` is a Horovod front end."""

import os
from functools import cached_property
from importlib.metadata import version
from types import ModuleType
from typing import Any

from hvd_dgc.engine import say_once
from hvd_dgc.exchange import Seat

_DYNAMIC_SETS = "HOROVOD_DYNAMIC_PROCESS_SETS"


class Hosts:
    """Making the process sets is a collective, so it waits until they are first used."""

    def __init__(self, hvd: ModuleType) -> None:
        self._hvd = hvd
        self.seat = Seat(hvd.cross_rank(), hvd.cross_size(), hvd.local_rank(), hvd.local_size())

    @classmethod
    def find(cls, hvd: ModuleType, process_set: Any, hierarchical: bool | str) -> "Hosts | None":
        """The hosts, if the option asks for two levels and the job has two."""
        if not hierarchical or hvd.size() in (hvd.local_size(), hvd.cross_size()):
            return None
        obstacles = {
            "it needs the Horovod of `hvd-dgc install-horovod`": "+dgc" not in version("horovod"),
            "it needs the global process set": process_set.process_set_id != 0,
            "an elastic job loses its process sets at each reset": is_elastic(),
            "the hosts have different numbers of ranks": not hvd.mpi_ops.is_homogeneous(),
            f"{_DYNAMIC_SETS}=1 must be set before hvd.init()": os.environ.get(_DYNAMIC_SETS)
            != "1",
        }
        return cls(hvd) if two_levels_work(obstacles, hierarchical) else None

    def own(self) -> Any:
        """The process set of this rank's host."""
        return self._sets[self.seat.worker]

    def across(self) -> Any:
        """The process set of the ranks that have this one's shard."""
        return self._sets[self.seat.workers + self.seat.shard]

    @cached_property
    def _sets(self) -> list[Any]:
        host_of = self._hvd.allgather_object(self.seat.worker, name="dgc_hosts")
        hosts = [[r for r, h in enumerate(host_of) if h == host] for host in sorted(set(host_of))]
        return [self._process_set(list(ranks)) for ranks in (*hosts, *zip(*hosts, strict=True))]

    def _process_set(self, ranks: list[int]) -> Any:
        """Horovod refuses a second set of the same ranks, so take the first if there is one."""
        process_set = self._hvd.ProcessSet(ranks)
        existing = self._hvd.mpi_ops._basics._get_process_set_ids_and_ranks()
        process_set.process_set_id = next((i for i, r in existing.items() if r == ranks), None)
        return (
            self._hvd.add_process_set(ranks) if process_set.process_set_id is None else process_set
        )


def two_levels_work(obstacles: dict[str, bool], hierarchical: bool | str) -> bool:
    """`obstacles` says of each reason against them whether it holds."""
    reason = next((reason for reason, holds in obstacles.items() if holds), None)
    if reason and hierarchical != "auto":
        raise ValueError(f"hierarchical=True cannot work here: {reason}.")
    if reason:
        say_once(f"DGC treats ranks on one host as separate workers: {reason}.")
    return reason is None


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC") == "1"
