"""What happens to the gradients between the first backward pass and the step."""

import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from hvd_dgc._torch.backward import BackwardHooks
from hvd_dgc._torch.binding import Binding
from hvd_dgc._torch.buckets import Buckets
from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.handshake import Handshake
from hvd_dgc._torch.tensors import dense_gradient
from hvd_dgc.layout import TensorSpec
from hvd_dgc.native.abi import Note


class Window:
    """One accumulation window after another.

    A window settles when its last backward pass ends, or else at `synchronize` or `step`. Before
    a dense step, that averages the gradients. Before a sparse step they stay on their rank or
    host, and the ranks only agree on whether any overflowed. Settling again after more passes is
    harmless, since the mean of means is the mean.
    """

    _averaged = False
    _overflows: Tensor | None = None

    def __init__(
        self,
        bind: Callable[[], Binding],
        communicator: TorchCommunicator,
        host: TorchCommunicator | None,
        sums: bool,
    ) -> None:
        self.passes_per_step = 1
        self.after_pass: Callable[[], None] = lambda: None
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
        self._buckets = Buckets([], "")
        self._has_presented = False
        self.abandon()

    def abandon(self) -> None:
        """Also forgets collectives that will never finish, as after a worker has died."""
        self._during_pass: Binding | None = None
        self._overlapped: TorchCommunicator | None = None
        self._comparison: Callable[[], None] | None = None
        self._buckets.forget()
        self.open_next_step()

    def open_next_step(self) -> None:
        self.has_greeted = False
        self.open()

    def open(self) -> None:
        self.presented = self.has_gradients = False
        self.passes = 0
        self._unsettle()

    def watch(self, binding: Binding) -> None:
        if binding is not self._watched:
            self._watched = binding
            self._specs = dict(zip(binding.weights, binding.engine.tensors, strict=True))
            self._buckets = Buckets(binding.weights, binding.engine.channel)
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
        averagers = None if self._averaged else self._averages_over(binding)
        # A rank that disagrees would never join the allreduces, so find that out before waiting.
        self._greet(binding)
        self._compare_greetings()
        if averagers:
            self._buckets.finish(averagers)
            self._averaged = True
        if self.expects_scaler and self._overflows is None and not binding.kernels.plan.averaged:
            self._vote(binding)

    @torch.no_grad()
    def present(self, binding: Binding) -> None:
        """Gives `.grad` the size that it would have after a dense allreduce, for clipping.

        A local gradient is larger than the mean by the model's spread. The kernels multiply that
        back in.
        """
        if not self._has_presented:
            self._has_presented = True
            self._hooks.watch(binding.weights, before_too=True)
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
            is_last = self.passes + 1 >= self.passes_per_step
            self._overlapped = self._averages_over(binding) if binding and is_last else None
            if binding and is_last and binding.engine.workers > 1:
                is_new = self.handshake.is_due(binding)
                self._greet(binding)
                if self._overlapped and (is_new or self._overlapped.is_ordered):
                    self._compare_greetings()
        averagers = self._overlapped
        if averagers and parameter in self._specs and not self._buckets.offer(parameter, averagers):
            raise RuntimeError(
                f"{self._specs[parameter].name} got two gradients in one backward pass. If it is "
                "shared between checkpointed segments, pass use_reentrant=False."
            )

    def after_backward(self) -> None:
        binding, self._during_pass = self._during_pass, None
        self.passes += 1
        if binding and self.passes >= self.passes_per_step:
            self.settle(binding)
        self.after_pass()

    def _binding(self) -> Binding | None:
        bind = self._bind()
        return bind() if bind else None

    def _averages_over(self, binding: Binding) -> TorchCommunicator | None:
        if binding.engine.workers == 1:
            return None
        return self._communicator if binding.kernels.plan.averaged else self._host

    def _greet(self, binding: Binding) -> None:
        if self.handshake.is_due(binding) or (not self.has_greeted and self._could_hang(binding)):
            self._compare_greetings()
            self.has_greeted, self._comparison = True, self.handshake.greet(binding)

    def _compare_greetings(self) -> None:
        comparison, self._comparison = self._comparison, None
        if comparison:
            comparison()

    def _could_hang(self, binding: Binding) -> bool:
        """Whether a step needs more than the payloads' allgather, which is its own greeting."""
        plan = binding.kernels.plan
        if self._communicator.is_ordered:  # a sparse step under DDP must not wait for the GPU
            return plan.averaged
        return plan.averaged or self.expects_scaler or not plan.is_one_allgather

    def _unsettle(self) -> None:
        if self._averaged or self._overflows is not None:  # those collectives will be repeated
            self.has_greeted = False
        self._averaged, self._overflows = False, None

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
