"""LARS and LAMB, which scale each tensor's step by a trust ratio. Neither needs Horovod."""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from hvd_dgc import checks, exclusion
from hvd_dgc.frameworks import framework_of
from hvd_dgc.native.abi import Settings


def LARS(
    optimizer: Any,
    lars_coeff: float = 0.001,
    lars_weight_decay: float | None = None,
    epsilon: float = 0.0,
    rescale_grad: float = 1.0,
    clip: bool = False,
    exclude: exclusion.Exclude | None = None,
) -> Any:
    """Layer-wise adaptive rate scaling (You et al., 2017) for a torch or Keras SGD.

    Args:
        optimizer: Gives the learning rate, the momentum and Nesterov's switch.
        lars_coeff: A step's length as a share of the tensor's norm, at a learning rate of 1.
        lars_weight_decay: By default, the optimizer's own.
        epsilon: Added to the denominator of the trust ratio.
        rescale_grad: Multiplies the gradients first.
        clip: Never step further than plain SGD would (LARC).
        exclude: Parameters that get neither the ratio nor decay: name patterns, or a predicate of
            `(name)` or `(name, parameter)`. By default, those of fewer than two dimensions.
    """
    options = checked_lars_options(locals())
    return _module_for(optimizer).lars(optimizer, options, exclusion.checked(exclude))


def LAMB(optimizer: Any, exclude: exclusion.Exclude | None = None) -> Any:
    """Layer-wise adaptive moments (You et al., 2019) for a torch or Keras Adam or AdamW.

    The optimizer's weight decay joins the update, as AdamW's does. `exclude` is as for `LARS`.
    """
    return _module_for(optimizer).lamb(optimizer, exclusion.checked(exclude))


def checked_lars_options(options: Mapping[str, Any]) -> dict[str, Any]:
    decay = options["lars_weight_decay"]
    return {
        "lars_coeff": checks.number("lars_coeff", options["lars_coeff"], positive=True),
        "lars_weight_decay": decay if decay is None else checks.number("lars_weight_decay", decay),
        "epsilon": checks.number("epsilon", options["epsilon"]),
        "rescale_grad": checks.number("rescale_grad", options["rescale_grad"], positive=True),
        "clip": checks.switch("clip", options["clip"]),
    }


def lars_settings(
    sgd: Settings, options: Mapping[str, Any], *, adapts: bool, decays: bool
) -> Settings:
    own_decay, lars_decay = sgd.decay + sgd.shrink, options["lars_weight_decay"]
    return sgd._replace(
        decay=(own_decay if lars_decay is None else lars_decay) * decays,
        shrink=0.0,
        epsilon=options["epsilon"],
        gradient_scale=sgd.gradient_scale * options["rescale_grad"],
        trust=options["lars_coeff"] * adapts,
        trust_clip=options["clip"],
        velocity=True,
    )


def lamb_settings(adam: Settings, *, adapts: bool, decays: bool) -> Settings:
    decay = (adam.decay + adam.shrink) * decays
    return adam._replace(decay=0.0, shrink=decay, trust=float(adapts), raw_epsilon=False)


def is_bias_or_norm(_: str, parameter: Any) -> bool:
    return len(parameter.shape) < 2


def _module_for(optimizer: Any) -> ModuleType:
    package = "_torch" if framework_of(optimizer) == "torch" else "_keras"
    return import_module(f"hvd_dgc.{package}.layerwise")
