"""`horovod.tensorflow.keras.elastic`, with a state for Keras 3."""

from horovod.tensorflow.keras.elastic import CommitStateCallback as CommitStateCallback
from horovod.tensorflow.keras.elastic import UpdateBatchStateCallback as UpdateBatchStateCallback
from horovod.tensorflow.keras.elastic import UpdateEpochStateCallback as UpdateEpochStateCallback

from hvd_dgc.tensorflow.elastic import TensorFlowKerasState
from hvd_dgc.tensorflow.elastic import run as run

KerasState = TensorFlowKerasState
