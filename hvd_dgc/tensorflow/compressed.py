"""The Keras optimizer that `compression=DGC(...)` gives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

from hvd_dgc import agreement, exclusion
from hvd_dgc._keras.optimizer import Fused, name_of, rebuilt
from hvd_dgc._keras.state import VERSION_KEY
from hvd_dgc.engine import Engine, Stats
from hvd_dgc.errors import ExchangeError
from hvd_dgc.options import Options
from hvd_dgc.plan import Plan
from hvd_dgc.state import is_estimate
from hvd_dgc.tensorflow import broadcasting
from hvd_dgc.tensorflow.distributed import Distributed


class Compressed(Distributed, Fused):
    """Trains with Deep Gradient Compression."""

    _options: Options
    _has_compared = False

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        exclusion.warn_of_idle_patterns(self._options.exclude, list(map(name_of, variables)))
        self._last_engine = self._engine()
        self._last_engine.announce(self._options, self._rank)
        with tf.init_scope(), tf.device("CPU"):
            # A variable, so that the warm-up can be stretched after a step has been traced.
            self.__dict__["_schedule_starts"] = tf.Variable(
                self._stage_starts(), dtype=tf.int64, trainable=False
            )
        broadcasting.register(self._state.step, self._share_local_state)

    def stats(self) -> Stats:
        """The sparsity and traffic of this rank's last step."""
        step = int(self._state.step) if self.built else 0
        if step == 0:
            return Stats(0, 0.0, 0, 0, "allreduce")
        plan = self._last_engine.plan(step - 1)
        averaged = sum(
            row.size * (2 if row.dtype.name == "float16" else row.dtype.state.itemsize)
            for row in plan.layouts[0].rows
        )
        sent = plan.message_bytes + averaged * plan.averaged if self._communicator.size > 1 else 0
        return Stats.of(step, plan, sent)

    def spread_warm_up(self, steps: int) -> None:
        """Sets `rampup_step` anew."""
        self._options = replace(self._options, rampup_step=steps)
        self._plan_again()

    def follow_resize(self) -> None:
        super().follow_resize()
        self._has_compared = False
        self._plan_again()

    def load_own_variables(self, store: Any) -> None:
        if VERSION_KEY in set(store.keys()) or "0" not in set(store.keys()) or not self.built:
            super().load_own_variables(store)
        else:
            plain = rebuilt(type(self).__bases__[-1], self)
            plain.build(self._trainable_variables)
            plain.load_own_variables(store)
            self.continue_from(plain)

    def _plan_again(self) -> None:
        if self.built:
            self._engines.clear()
            self._last_engine = self._engine()
            self._schedule_starts.assign(self._stage_starts())

    def _stage_starts(self) -> list[int]:
        return [start for start, _ in self._options.schedule(self._method.rule(self)).stages]

    def _compare_ranks(self, engine: Engine) -> None:
        """Once, before the first step is traced or run. Later differences show in the payloads."""
        with tf.init_scope():
            facts = agreement.encode(engine.description(int(self._state.step), with_names=False))
        by_rank = agreement.decode(self._communicator.allgather_bytes(facts))
        if difference := agreement.first_difference(by_rank):
            raise ExchangeError(difference)
        self._has_compared = True

    def _take_step(self, engine: Engine, gradients: list[tf.Tensor], settings: tf.Tensor) -> None:
        if not self._has_compared and self._communicator.size > 1:
            self._compare_ranks(engine)
        self._last_engine = engine
        plans = [engine.plans[sparsity] for _, sparsity in engine.schedule.stages]
        sparse = [plan for plan in plans if not plan.averaged]
        with tf.device("CPU"):
            stages_begun = tf.reduce_sum(
                tf.cast(self._schedule_starts <= self._state.step, tf.int32)
            )
            sparse_stage = stages_begun - 1 - (len(plans) - len(sparse))

        def run(plan: Plan, tables: list[Any], inputs: list[tf.Tensor]) -> None:
            kernels = self._kernels(engine, plan, tables, inputs, settings)
            engine.step(plan, kernels, self._two_level or self._communicator)

        def dense_step() -> None:
            tables = [layout.table for layout in plans[0].layouts]
            run(plans[0], tables, self._communicator.average(gradients))

        def sparse_step() -> None:
            by_call = zip(*(plan.layouts for plan in sparse), strict=True)
            with tf.device("CPU"):
                tables = [
                    tf.gather(np.stack([x.table for x in layouts]), sparse_stage)
                    for layouts in by_call
                ]
            inputs = self._two_level.host.average(gradients) if self._two_level else gradients
            # The densest stage needs every collective that another does.
            run(min(sparse, key=lambda plan: plan.sparsity), tables, inputs)

        if sparse and plans[0].averaged:
            tf.cond(sparse_stage < 0, dense_step, sparse_step)
        else:
            (sparse_step if sparse else dense_step)()

    def _share_local_state(self, root_rank: int, process_set: hvd.ProcessSet) -> None:
        """Before its position is broadcast: takes the root's momentum if it is still the common
        one. Otherwise drops what belongs to another position, and borrows the root's variance."""
        step = self._state.step.read_value()
        root_step = broadcasting.roots_value(step, "dgc_step", root_rank, process_set)
        schedule = self._engine().schedule
        first_sparse = min((start for start, sparsity in schedule.stages if sparsity), default=0)
        for index, (slot, variable) in enumerate(self._state.local_slots()):
            value = tf.where(step == root_step, variable, tf.zeros_like(variable))
            if first_sparse or is_estimate(slot.name):
                roots = broadcasting.roots_value(
                    variable, f"dgc_local{index}", root_rank, process_set
                )
                borrows = (step != root_step) & is_estimate(slot.name)
                value = tf.where(borrows | (root_step <= first_sparse), roots, value)
            variable.assign(value)

    def _saved_arguments(self) -> dict[str, Any]:
        return {"dgc": self._saved_options(self._options)}
