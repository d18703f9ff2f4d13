"""Training in which ranks do not meet at every step: local SGD and parameter servers.

It works on NumPy arrays in host memory. A front end supplies a `Replica` and a `Courier`.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from hvd_dgc.courier import Courier
from hvd_dgc.options import Options
from hvd_dgc.sync.asynchronous import Asynchronous
from hvd_dgc.sync.cadence import Cadence
from hvd_dgc.sync.geo import Geo
from hvd_dgc.sync.local import Local
from hvd_dgc.sync.options import AsyncSGD, GeoSGD, LocalSGD, Sync
from hvd_dgc.sync.replica import Replica

__all__ = ["AsyncSGD", "Cadence", "GeoSGD", "LocalSGD", "Sync", "cadence_for", "check_arguments"]


def cadence_for(
    sync: Sync, dgc: Options | None, replica: Replica, courier: Courier
) -> Cadence[Any]:
    if dgc and dgc.clip_norm:
        raise ValueError("With sync, DGC sees no gradient for clip_norm. Clip before the step.")
    if dgc and dgc.hierarchical is True:
        raise ValueError("hierarchical=True does not work with sync.")
    match sync:
        case LocalSGD():
            return Local(sync, dgc, replica, courier)
        case GeoSGD():
            return Geo(sync, dgc, replica, courier)
        case AsyncSGD() if dgc is None:
            return Asynchronous(sync, dgc, replica, courier)
        case AsyncSGD():
            raise ValueError("DGC does not work with AsyncSGD. Use GeoSGD to compress pushes.")
    raise TypeError(f"sync must be a LocalSGD(...), GeoSGD(...) or AsyncSGD(...), not {sync!r}")


def check_arguments(hvd: ModuleType, given: Mapping[str, Any]) -> None:
    """Refuses the arguments of `DistributedOptimizer` that are about its allreduce of gradients."""
    defaults = {
        "op": hvd.Average,
        "gradient_predivide_factor": 1.0,
        "process_set": hvd.global_process_set,
        "num_groups": 0,
        "groups": None,
        "sparse_as_dense": False,
        "device_dense": "",
        "device_sparse": "",
    }
    for name, default in defaults.items():
        if given.get(name, default) != default:
            raise ValueError(f"{name} does not apply with sync, which averages no gradients.")
    if not (
        given["compression"] is hvd.Compression.none or isinstance(given["compression"], Options)
    ):
        raise ValueError("With sync, compression must be DGC(...) or none.")
