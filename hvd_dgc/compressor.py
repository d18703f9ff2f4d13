"""`DGC`: the options, with the methods that Horovod calls on a compressor."""

from dataclasses import dataclass, field
from typing import Any

from hvd_dgc.frameworks import framework_of, front_end
from hvd_dgc.options import Options

_UNNAMED = (
    "DGC keeps a residual for each name, and this call gave none. Use `import hvd_dgc.torch as "
    "hvd`, then `hvd.DistributedOptimizer(optimizer, compression=dgc)` or "
    "`hvd.allreduce(tensor, name=..., compression=dgc)`."
)
OPTIMIZER_ONLY = (
    "In TensorFlow, DGC works inside the optimizer, where it can correct the momentum. Use "
    "`import hvd_dgc.tensorflow as hvd`, a plain `tf.GradientTape`, and "
    "`optimizer = hvd.DistributedOptimizer(optimizer, compression=dgc)`."
)


@dataclass(frozen=True, eq=False)
class DGC(Options):
    """Deep Gradient Compression, for the `compression` argument of `DistributedOptimizer`.

    Each step sends only the largest values of each tensor. The others add up in a local residual
    until they are large enough.

    Args:
        sparsity: The share of values that a step does not send, or a list of such shares to warm
            up through. By default, a warm-up that is known to be safe for the optimizer.
        rampup_begin_step: The number of dense steps before compression starts.
        rampup_step: The number of steps that the list is spread over. By default 40 a stage.
        min_size: Tensors with fewer values than this are sent whole.
        exclude: Parameters to send whole and unrounded: name patterns, or a predicate of
            `(name)` or `(name, parameter)`.
        clip_norm: The threshold that you would clip the mean gradient's norm at.
        quantize: Send one byte for each value and keep the rounding error in the residual.
        hierarchical: Average densely inside each host, and compress only between hosts. "auto"
            does so when there are several hosts with several ranks each.
    """

    _named_tensors: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def compress(self, tensor: Any, name: str | None = None) -> tuple[Any, Any]:
        """Adds a tensor to the residual of `name`. Returns a payload and its context."""
        return self.named(tensor, name).compress(tensor)  # type: ignore[no-any-return]

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        """The mean of the tensors in one payload, or in several joined by allgather."""
        return ctx.decompress(tensor)

    def wrap_optimizer(self, optimizer: Any, **arguments: Any) -> Any:
        """Takes over from Horovod's own `DistributedOptimizer`."""
        return front_end(optimizer).DistributedOptimizer(optimizer, compression=self, **arguments)

    def allreduce(self, tensor: Any, **arguments: Any) -> Any:
        """Takes over from Horovod's own `allreduce`."""
        return front_end(tensor).allreduce(tensor, compression=self, **arguments)

    def named(self, tensor: Any, name: str | None) -> Any:
        """The state of `name`, made for `tensor` if it is new."""
        if framework_of(tensor) != "torch":
            raise ValueError(OPTIMIZER_ONLY)
        if name is None:
            raise ValueError(_UNNAMED)
        if name not in self._named_tensors:
            from hvd_dgc._torch.named import NamedTensor

            self._named_tensors[name] = NamedTensor(self, name, tensor)
        return self._named_tensors[name]
