"""Rules: what a step adds to the residual, and the state that this takes.

The arithmetic is in native/formulas.h.
"""

from dataclasses import dataclass

from hvd_dgc.native.abi import Column, Settings

WARM_UP_STAGES = 5


@dataclass(frozen=True)
class Moment:
    """An array of optimizer state, and what the kernels use it as in dense and sparse steps."""

    name: str
    dense: Column
    sparse: Column


@dataclass(frozen=True)
class Rule:
    name: str
    moments: tuple[Moment, ...]
    warm_up: tuple[float, ...] = (0.75, 0.9375, 0.984375, 0.996, 0.999)
    adam: bool = False
    adaptive: bool = False
    overshoot: int = 0  # percent by which a selected value is sent ahead of its residual

    @property
    def sketches_each_tensor(self) -> bool:
        """Whether a sparse tensor's step size depends on the norm of its own mean gradient."""
        return self.adam or self.adaptive


PLAIN = Rule("SGD", ())
MOMENTUM = Rule("SGD", (Moment("momentum_buffer", Column.MOMENTUM, Column.MOMENTUM),))
LARS = Rule("LARS", (Moment("velocity", Column.MOMENTUM, Column.MOMENTUM),), adaptive=True)

VARIANCE = Moment("exp_avg_sq", Column.VARIANCE, Column.VARIANCE)
# In sparse steps the residual takes the place of the first moment.
_ADAM_MOMENTS = (Moment("exp_avg", Column.MOMENTUM, Column.RESIDUAL), VARIANCE)
_ADAM_WARM_UP = (0.75, 0.875, 0.9375, 0.97, 0.99)
ADAM = Rule("Adam", _ADAM_MOMENTS, _ADAM_WARM_UP, adam=True, overshoot=50)
LAMB = Rule("LAMB", _ADAM_MOMENTS, _ADAM_WARM_UP, adam=True, overshoot=50, adaptive=True)

# LocalSGD and GeoSGD send seldom, so at 0.999 a value would wait longer than most runs last.
WEIGHT_CHANGE = Rule("a change of the weights", (), _ADAM_WARM_UP)

# At this rate, a step of plain SGD adds the mean of what was sent to the weights.
ADD_MEAN = [Settings(lr=-1.0)]
