"""The optimizer that `hvd.distribute` gives."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.delegating import Delegating, note_step
from hvd_dgc._torch.distributed import DGCOptimizer
from hvd_dgc._torch.names import parameters_of, trainable_parameters_of
from hvd_dgc._torch.state_dicts import STRATEGY_KEY, StateDict
from hvd_dgc._torch.tensors import dense_gradient, laid_out_like
from hvd_dgc.state import FORMAT_VERSION, check_version
from hvd_dgc.strategy import DistributedJobInfo, DistributedStrategy


class Minimizer(Delegating):
    """Adds `minimize` to a distributed optimizer, and has all of that one's attributes."""

    _wrapped: Any
    job_info: DistributedJobInfo
    elastic_state: Any

    def __init__(
        self,
        optimizer: Optimizer,
        strategy: DistributedStrategy,
        passes_per_step: int,
        communicator: TorchCommunicator,
        broadcast: Callable[[Optimizer, int], None],
    ) -> None:
        super().__init__(optimizer)
        self._strategy, self._passes_per_step = strategy, passes_per_step
        self._communicator, self._broadcast = communicator, broadcast
        device = parameters_of(optimizer)[0].device.type
        self.scaler = torch.amp.GradScaler(device, strategy.amp_loss_scaling, enabled=strategy.amp)
        self._passes = self._steps = 0

    def minimize(self, loss: Tensor, *, clip_norm: float | None = None) -> bool:
        """Scales and runs the backward pass. When a step is due, takes it and clears `.grad`.

        Returns whether one was due, which is when a scheduler should step too.
        """
        share = loss / self._passes_per_step if self._passes_per_step > 1 else loss
        with self._backward_context():
            self.scaler.scale(share).backward()
        return self._count_pass(clip_norm)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self._strategy.amp or self._passes_per_step > 1:
            raise RuntimeError(
                "With amp or gradient_merge, call optimizer.minimize(loss), not step()."
            )
        return self._wrapped.step(closure)

    def state_dict(self) -> StateDict:
        ours = {"version": FORMAT_VERSION, "scaler": self.scaler.state_dict()}
        return {**super().state_dict(), STRATEGY_KEY: ours}

    def load_state_dict(self, state_dict: StateDict) -> None:
        ours = state_dict.get(STRATEGY_KEY, {"version": FORMAT_VERSION, "scaler": {}})
        check_version(ours["version"])
        super().load_state_dict(
            {key: value for key, value in state_dict.items() if key != STRATEGY_KEY}
        )
        if ours["scaler"]:
            self.scaler.load_state_dict(ours["scaler"])
        self._passes = 0
        self.zero_grad()

    def broadcast_state(self, root_rank: int) -> None:
        self._broadcast(self._wrapped, root_rank)
        if scaler := self._communicator.broadcast_state(self.scaler.state_dict(), root_rank):
            self.scaler.load_state_dict(scaler)

    @property
    def is_accumulating(self) -> bool:
        return self._passes > 0

    def window_state(self, *, with_gradients: bool) -> dict[str, Any]:
        weights = trainable_parameters_of(self) if with_gradients else []
        return {"passes": self._passes, "gradients": list(map(dense_gradient, weights))}

    def load_window_state(self, state: dict[str, Any]) -> None:
        self._passes = state["passes"]
        if isinstance(self._wrapped, DGCOptimizer):
            self._wrapped.load_window_state(state)
            return
        for weight, gradient in zip(
            trainable_parameters_of(self), state["gradients"], strict=False
        ):
            weight.grad = laid_out_like(weight, gradient, weight.dtype)
            if delays := getattr(self._wrapped, "_allreduce_delay", None):  # Horovod's count
                delays[weight] -= self._passes

    def _backward_context(self) -> AbstractContextManager[None]:
        sequential = self._strategy.sequential_execution
        return torch.autograd.set_multithreading_enabled(False) if sequential else nullcontext()

    def _count_pass(self, clip_norm: float | None) -> bool:
        self._passes = (self._passes + 1) % self._passes_per_step
        if self._passes:
            return False
        optimizer = self._wrapped
        # Under DGC that would cost a pass over the gradients, and only clipping needs it.
        if clip_norm or not isinstance(optimizer, DGCOptimizer):
            optimizer.synchronize()
        if clip_norm:
            self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(trainable_parameters_of(self), clip_norm)
        with optimizer.skip_synchronize():
            self.scaler.step(optimizer)
        self.scaler.update()
        self._opt_called = True
        note_step(self)
        self._steps += 1
        self.zero_grad(set_to_none=self._steps % self._strategy.num_iteration_per_drop_scope == 0)
        return True
