"""`horovod.tensorflow.keras` for Keras 3, extended: `import hvd_dgc.keras as hvd`."""

from hvd_dgc.environment import require_horovod

require_horovod("tensorflow")

from horovod.tensorflow import Adasum as Adasum
from horovod.tensorflow.keras import *  # noqa: F403

import hvd_dgc.keras.callbacks
import hvd_dgc.keras.elastic  # noqa: F401 (replaces the name that came from Horovod)
from hvd_dgc.compressor import DGC as DGC
from hvd_dgc.tensorflow.broadcasting import broadcast_variables as broadcast_variables
from hvd_dgc.tensorflow.checkpoints import load_checkpoint as load_checkpoint
from hvd_dgc.tensorflow.checkpoints import save_checkpoint as save_checkpoint
from hvd_dgc.tensorflow.loading import load_model as load_model
from hvd_dgc.tensorflow.strategy import distribute as distribute
from hvd_dgc.tensorflow.wrapping import DistributedOptimizer as DistributedOptimizer
