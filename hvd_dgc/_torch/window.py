"""What happens to the gradients between the first backward pass and the step."""

import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from hvd_dgc._torch.backward import BackwardHooks
from hvd_dgc._torch.binding import Binding
from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.handshake import Handshake
from hvd_dgc._torch.tensors import dense_gradient, in_memory_order
from hvd_dgc.exchange import Pending
from hvd_dgc.layout import TensorSpec
from hvd_dgc.native.abi import Note


class Window:
    """One accumulation window after another.

    A window settles when its last backward pass ends, or else at `synchronize` or `step`. Before
    a dense step, that averages the gradients. Before a sparse step they stay on their rank or
    host, and the ranks only agree on whether any overflowed. Settling again after more passes is
    harmless, since the mean of means is the mean.
    """

    def __init__(
        self,
        bind: Callable[[], Binding],
        communicator: TorchCommunicator,
        host: TorchCommunicator | None,
        sums: bool,
    ) -> None:
        self.passes_per_step = 1
        self.handshake = Handshake(communicator)
        # A loss scaler shows itself only at its first step, so expect one until a step is taken.
        self.expects_scaler = True
        self._bind = weakref.WeakMethod(bind)
        self._communicator = communicator
        self._host = host
        self._sums = sums
        self._hooks = BackwardHooks(self)
        self._watched: Binding | None = None
        self._specs: dict[Tensor, TensorSpec] = {}
        self._has_presented = self._overlaps = self._greeted = False
        self.abandon()

    def abandon(self) -> None:
        """Also forgets collectives that will never finish, as after a worker has died."""
        self._during_pass: Binding | None = None
        self._in_flight: dict[Tensor, Pending] = {}
        self.open()

    def open(self) -> None:
        self.presented = self.has_gradients = False
        self.passes = 0
        self._unsettle()

    def watch(self, binding: Binding) -> None:
        if binding is not self._watched:
            self._watched = binding
            self._specs = dict(zip(binding.weights, binding.engine.tensors, strict=True))
            self._hooks.watch(binding.weights, before_too=self._has_presented)

    @property
    def gain(self) -> float:
        """Turns the mean over workers into what the user's `op` asks for."""
        return float(self._communicator.size) if self._sums else 1.0

    @property
    def overflowed(self) -> bool:
        return self._overflows is not None and bool(self._overflows)

    @torch.no_grad()
    def settle(self, binding: Binding) -> None:
        self.passes, self._during_pass = 0, None
        if binding.engine.workers == 1:
            return
        must_average = self._averages_over(binding) and not self._averaged
        # A rank that disagrees would never join the allreduces, so find that out before waiting.
        self._greet(binding, always=bool(must_average) and binding.kernels.plan.averaged)
        if must_average:
            self._average(binding)
        if self.expects_scaler and self._overflows is None and not binding.kernels.plan.averaged:
            self._vote(binding)

    @torch.no_grad()
    def present(self, binding: Binding) -> None:
        """Gives `.grad` the size that it would have after a dense allreduce, for clipping.

        A local gradient is larger than the mean by the model's spread. The kernels multiply that
        back in.
        """
        if not self._has_presented:
            self._has_presented, self._watched = True, None
            self.watch(binding)
        if not self.presented:
            self._rescale(binding, undo=False)

    def before_gradient(self) -> None:
        if self.presented and (binding := self._binding()):
            with torch.no_grad():
                self._rescale(binding, undo=True)

    def after_gradient(self, parameter: Tensor) -> None:
        if self._during_pass is None:
            self._during_pass = binding = self._binding()
            self.has_gradients = True
            self._unsettle()
            self._overlaps = (
                binding is not None
                and self._averages_over(binding) is not None
                and self.passes + 1 >= self.passes_per_step
            )
        if self._overlaps and self._during_pass and parameter in self._specs:
            if parameter in self._in_flight:
                raise RuntimeError(
                    f"{self._specs[parameter].name} got two gradients in one backward pass. If it "
                    "is shared between checkpointed segments, pass use_reentrant=False."
                )
            self._greet(self._during_pass, always=False)
            self._start_average(self._during_pass, parameter)

    def after_backward(self) -> None:
        binding, self._during_pass = self._during_pass, None
        self.passes += 1
        if binding and self.passes >= self.passes_per_step:
            self.settle(binding)

    def _binding(self) -> Binding | None:
        bind = self._bind()
        return bind() if bind else None

    def _averages_over(self, binding: Binding) -> TorchCommunicator | None:
        if binding.engine.workers == 1:
            return None
        return self._communicator if binding.kernels.plan.averaged else self._host

    def _greet(self, binding: Binding, *, always: bool) -> None:
        if not self._greeted and (always or self.handshake.is_due(binding)):
            self._greeted = True
            self.handshake.greet(binding)

    def _unsettle(self) -> None:
        self._averaged = self._greeted = False
        self._overflows: Tensor | None = None

    def _start_average(self, binding: Binding, parameter: Tensor) -> None:
        gradient = in_memory_order(dense_gradient(parameter).detach())
        name = f"{binding.engine.channel}.{self._specs[parameter].note}"
        if communicator := self._averages_over(binding):
            self._in_flight[parameter] = communicator.allreduce(gradient, name, mean=True)

    def _average(self, binding: Binding) -> None:
        for parameter in binding.weights:
            if parameter not in self._in_flight:
                self._start_average(binding, parameter)
        in_flight, self._in_flight = self._in_flight, {}
        for wait in in_flight.values():
            wait()
        self._averaged = True

    def _vote(self, binding: Binding) -> None:
        """A scaler skips `step` on a rank that overflowed, so make that all ranks or none."""
        if not binding.weights:
            return
        binding.kernels.load(binding.gradients())
        overflow = binding.kernels.sum_of_squares().isfinite().logical_not().float()
        self._overflows = self._communicator.allreduce(overflow, f"{binding.engine.channel}.vote")()
        gradient = dense_gradient(min(binding.weights, key=Tensor.numel))
        gradient.masked_fill_(self._overflows[0] > 0, math.inf)

    def _rescale(self, binding: Binding, *, undo: bool) -> None:
        self.presented = not undo
        gradients = [
            dense_gradient(weight) for weight in binding.weights if weight.grad is not None
        ]
        multiply, divide = torch._foreach_mul_, torch._foreach_div_
        if undo:
            multiply, divide = divide, multiply
        if gradients and self.gain != 1:
            multiply(gradients, self.gain)
        if gradients and not binding.kernels.plan.averaged:
            divide(gradients, binding.ledger[0, Note.SPREAD].clamp(min=1).float())
