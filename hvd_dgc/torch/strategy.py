"""`distribute`."""

import sys
from typing import Any

import horovod.torch as hvd
import torch
from torch import nn
from torch.optim import Optimizer

from hvd_dgc import exclusion
from hvd_dgc._torch import methods, techniques
from hvd_dgc._torch.batch_norm import synchronize_batch_norm
from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc._torch.distributed import DGCOptimizer
from hvd_dgc._torch.minimizer import Minimizer
from hvd_dgc._torch.names import parameters_of
from hvd_dgc._torch.tensors import spec_of
from hvd_dgc.strategy import DistributedStrategy
from hvd_dgc.strategy.builder import Builder
from hvd_dgc.topology import is_elastic
from hvd_dgc.torch.collectives import broadcast_optimizer_state, broadcast_parameters
from hvd_dgc.torch.communicator import HorovodCommunicator, TorchCourier
from hvd_dgc.torch.elastic import TorchState
from hvd_dgc.torch.trials import Trials
from hvd_dgc.torch.wrapping import DistributedOptimizer


def distribute(
    model: nn.Module, optimizer: Optimizer, strategy: DistributedStrategy
) -> tuple[nn.Module, Minimizer]:
    """Applies a strategy, starting from rank 0's model and optimizer. Call it on all ranks.

    The model is changed in place. Train with `optimizer.minimize(loss)`.
    """
    builder = Builder(strategy, "torch", hvd, TorchCourier(), dict(model.named_modules()))
    strategy, given = builder.strategy, (str(optimizer), techniques.describe(model))
    if hasattr(optimizer, "worker_num"):
        raise TypeError("This optimizer is distributed already.")
    if not is_elastic():  # or else the elastic state does it
        _start_from_rank_zero(model, optimizer)
    for module in builder.recomputed:
        techniques.recompute(module)
    if not strategy.enable_inplace:
        techniques.forbid_inplace(model)
    _name_parameters(optimizer, model, builder)

    if strategy.pipeline:
        model, minimizer = _pipelined(model, optimizer, builder)
    else:
        optimizer = builder.layerwise(optimizer)
        if strategy.auto:
            method, weights = methods.of(optimizer), parameters_of(optimizer)
            forms = [
                (w.shape, spec_of("a parameter", w).dtype.name) for w in weights if w.requires_grad
            ]
            rule = method.rule(optimizer.param_groups) if method else None
            builder.resolve_auto(rule, Trials(forms, weights[0].device))
        _prepare(model, optimizer, builder, _everyone())
        distributed = DistributedOptimizer(
            optimizer,
            model.named_parameters(),
            builder.compression(),
            builder.passes,
            sync=builder.sync(),
        )
        _tie(distributed, optimizer)
        minimizer = Minimizer(
            distributed, strategy, builder.passes, _everyone(), broadcast_optimizer_state
        )
    minimizer.job_info = builder.job_info(*given, techniques.describe(model))
    if strategy.elastic:
        minimizer.elastic_state = TorchState(model, minimizer, epoch=0, batch=0)
    return model, minimizer


def _start_from_rank_zero(model: nn.Module, optimizer: Optimizer) -> None:
    tensors = {name: x for name, x in model.state_dict().items() if isinstance(x, torch.Tensor)}
    broadcast_parameters(tensors, root_rank=0)
    if any(TorchCourier().gather(bool(optimizer.state))):
        received = _everyone().broadcast_state(optimizer.state_dict(), root_rank=0)
        if received is not None:
            optimizer.load_state_dict(received)


def _tie(distributed: Any, optimizer: Optimizer) -> None:
    """Horovod's dense optimizer is a new one, yet the user's scheduler may hold the old one."""
    if distributed.state is optimizer.state:
        return
    distributed._wrapped = optimizer
    distributed.register_load_state_dict_post_hook(
        lambda loaded: setattr(optimizer, "param_groups", loaded.param_groups)
    )
    if optimizer.state:
        distributed.load_state_dict(optimizer.state_dict())


def _prepare(
    model: nn.Module, optimizer: Optimizer, builder: Builder, workers: TorchCommunicator
) -> None:
    strategy = builder.strategy
    if strategy.sync_batch_norm:
        synchronize_batch_norm(model, workers)
    if strategy.amp:
        techniques.autocast(model, parameters_of(optimizer)[0].device.type)
    if builder.compiles:
        techniques.compile_whole(model)
    if strategy.fuse_all_optimizer_ops and not builder.uses_kernels:
        techniques.fuse(optimizer)


def _pipelined(
    model: nn.Module, optimizer: Optimizer, builder: Builder
) -> tuple[nn.Module, Minimizer]:
    # These take a second to import.
    from hvd_dgc._torch import pipeline as pipelining
    from hvd_dgc.torch.rendezvous import start_torch_distributed

    strategy = builder.strategy
    if hvd.size() % strategy.pipeline_stages:
        raise ValueError(
            f"pipeline_stages={strategy.pipeline_stages} does not divide {hvd.size()} ranks."
        )
    parts = pipelining.cut(model, strategy.pipeline_stages)
    if not all(set(part.parameters()).intersection(parameters_of(optimizer)) for part in parts):
        raise ValueError("With pipeline, the optimizer must have parameters of every stage.")
    start_torch_distributed(cuda=parameters_of(optimizer)[0].is_cuda)
    pipeline = pipelining.Pipeline(parts, strategy.pipeline_micro_batch)
    pipelining.keep_only(optimizer, pipeline.layers)
    optimizer = builder.layerwise(optimizer)
    _prepare(pipeline.layers, optimizer, builder, pipeline.replicas)
    if (
        strategy.dgc
    ):  # The schedule decides how many backward passes there are, so only a step settles.
        optimizer = DGCOptimizer(
            optimizer,
            builder.compression(),
            pipeline.replicas,
            pipeline.layers.named_parameters(),
            backward_passes_per_step=sys.maxsize,
        )
    else:
        optimizer = pipelining.Averaging(optimizer, pipeline.replicas)
    minimizer = pipelining.PipelineMinimizer(
        optimizer, strategy, builder.passes, pipeline.replicas, _no_broadcast
    )
    minimizer.pipeline = pipeline
    return pipelining.Stage(pipeline), minimizer


def _no_broadcast(optimizer: Optimizer, root_rank: int) -> None:
    raise ValueError("With pipeline, the ranks hold different stages. Load each rank's own state.")


def _everyone() -> HorovodCommunicator:
    return HorovodCommunicator(lambda: hvd.global_process_set)


def _name_parameters(optimizer: Optimizer, model: nn.Module, builder: Builder) -> None:
    """LARS and LAMB match `exclude` against the names in the optimizer's groups."""
    configs = builder.strategy.lars_configs | builder.strategy.lamb_configs
    if exclusion.needs_names(exclusion.checked(configs.get("exclude"))):
        names = {parameter: name for name, parameter in model.named_parameters()}
        for group in optimizer.param_groups:
            group.setdefault("param_names", [names.get(p, "") for p in group["params"]])
