"""What a strategy cannot ask for. docs/strategy.md prints these tables."""

import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from hvd_dgc.strategy.options import DistributedStrategy

COMPILE_FLAGS = (
    "enable_auto_fusion",
    "fuse_elewise_add_act_ops",
    "fuse_bn_act_ops",
    "fuse_relu_depthwise_conv",
)
QUEUE_OPTIONS = (
    "send_queue_size",
    "max_merge_var_num",
    "send_wait_times",
    "min_send_grad_num_before_recv",
    "independent_recv_thread",
    "thread_pool_size",
    "use_thread_barrier",
    "runtime_split_send_recv",
)
_SWITCHES = (
    *("dgc", "lars", "lamb", "auto", "localsgd", "amp", "recompute", "gradient_merge", "pipeline"),
    *("sync_batch_norm", "elastic", "hierarchical_allreduce", "fuse_all_optimizer_ops"),
    "sequential_execution",
)

TECHNIQUES: dict[str, Callable[[DistributedStrategy], bool]] = {
    **{name: attrgetter(name) for name in _SWITCHES},
    "geo": lambda s: not s.sync and s.async_k_step > 0,
    "async": lambda s: not s.sync and s.async_k_step <= 0,
    "fusion": lambda s: any(getattr(s, flag) for flag in COMPILE_FLAGS),
}

# The options that only these techniques read.
_DETAILS = {
    ("dgc",): ("dgc_configs",),
    ("lars",): ("lars_configs",),
    ("lamb",): ("lamb_configs",),
    ("localsgd",): ("localsgd_k_step",),
    ("geo", "async"): ("server_num", "async_k_step"),
    ("async",): QUEUE_OPTIONS,
    ("amp",): ("amp_loss_scaling",),
    ("recompute",): ("recompute_checkpoints",),
    ("gradient_merge",): ("gradient_merge_k_step",),
    ("pipeline",): ("pipeline_micro_batch", "pipeline_stages"),
}


class Conflict(NamedTuple):
    technique: str
    others: tuple[str, ...]
    reason: str
    framework: str | None = None  # where it holds, if not in both


_SERVERS = ("geo", "async")
CONFLICTS = (
    Conflict("lars", ("lamb",), "one wraps SGD and the other Adam"),
    Conflict("localsgd", _SERVERS, "each decides when the ranks talk"),
    Conflict("dgc", ("async",), "the servers run the optimizer, and DGC needs it on the workers"),
    Conflict("auto", ("dgc", "localsgd", *_SERVERS), "auto chooses the exchange itself"),
    Conflict(
        "auto", ("elastic", "pipeline"), "auto times all ranks together, once, on the whole model"
    ),
    Conflict("sync_batch_norm", _SERVERS, "workers would wait for each other at every layer"),
    Conflict("elastic", (*_SERVERS, "pipeline"), "a resize would change the ranks' roles"),
    Conflict(
        "hierarchical_allreduce",
        ("localsgd", *_SERVERS, "pipeline", "auto"),
        "those have an exchange of their own",
    ),
    Conflict("hierarchical_allreduce", ("elastic",), "a resize drops the hosts' process sets"),
    Conflict("pipeline", ("localsgd", *_SERVERS), "those need the whole model on each rank"),
    Conflict("pipeline", ("amp",), "the stages would not agree on an overflow"),
    Conflict("fusion", ("sync_batch_norm",), "XLA cannot compile Horovod's ops", "tensorflow"),
    Conflict("fusion", ("sequential_execution",), "XLA needs a graph", "tensorflow"),
)

# Options that must keep their defaults, and why.
_AFTER_BACKWARD = "the update needs the exchange, which needs the whole backward pass"
NO_COUNTERPART = {
    "torch": {"enable_backward_optimizer_op_deps": _AFTER_BACKWARD},
    "tensorflow": {
        "enable_backward_optimizer_op_deps": _AFTER_BACKWARD,
        "pipeline": "Keras has no pipeline schedule",
        "enable_inplace": "TensorFlow reuses buffers by itself, and has no switch for it",
    },
}


def check(strategy: DistributedStrategy, framework: str) -> None:
    changes = strategy.changes()
    for name, reason in NO_COUNTERPART[framework].items():
        if name in changes:
            raise ValueError(f"{name}={changes[name]} does not work in {framework}: {reason}.")
    chosen = {name for name, is_on in TECHNIQUES.items() if is_on(strategy)}
    for technique, others, reason, where in CONFLICTS:
        for other in others:
            if {technique, other} <= chosen and where in (None, framework):
                pair = " cannot be combined with ".join(
                    _spelt(x, strategy) for x in (technique, other)
                )
                raise ValueError(f"{pair}: {reason}.")
    if strategy.recompute and not strategy.recompute_checkpoints:
        raise ValueError("recompute needs recompute_checkpoints: the modules to compute twice.")
    # Not an error, since a script may switch a technique off and leave its settings in place.
    for techniques, names in _DETAILS.items():
        for name in () if chosen.intersection(techniques) else sorted(changes.keys() & names):
            needs = " or ".join(_spelt(technique, strategy) for technique in techniques)
            warnings.warn(f"{name} has no effect without {needs}.", stacklevel=4)


def conflicts_table() -> str:
    rows = ["| technique | not with | reason |", "| --- | --- | --- |"]
    for technique, others, reason, framework in CONFLICTS:
        listed = ", ".join(f"`{other}`" for other in others)
        rows.append(
            f"| `{technique}` | {listed}{f' (in {framework})' * bool(framework)} | {reason} |"
        )
    return "\n".join(rows)


def _spelt(technique: str, strategy: DistributedStrategy) -> str:
    return {
        "geo": "sync=False (geo: async_k_step above 0)",
        "async": "sync=False (async: async_k_step 0)",
        "fusion": next((f"{x} (fusion)" for x in COMPILE_FLAGS if getattr(strategy, x)), ""),
    }.get(technique, technique)
