"""The optimizer that `sync=...` gives."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvd_dgc._torch import checkpoints
from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.delegating import Delegating, note_step
from hvd_dgc._torch.names import checked_names, parameters_of
from hvd_dgc._torch.replica import TorchReplica
from hvd_dgc._torch.state_dicts import SYNC_KEY, StateDict
from hvd_dgc.courier import Courier
from hvd_dgc.options import Options
from hvd_dgc.sync import AsyncSGD, Sync, cadence_for
from hvd_dgc.sync.roles import Roles


class SyncOptimizer(Roles, Delegating):
    """Wraps any optimizer. Gradients stay on their rank, so they can be clipped as usual."""

    # GradScaler then calls `step` after an overflow too, and this rank stays in time with the rest.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        sync: Sync,
        dgc: Options | None,
        courier: Courier,
        communicator: TorchCommunicator,
        named_parameters: Iterable[tuple[str, Tensor]] | None,
    ) -> None:
        if hasattr(optimizer, "worker_num"):
            raise TypeError("This optimizer is distributed already.")
        super().__init__(optimizer)
        names = checked_names(optimizer, named_parameters, dgc.exclude if dgc else None)

        def attend_checkpoint(path: str, saving: bool) -> None:
            (checkpoints.save if saving else checkpoints.load)(path, None, self, courier)

        replica = TorchReplica(optimizer, names, communicator, attend_checkpoint)
        self.cadence = cadence_for(sync, dgc, replica, courier)
        self._communicator = communicator
        self._loss: Any = None

    def record_loss(self, loss: Tensor | float) -> None:
        """For an adaptive period. A closure's result is recorded by itself."""
        self._loss = loss.detach() if isinstance(loss, Tensor) else loss

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.cadence.before_step()
        loss = None
        skipped = self._unscale()
        if isinstance(self.cadence.sync, AsyncSGD):  # the servers run the optimizer
            with torch.enable_grad():
                loss = closure() if closure else None
        elif not skipped:
            loss = self._wrapped.step(closure) if closure else self._wrapped.step()
        note_step(self)
        if loss is not None:
            self.record_loss(loss)
        self.cadence.after_step(
            lambda: None if self._loss is None else float(self._loss), skipped=skipped
        )
        return loss

    def synchronize(self) -> None:
        """Horovod's idiom for clipping. There is no allreduce to wait for."""

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        yield

    def state_dict(self) -> StateDict:
        ours = {name: torch.tensor(array) for name, array in self.cadence.state().items()}
        return {**super().state_dict(), SYNC_KEY: ours}

    def load_state_dict(self, state_dict: StateDict) -> None:
        if SYNC_KEY in state_dict:
            self.cadence.load_state(
                {name: x.cpu().numpy() for name, x in state_dict[SYNC_KEY].items()}
            )
        super().load_state_dict(
            {key: value for key, value in state_dict.items() if key != SYNC_KEY}
        )

    def broadcast_state(self, root_rank: int) -> None:
        """Gives all ranks the root's settings and optimizer state, but no residual."""
        received = self._communicator.broadcast_state(self._wrapped.state_dict(), root_rank)
        if received is not None:
            self._wrapped.load_state_dict(received)
        self.cadence.restart()

    def _unscale(self) -> bool:
        """Does the part that GradScaler has left to us. Returns whether there was an overflow."""
        overflow, scale = vars(self).get("found_inf"), vars(self).get("grad_scale")
        if scale is not None:
            for parameter in parameters_of(self):
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device).squeeze())
        return bool(overflow)
