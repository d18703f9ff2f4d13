"""The part of `hvd.distribute` that is the same in every framework."""

import os
import platform
import socket
import sys
from collections.abc import Mapping
from typing import Any

from hvd_dgc import agreement
from hvd_dgc.courier import Courier
from hvd_dgc.environment import framework_versions, installed_version
from hvd_dgc.errors import ExchangeError
from hvd_dgc.layerwise import LAMB, LARS
from hvd_dgc.rules import Rule
from hvd_dgc.strategy import auto, limits
from hvd_dgc.strategy.configs import unknown
from hvd_dgc.strategy.job import DistributedJobInfo
from hvd_dgc.strategy.options import DistributedStrategy
from hvd_dgc.sync import AsyncSGD, GeoSGD, LocalSGD, Sync
from hvd_dgc.timing import Trials
from hvd_dgc.topology import is_elastic
from hvd_dgc.version import __version__


class Builder:
    """Checks a strategy, starts Horovod if need be, and builds the pieces that it names.

    `modules` are the model's, by name. The user's strategy is left as it is.
    """

    def __init__(
        self,
        strategy: DistributedStrategy,
        framework: str,
        hvd: Any,
        courier: Courier,
        modules: Mapping[str, Any],
    ) -> None:
        if not isinstance(strategy, DistributedStrategy):
            raise TypeError(f"strategy must be a DistributedStrategy, not {strategy!r}")
        self.strategy = strategy = DistributedStrategy(**vars(strategy))
        self._hvd, self._courier = hvd, courier
        self._auto_report: str | None = None
        limits.check(strategy, framework)
        if strategy.recompute:
            strategy.recompute_checkpoints = [
                _name(x, modules) for x in strategy.recompute_checkpoints
            ]
        self.recomputed = [modules[x] for x in strategy.recompute_checkpoints if strategy.recompute]
        self._start_horovod()
        # A worker that joins an elastic job is here alone.
        own = {"rank": courier.rank, "host": socket.gethostname()}
        self._ranks = [own] if is_elastic() else courier.gather(own)
        if not is_elastic():
            self._compare_strategies()

    @property
    def passes(self) -> int:
        return self.strategy.gradient_merge_k_step if self.strategy.gradient_merge else 1

    @property
    def compiles(self) -> bool:
        return limits.TECHNIQUES["fusion"](self.strategy)

    @property
    def uses_kernels(self) -> bool:
        """Whether this package's fused kernels take the optimizer's step."""
        s = self.strategy
        return s.lars or s.lamb or (s.dgc and self.sync() is None)

    def layerwise(self, optimizer: Any) -> Any:
        if self.strategy.lars:
            return LARS(optimizer, **self.strategy.lars_configs)
        return LAMB(optimizer, **self.strategy.lamb_configs) if self.strategy.lamb else optimizer

    def compression(self) -> Any:
        if not self.strategy.dgc:
            return self._hvd.Compression.none
        two_levels = {"hierarchical": True} if self.strategy.hierarchical_allreduce else {}
        return self.strategy.dgc_configs.build(**two_levels)

    def sync(self) -> Sync | None:
        s = self.strategy
        if s.sync:
            return LocalSGD(s.localsgd_k_step) if s.localsgd else None
        if s.async_k_step > 0:
            return GeoSGD(s.async_k_step, s.server_num)
        return AsyncSGD(s.server_num, **{name: getattr(s, name) for name in limits.QUEUE_OPTIONS})

    def resolve_auto(self, rule: Rule | None, trials: Trials) -> None:
        warm_up, self._auto_report = auto.choose(self._courier, rule, trials)
        self.strategy.auto, self.strategy.dgc = False, bool(warm_up)
        self.strategy.dgc_configs = {"sparsity": warm_up} if warm_up else {}  # type: ignore[assignment]
        if self._courier.rank == 0:
            print(self._auto_report, file=sys.stderr)

    def job_info(self, optimizer: str, model_before: str, model_after: str) -> DistributedJobInfo:
        workers = len(self._ranks) - (0 if self.strategy.sync else self.strategy.server_num)
        others = {name: installed_version(name) for name in ("horovod", "keras", "numpy")}
        versions = {"hvd-dgc": __version__, "python": platform.python_version()}
        versions |= framework_versions() | {name: x for name, x in others.items() if x}
        return DistributedJobInfo(
            self._ranks[:workers],
            self._ranks[workers:],
            versions,
            optimizer,
            self.strategy,
            self._auto_report,
            model_before,
            model_after,
        )

    def _start_horovod(self) -> None:
        """Horovod reads these variables once, and ignores those that its build cannot honour."""
        s, hvd = self.strategy, self._hvd
        wanted = {}
        if not s.fuse_all_reduce_ops:
            wanted["fuse_all_reduce_ops"] = "HOROVOD_FUSION_THRESHOLD", "0"
        if s.nccl_comm_num > 1:
            if not hvd.nccl_built():
                raise ValueError("nccl_comm_num needs NCCL, and this Horovod was built without it.")
            wanted["nccl_comm_num"] = "HOROVOD_NUM_NCCL_STREAMS", str(s.nccl_comm_num)
        if s.hierarchical_allreduce and not s.dgc:
            if not (
                hvd.nccl_built()
                and hvd.mpi_built()
                and "HOROVOD_GLOO_RENDEZVOUS_ADDR" not in os.environ
            ):
                raise ValueError(
                    "hierarchical_allreduce needs dgc, or a job with both NCCL and MPI."
                )
            wanted["hierarchical_allreduce"] = "HOROVOD_HIERARCHICAL_ALLREDUCE", "1"
        for option, (variable, value) in wanted.items():
            if hvd.is_initialized() and os.environ.get(variable) != value:
                raise ValueError(
                    f"It is too late to set {option}. Leave hvd.init() to hvd.distribute, or start "
                    f"the job with {variable}={value}."
                )
            os.environ[variable] = value
        if not hvd.is_initialized():
            hvd.init()

    def _compare_strategies(self) -> None:
        # The configs may hold functions, which differ by address. Their classes compare them.
        options = vars(self.strategy).items()
        facts = {name: repr(value) for name, value in options if not name.endswith("_configs")}
        if difference := agreement.first_difference(self._courier.gather(facts)):
            raise ExchangeError(difference)


def _name(module: Any, modules: Mapping[str, Any]) -> str:
    if isinstance(module, str):
        if module not in modules:
            raise ValueError(f"In recompute_checkpoints: {unknown('the model', module, modules)}")
        return module
    for name, candidate in modules.items():
        if candidate is module:
            return name
    raise ValueError(
        f"recompute_checkpoints has a {type(module).__name__} that is not in the model."
    )
