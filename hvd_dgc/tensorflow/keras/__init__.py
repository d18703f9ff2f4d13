"""`hvd_dgc.keras`, under the name that Horovod's users know."""

from hvd_dgc.keras import *  # noqa: F403
