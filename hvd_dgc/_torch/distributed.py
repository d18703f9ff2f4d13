"""The optimizer that `compression=DGC(...)` gives."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvd_dgc import checks
from hvd_dgc._torch import methods, state_dicts
from hvd_dgc._torch.binding import Binding
from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.methods import Method
from hvd_dgc._torch.names import checked_names
from hvd_dgc._torch.optimizer import FusedOptimizer
from hvd_dgc._torch.tensors import dense_gradient, laid_out_like
from hvd_dgc._torch.window import Window
from hvd_dgc.engine import AUDIT_PERIOD, Stats
from hvd_dgc.errors import ExchangeError, MalformedPayloadError
from hvd_dgc.exchange import Communicator, Seat, TwoLevel, seat_in
from hvd_dgc.options import Options
from hvd_dgc.roles import OnlyWorkers

# Horovod caches one collective for each name, and a greeting has the channel's plain one.
AFTER_GREETING = ".step"


class Compressing(OnlyWorkers, FusedOptimizer):
    """Trains with Deep Gradient Compression, by the settings in its parameter groups."""

    _communicator: TorchCommunicator
    holds_residuals = True

    def start(
        self,
        method: Method,
        options: Options,
        communicator: TorchCommunicator,
        named_parameters: Iterable[tuple[str, Tensor]] | None,
        state_dict: state_dicts.StateDict,
        *,
        sums: bool = False,
        two_level: TwoLevel | None = None,
    ) -> None:
        """`state_dict` is that of a dense optimizer to continue from, or empty."""
        self._method, self._binding = method, None
        self._options = options
        self._communicator = communicator
        self._workers: Communicator = two_level or communicator
        self._names = checked_names(self, named_parameters, options.exclude)
        self._window = Window(self._bind, communicator, two_level.host if two_level else None, sums)
        self._saw_scaler = False
        self._steps_since_start = 0

        if state_dict:
            self.load_state_dict(state_dict)
        binding = self._bind()
        binding.engine.announce(options, communicator.rank)
        plan = binding.engine.plan(binding.step)
        self._stats = Stats(binding.step, plan.sparsity, 0, 0, plan.collective)

    def stats(self) -> Stats:
        """The sparsity and traffic of this rank's last step."""
        return replace(self._stats, step=self._bind().step)

    def synchronize(self) -> None:
        """Prepares `.grad` for unscaling and clipping.

        Before a dense step it then holds the aggregate. Before a sparse step it holds this rank's
        gradient, scaled to the estimated norm of the aggregate.
        """
        binding = self._bind()
        self._window.settle(binding)
        self._window.present(binding)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Horovod's way to avoid a second allreduce in `step`. Here `step` never makes one."""
        yield

    @property
    def backward_passes_per_step(self) -> int:
        return self._window.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._window.passes_per_step = checks.whole_number(
            "backward_passes_per_step", passes, least=1
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._window.open()
        super().zero_grad(set_to_none)

    def load_state_dict(self, state_dict: state_dicts.StateDict) -> None:
        super().load_state_dict(state_dict)
        self._window.abandon()

    @property
    def is_accumulating(self) -> bool:
        """Whether `.grad` holds gradients that no step has taken yet."""
        return self._window.has_gradients

    def window_state(self, *, with_gradients: bool) -> dict[str, Any]:
        self._window.before_gradient()
        weights = self._bind().weights if with_gradients else []
        return {"passes": self._window.passes, "gradients": list(map(dense_gradient, weights))}

    def load_window_state(self, state: dict[str, Any]) -> None:
        self.zero_grad()
        if state["gradients"]:
            for weight, gradient in zip(self._bind().weights, state["gradients"], strict=True):
                weight.grad = laid_out_like(weight, gradient, weight.dtype)
            self._window.passes, self._window.has_gradients = state["passes"], True

    def broadcast_state(self, root_rank: int) -> None:
        """Gives all ranks the root's settings, position and replicated state, but no residual."""
        own = self.state_dict()
        public = state_dicts.for_other_ranks(own)
        if (received := self._communicator.broadcast_state(public, root_rank)) is not None:
            in_step = state_dicts.steps_taken(received) == state_dicts.steps_taken(own)
            if in_step and received[state_dicts.KEY]["diverged"]:
                received[state_dicts.KEY] = own[state_dicts.KEY]
            self.load_state_dict(received)
        # Workers may have joined, and all must now expect the same collectives.
        self._window.handshake.forget()
        self._window.expects_scaler, self._steps_since_start = True, 0

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this just before it decides whether to call `step`."""
        self._saw_scaler = self._window.expects_scaler = True
        self._window.settle(self._bind())
        return False

    @property
    def _rank(self) -> int:
        return self._communicator.rank

    @property
    def seat(self) -> Seat:
        return seat_in(self._workers)

    def _bind(self) -> Binding:
        binding = super()._bind()
        self._window.watch(binding)
        return binding

    @torch.compiler.disable
    def _take_step(self) -> None:
        binding, window = self._bind(), self._window
        window.settle(binding)
        if not (self._saw_scaler and window.overflowed):
            self._exchange_and_update(binding)
        window.open_next_step()
        window.expects_scaler = self._saw_scaler

    def _exchange_and_update(self, binding: Binding) -> None:
        engine, kernels, step = binding.engine, binding.kernels, binding.step
        presented = self._window.presented
        audit = self._steps_since_start < 2 or step % AUDIT_PERIOD == 0
        kernels.load(
            binding.gradients(),
            binding.settings(),
            step=step,
            gain=1.0 if presented else self._window.gain,
            shrunk=presented and not kernels.plan.averaged,
            clip_norm=engine.clip_norm,
            audit=audit,
        )
        suffix = AFTER_GREETING
        if self._communicator.is_ordered or not self._window.has_greeted:
            self._communicator.release(engine.channel + suffix)
            suffix = ""
        try:
            engine.step(kernels.plan, kernels, self._workers, suffix)
            if audit:
                kernels.raise_device_fault()
        except MalformedPayloadError:
            raise  # the other ranks may have received it whole, and would not answer
        except ExchangeError as error:
            raise self._window.handshake.explain(binding, str(error)) from None
        binding.step = step + 1
        self._steps_since_start += 1
        plan = kernels.plan
        sent, self._communicator.bytes_sent = self._communicator.bytes_sent, 0
        self._stats = Stats.of(step + 1, plan, sent)


class DGCOptimizer(Compressing):
    """It shares groups and state with the optimizer it wraps, so a scheduler may hold either."""

    def __init__(
        self,
        optimizer: Optimizer,
        options: Options,
        communicator: TorchCommunicator,
        named_parameters: Iterable[tuple[str, Tensor]] | None = None,
        *,
        backward_passes_per_step: int = 1,
        sums: bool = False,
        two_level: TwoLevel | None = None,
    ) -> None:
        method, state = method_of(optimizer), optimizer.state_dict() if optimizer.state else {}
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.share_groups_with(optimizer)
        self.start(
            method, options, communicator, named_parameters, state, sums=sums, two_level=two_level
        )
        self.set_backward_passes_per_step(backward_passes_per_step)
        vars(optimizer).update(state=self.state, _binding=None)

    def add_param_group(self, param_group: dict[str, object]) -> None:
        # While the base class is being set up, the groups are the wrapped optimizer's own.
        if self._wrapped:
            self._wrapped.add_param_group(param_group)
        else:
            super().add_param_group(param_group)


def method_of(optimizer: Optimizer) -> Method:
    if isinstance(optimizer, Compressing):
        raise TypeError("This optimizer has DGC already.")
    method = methods.of(optimizer)
    if method is None:
        kind = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
        raise TypeError(
            f"DGC works with SGD, Adam, AdamW, LARS and LAMB, not with the step of {kind}."
        )
    return method
