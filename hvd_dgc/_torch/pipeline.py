"""A sequential model cut into stages, each with data-parallel replicas."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, schedules
from torch.optim import Optimizer

from hvd_dgc._torch.buckets import Buckets
from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.delegating import Delegating
from hvd_dgc._torch.minimizer import Minimizer
from hvd_dgc._torch.names import parameters_of
from hvd_dgc._torch.process_group import ProcessGroupCommunicator
from hvd_dgc._torch.techniques import sparing_statistics
from hvd_dgc.roles import OnlyWorkers

LossFunction = Callable[[Any, Tensor], Tensor]


def cut(model: nn.Module, stages: int) -> list[nn.Sequential]:
    """Into runs of layers with about equal numbers of weights. The layers keep their names."""
    if not hasattr(schedules, "_wait_batch_p2p"):
        raise ValueError(f"pipeline needs a later torch than {torch.__version__}, where it hangs.")
    if type(model).forward is not nn.Sequential.forward:
        raise ValueError(f"pipeline needs an nn.Sequential, not a {type(model).__name__}.")
    layers: list[Any] = list(model._modules.items())
    sizes = [sum(p.numel() for p in layer.parameters()) for _, layer in layers]
    starts = [index for index, size in enumerate(sizes) if size]
    if len(starts) < stages:
        raise ValueError(
            f"pipeline_stages={stages}, but only {len(starts)} layers have parameters."
        )
    before, cuts = [0, *accumulate(sizes)], [starts[0]]
    for stage in range(1, stages):
        allowed = [i for i in starts[: len(starts) - stages + stage + 1] if i > cuts[-1]]
        cuts.append(min(allowed, key=lambda i: abs(before[i] - sum(sizes) * stage / stages)))
    parts = [
        nn.Sequential(OrderedDict(layers[a:b])) for a, b in pairwise([0, *cuts[1:], len(layers)])
    ]
    if sum(len(list(part.parameters())) for part in parts) != len(list(model.parameters())):
        raise ValueError("pipeline cannot share a parameter between two stages.")
    return parts


class _PipelineStage(PipelineStage):
    def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> Any:
        """Torch finds the shapes by a forward pass on made-up values."""
        with sparing_statistics(self.submod):
            return super()._prepare_forward_infra(*args, **kwargs)


class Pipeline:
    """Neighbouring ranks form one pipeline. Each of them must be given the same batch."""

    def __init__(self, parts: list[nn.Sequential], micro_batches: int) -> None:
        self._stages, self._micro_batches = len(parts), micro_batches
        self._index, size = dist.get_rank() % self._stages, dist.get_world_size()
        self.layers = parts[self._index]
        self._group, _ = dist.new_subgroups(self._stages)
        replicas = [list(range(stage, size, self._stages)) for stage in range(self._stages)]
        self.replicas = ProcessGroupCommunicator(dist.new_subgroups_by_enumeration(replicas)[0])
        self._last_rank = dist.get_global_rank(self._group, self._stages - 1)
        self._schedules: dict[object, Any] = {}

    def backward(self, loss: LossFunction, inputs: Tensor, target: Tensor, scale: float) -> Tensor:
        """Adds the gradients of `scale` times the loss, and returns the loss on every stage."""
        count = math.gcd(len(inputs), self._micro_batches)
        self._loss = lambda *pair: loss(*pair) * (scale / count)
        losses: list[Tensor] = []
        self._run(inputs, count, target=target, losses=losses)
        mean = torch.tensor(sum(x.item() for x in losses) / scale, device=inputs.device)
        dist.broadcast(mean, self._last_rank, self._group)
        return mean

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> Any:
        box = [self._run(inputs, 1)]
        dist.broadcast_object_list(box, self._last_rank, self._group)
        return box[0]

    def whole_state_dict(self) -> dict[str, Tensor]:
        parts: list[Any] = [None] * self._stages
        own = {name: x.cpu() for name, x in self.layers.state_dict().items()}
        dist.all_gather_object(parts, own, self._group)
        return {name: x for part in parts for name, x in part.items()}

    def _run(self, inputs: Tensor, count: int, **training: Any) -> Any:
        # A stage fixes the shapes of its buffers at its first batch.
        key = inputs.shape, inputs.dtype, bool(training)
        if key not in self._schedules:
            device = next(self.layers.parameters()).device
            stage = _PipelineStage(
                self.layers, self._index, self._stages, device, group=self._group
            )
            kind = Schedule1F1B if count >= self._stages else ScheduleGPipe
            loss = (lambda *pair: self._loss(*pair)) if training else None
            self._schedules[key] = kind(stage, count, loss, scale_grads=False)
        return self._schedules[key].step(*[inputs] * (self._index == 0), **training)


class Stage(nn.Sequential):
    """This rank's layers. Calling it on all stages predicts, without gradients."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(OrderedDict(pipeline.layers._modules))
        self._pipeline = pipeline

    def forward(self, inputs: Tensor) -> Any:
        return self._pipeline.predict(inputs)

    def whole_state_dict(self) -> dict[str, Tensor]:
        """That of the unsplit model. Call it on all stages."""
        return self._pipeline.whole_state_dict()


class Averaging(OnlyWorkers, Delegating):
    """Dense data parallelism among a stage's replicas."""

    def __init__(self, optimizer: Optimizer, communicator: TorchCommunicator) -> None:
        super().__init__(optimizer)
        self._communicator = communicator

    def synchronize(self) -> None:
        Buckets([p for p in parameters_of(self) if p.requires_grad], "").finish(self._communicator)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        yield

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._wrapped.step()


class PipelineMinimizer(Minimizer):
    pipeline: Pipeline

    def minimize(  # type: ignore[override]
        self, loss: LossFunction, inputs: Tensor | None = None, target: Tensor | None = None
    ) -> bool:
        """`loss(outputs, target)` is a mean over a batch. Its value is left at `last_loss`."""
        if not callable(loss) or inputs is None or target is None:
            raise TypeError(
                "With pipeline, call optimizer.minimize(loss_function, inputs, target)."
            )
        with self._backward_context():
            self.last_loss = self.pipeline.backward(loss, inputs, target, 1 / self._passes_per_step)
        return self._count_pass(clip_norm=None)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise RuntimeError("With pipeline, call optimizer.minimize(loss_function, inputs, target).")


def keep_only(optimizer: Optimizer, layers: nn.Module) -> None:
    """Takes the other stages' parameters out of an optimizer. A scheduler keeps its groups."""
    own = set(layers.parameters())
    for group in optimizer.param_groups:
        kept = [parameter in own for parameter in group["params"]]
        for key in group.keys() & {"params", "param_names", "excluded"}:
            group[key] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
    for parameter in optimizer.state.keys() - own:
        del optimizer.state[parameter]
