"""One object that switches every technique on. It holds no algorithm of its own."""

from hvd_dgc.strategy.job import DistributedJobInfo
from hvd_dgc.strategy.options import DistributedStrategy

__all__ = ["DistributedJobInfo", "DistributedStrategy"]
