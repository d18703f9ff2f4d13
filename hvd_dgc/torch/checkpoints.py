"""`save_checkpoint` and `load_checkpoint`."""

from os import PathLike

from torch import nn
from torch.optim import Optimizer

from hvd_dgc._torch import checkpoints
from hvd_dgc.torch.communicator import TorchCourier


def save_checkpoint(path: str | PathLike[str], model: nn.Module, optimizer: Optimizer) -> None:
    """Saves every rank's model and optimizer to one file on rank 0. Call it on all ranks."""
    checkpoints.save(path, model, optimizer, TorchCourier())


def load_checkpoint(path: str | PathLike[str], model: nn.Module, optimizer: Optimizer) -> None:
    """Loads what `save_checkpoint` wrote, at any number of ranks. Call it on all ranks."""
    checkpoints.load(path, model, optimizer, TorchCourier())
