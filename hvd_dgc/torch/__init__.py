"""`horovod.torch`, extended: `import hvd_dgc.torch as hvd`."""

from hvd_dgc.environment import require_horovod

require_horovod("torch")

from horovod.torch import *  # noqa: F403

import hvd_dgc.torch.elastic  # noqa: F401 (replaces the name that came from Horovod)
from hvd_dgc.compressor import DGC as DGC
from hvd_dgc.torch.checkpoints import load_checkpoint as load_checkpoint
from hvd_dgc.torch.checkpoints import save_checkpoint as save_checkpoint
from hvd_dgc.torch.collectives import allreduce as allreduce
from hvd_dgc.torch.collectives import broadcast_optimizer_state as broadcast_optimizer_state
from hvd_dgc.torch.collectives import broadcast_parameters as broadcast_parameters
from hvd_dgc.torch.strategy import distribute as distribute
from hvd_dgc.torch.wrapping import DistributedOptimizer as DistributedOptimizer
