"""Deep Gradient Compression for Horovod. Importing this module loads no framework."""

from hvd_dgc.compressor import DGC
from hvd_dgc.errors import CheckpointError, ExchangeError
from hvd_dgc.layerwise import LAMB, LARS
from hvd_dgc.strategy import DistributedJobInfo, DistributedStrategy
from hvd_dgc.sync import AsyncSGD, GeoSGD, LocalSGD
from hvd_dgc.version import __version__

__all__ = [
    "DGC",
    "LAMB",
    "LARS",
    "AsyncSGD",
    "CheckpointError",
    "DistributedJobInfo",
    "DistributedStrategy",
    "ExchangeError",
    "GeoSGD",
    "LocalSGD",
    "__version__",
]
