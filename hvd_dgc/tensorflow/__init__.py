"""`horovod.tensorflow`, extended: `import hvd_dgc.tensorflow as hvd`."""

from hvd_dgc.environment import require_horovod

require_horovod("tensorflow")

from horovod.tensorflow import *  # noqa: F403

globals().pop("keras", None)  # Horovod's subpackage, if it is loaded, would hide ours

import hvd_dgc.tensorflow.elastic  # noqa: F401 (replaces the name that came from Horovod)
from hvd_dgc.compressor import DGC as DGC
from hvd_dgc.tensorflow.broadcasting import broadcast_variables as broadcast_variables
from hvd_dgc.tensorflow.checkpoints import load_checkpoint as load_checkpoint
from hvd_dgc.tensorflow.checkpoints import save_checkpoint as save_checkpoint
from hvd_dgc.tensorflow.loops import DistributedGradientTape as DistributedGradientTape
from hvd_dgc.tensorflow.loops import DistributedOptimizer as DistributedOptimizer
from hvd_dgc.tensorflow.strategy import distribute as distribute
