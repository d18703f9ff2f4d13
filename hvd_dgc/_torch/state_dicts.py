"""The format of `state_dict()`.

"state" holds what is always the same on all ranks, under torch's own names. What may differ is
kept apart under "hvd_dgc", so that no broadcast and no shared file can copy a residual.
"""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from hvd_dgc._torch.binding import LEDGER, STEP
from hvd_dgc.state import FORMAT_VERSION, THIS_PROCESS, check_version, is_estimate, is_own

KEY = "hvd_dgc"
SYNC_KEY, STRATEGY_KEY = "hvd_dgc_sync", "hvd_dgc_strategy"  # added by those wrappers

StateDict = dict[str, Any]


def pack(
    state_dict: StateDict, replicated: Sequence[Collection[str]], rank: int, diverged: bool
) -> StateDict:
    """Splits torch's own form. `replicated` has the names that stay, for each parameter."""
    shared: StateDict = {}
    local: StateDict = {}
    for index, arrays in state_dict["state"].items():
        for name, array in arrays.items():
            part = shared if name in (STEP, LEDGER, *replicated[index]) else local
            part.setdefault(index, {})[name] = array
    extra = {
        "version": FORMAT_VERSION,
        "rank": rank,
        "process": THIS_PROCESS,
        "diverged": diverged,
        "local": local,
    }
    return {**state_dict, "state": shared, KEY: extra}


def unpack(state_dict: StateDict, rank: int) -> list[tuple[StateDict, StateDict]]:
    """For each parameter: the arrays that all ranks share, and those that are this rank's alone."""
    extra = state_dict.get(KEY, {"version": FORMAT_VERSION, "diverged": False, "local": {}})
    check_version(extra["version"])
    parts: list[tuple[StateDict, StateDict]] = []
    for index in (index for group in state_dict["param_groups"] for index in group["params"]):
        shared, local = state_dict["state"].get(index, {}), extra["local"].get(index, {})
        if not extra["diverged"]:
            parts.append((shared | local, {}))
        elif is_own(extra["rank"], extra["process"], rank):
            parts.append((shared, local))
        else:
            parts.append((shared, _estimates(local)))
    return [(_tensors(shared), _tensors(local)) for shared, local in parts]


def for_other_ranks(state_dict: StateDict) -> StateDict:
    """Without the arrays that they could not use."""
    extra = state_dict[KEY]
    if not extra["diverged"]:
        return state_dict
    local = {index: _estimates(arrays) for index, arrays in extra["local"].items()}
    return {**state_dict, KEY: {**extra, "local": local}}


def steps_taken(state_dict: StateDict) -> int:
    return next((int(s[STEP]) for s in state_dict["state"].values() if STEP in s), 0)


def _tensors(arrays: StateDict) -> StateDict:
    return {name: array for name, array in arrays.items() if isinstance(array, Tensor)}


def _estimates(arrays: StateDict) -> StateDict:
    return {name: array for name, array in arrays.items() if is_estimate(name)}
