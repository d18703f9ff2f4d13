"""`horovod.torch.elastic`, with a state that broadcasts as this package does."""

from typing import Any

from horovod.torch import elastic
from horovod.torch.elastic import ElasticSampler as ElasticSampler
from horovod.torch.elastic import run as run
from horovod.torch.elastic import sampler as sampler
from horovod.torch.elastic import state as state

from hvd_dgc.torch.collectives import broadcast_optimizer_state, broadcast_parameters


class _ModelHandler(state.ModelStateHandler):
    def sync(self) -> None:
        broadcast_parameters(self.value.state_dict(), root_rank=0)


class _OptimizerHandler(state.OptimizerStateHandler):
    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)


class TorchState(elastic.TorchState):
    """After a reset, each survivor has its own residual, and each new worker starts without."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)
        ours = {
            state.ModelStateHandler: _ModelHandler,
            state.OptimizerStateHandler: _OptimizerHandler,
        }
        for name, handler in self._handlers.items():
            if type(handler) in ours:
                self._handlers[name] = ours[type(handler)](handler.value)
