"""`hvd_dgc.keras.callbacks`, under the name that Horovod's users know."""

from hvd_dgc.keras.callbacks import *  # noqa: F403
