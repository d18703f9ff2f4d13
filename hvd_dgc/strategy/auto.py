"""`auto`: dense training or a sparsity, by timing both."""

from hvd_dgc import timing
from hvd_dgc.compressor import DGC
from hvd_dgc.courier import Courier
from hvd_dgc.rules import Rule

CANDIDATES = (0.9, 0.99, 0.999)
LEAST_SAVING = 0.005  # seconds a step; a backward pass hides as much
NEAR_ENOUGH = 1.25  # a lower sparsity is safer, and is taken if it is this near the fastest


def choose(courier: Courier, rule: Rule | None, trials: timing.Trials) -> tuple[list[float], str]:
    """A warm-up list, which is empty for dense training, and the reason for it.

    `rule` is that of the user's optimizer, if DGC supports it.
    """
    if courier.size == 1 or rule is None:
        why = "there is one worker" if rule else "DGC does not support this optimizer"
        return [], f"auto chose dense training, since {why}."
    dense, _ = timing.dense_seconds(courier, trials, longest=0.6)
    sparse: dict[float, float] = {}
    for sparsity in (s for s in reversed(CANDIDATES) if s <= rule.warm_up[-1]):
        sparse[sparsity] = timing.median_seconds(courier, trials.step(DGC(sparsity)), budget=0.5)
        if sparse[sparsity] > NEAR_ENOUGH * min(sparse.values()):
            break
    sparsity = min(
        s for s, seconds in sparse.items() if seconds <= NEAR_ENOUGH * min(sparse.values())
    )
    timed = ", ".join(f"{1e3 * seconds:.1f} ms at {s:g}" for s, seconds in sparse.items())
    facts = f"A dense exchange takes {1e3 * dense:.1f} ms, and a step of DGC {timed}"
    if dense < max(2 * sparse[sparsity], sparse[sparsity] + LEAST_SAVING):
        return [], f"auto chose dense training. {facts}, which saves too little."
    warm_up = [*(s for s in rule.warm_up if s < sparsity), sparsity]
    return (
        warm_up,
        f"auto chose sparsity {sparsity:g}, the lowest that is near the fastest. {facts}.",
    )
