"""`DistributedStrategy`."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from hvd_dgc import checks
from hvd_dgc.frameworks import framework_of
from hvd_dgc.strategy import files
from hvd_dgc.strategy.configs import Configs, DgcConfigs, LambConfigs, LarsConfigs, unknown
from hvd_dgc.sync import AsyncSGD

FORMAT = "hvd-dgc strategy"

_ALIASES = {"hierachical_allreduce": "hierarchical_allreduce"}  # Fleet's spelling
_LEAST = {"async_k_step": -1, "send_wait_times": 0, "pipeline_stages": 2}


@dataclass(init=False, repr=False)
class DistributedStrategy:
    """The options of `hvd.distribute`, under the names that PaddlePaddle Fleet gives them.

    Set them as attributes or as keywords. docs/strategy.md has their effects.
    """

    dgc: bool = False
    dgc_configs: DgcConfigs = field(default_factory=DgcConfigs)
    lars: bool = False
    lars_configs: LarsConfigs = field(default_factory=LarsConfigs)
    lamb: bool = False
    lamb_configs: LambConfigs = field(default_factory=LambConfigs)
    auto: bool = False

    localsgd: bool = False
    localsgd_k_step: int = 4
    sync: bool = True
    async_k_step: int = 0
    server_num: int = AsyncSGD.servers
    max_merge_var_num: int = AsyncSGD.max_merge_var_num
    send_queue_size: int = AsyncSGD.send_queue_size
    independent_recv_thread: bool = AsyncSGD.independent_recv_thread
    min_send_grad_num_before_recv: int = AsyncSGD.min_send_grad_num_before_recv
    thread_pool_size: int = AsyncSGD.thread_pool_size
    send_wait_times: int = AsyncSGD.send_wait_times
    use_thread_barrier: bool = AsyncSGD.use_thread_barrier
    runtime_split_send_recv: bool = AsyncSGD.runtime_split_send_recv

    amp: bool = False
    amp_loss_scaling: float = 2.0**15
    recompute: bool = False
    recompute_checkpoints: list[Any] = field(default_factory=list)
    gradient_merge: bool = False
    gradient_merge_k_step: int = 1
    pipeline: bool = False
    pipeline_micro_batch: int = 1
    pipeline_stages: int = 2
    sync_batch_norm: bool = False
    elastic: bool = False

    hierarchical_allreduce: bool = False
    nccl_comm_num: int = 1
    fuse_all_reduce_ops: bool = True
    fuse_all_optimizer_ops: bool = False
    enable_auto_fusion: bool = False
    fuse_elewise_add_act_ops: bool = False
    fuse_bn_act_ops: bool = False
    fuse_relu_depthwise_conv: bool = False

    sequential_execution: bool = False
    enable_inplace: bool = True
    num_iteration_per_drop_scope: int = 1
    enable_backward_optimizer_op_deps: bool = True

    def __init__(self, **options: Any) -> None:
        for option in fields(self):
            factory = option.default_factory
            vars(self)[option.name] = factory() if callable(factory) else option.default
        for name, value in options.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        name = _ALIASES.get(name, name)
        vars(self)[name] = _checked(name, value, like=self._option(name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Python and its tools probe for these
            raise AttributeError(name)
        return self._option(_ALIASES.get(name, name))

    def __repr__(self) -> str:
        """The options that are not at their defaults."""
        lines = "".join(f"\n    {name}={value!r}," for name, value in self.changes().items())
        return f"DistributedStrategy({lines}{lines and chr(10)})"

    def changes(self) -> dict[str, Any]:
        defaults = vars(DistributedStrategy())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def to_dict(self) -> dict[str, Any]:
        """All options as JSON values, so that a later change of a default cannot alter a run."""
        options = {}
        for name, value in vars(DistributedStrategy(**vars(self))).items():
            try:
                options[name] = json.loads(json.dumps(value, default=lambda array: array.tolist()))
            except AttributeError:
                raise ValueError(
                    f"{name} holds objects. To save it, give names in their place."
                ) from None
        return options

    def save(self, path: files.File) -> None:
        files.write(path, FORMAT, self.to_dict())

    @classmethod
    def load(cls, path: files.File) -> "DistributedStrategy":
        """Options that the file leaves out take their defaults."""
        options = files.read(path, FORMAT)
        try:
            return cls(**options)
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None

    def _option(self, name: str) -> Any:
        if name not in vars(self):
            raise AttributeError(unknown("DistributedStrategy", name, vars(self)))
        return vars(self)[name]


def _checked(name: str, value: Any, like: object) -> Any:
    match like:
        case bool():
            return checks.switch(name, value)
        case int():
            return checks.whole_number(name, value, least=_LEAST.get(name, 1))
        case float():
            return checks.number(name, value, positive=True)
        case Configs():
            return like.checked(value)
    problem = TypeError(f"{name} must be a list of modules or their names, not {value!r}")
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise problem
    modules = list(value)
    try:
        [framework_of(module) for module in modules if not isinstance(module, str)]
    except TypeError:
        raise problem from None
    return modules
