"""A step's GPU time and wall time, beside torch's fused optimizers and torch.topk.

python benchmarks/gpu.py
"""

import argparse
from collections.abc import Callable

import torch
from local import SGD, Replay, TopkDGC
from timing import gradient_stream, median_ms, parameters, print_table
from torch import Tensor

from hvd_dgc import DGC, LAMB, LARS
from hvd_dgc._torch.distributed import DGCOptimizer
from hvd_dgc.bench.shapes import MODELS

Step = Callable[[], object]


def kernel_ms(feed: Step, step: Step, repeats: int = 5) -> dict[str, float]:
    """The GPU's time in each kernel and copy of a step."""
    totals: dict[str, float] = {}
    for _ in range(repeats):
        feed()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
        for event in profile.key_averages():
            share = event.self_device_time_total / 1e3 / repeats
            totals[event.key] = totals.get(event.key, 0) + share
    return totals


def compare(weights: list[Tensor], steps: dict[str, Step]) -> dict[str, dict[str, float]]:
    gradients = gradient_stream(weights, "normal")

    def feed(_: str = "") -> None:
        for weight, gradient in zip(weights, next(gradients), strict=True):
            weight.grad = gradient
        torch.cuda.synchronize()

    waited = {name: lambda s=step: (s(), torch.cuda.synchronize()) for name, step in steps.items()}
    wall = median_ms(feed, waited, 20)
    kernels = {name: kernel_ms(feed, step) for name, step in steps.items()}
    unit = sum(next(iter(kernels.values())).values())
    gpu = {name: sum(times.values()) for name, times in kernels.items()}
    rows = [[name, gpu[name], gpu[name] / unit, wall[name]] for name in steps]
    print_table(["", "GPU ms", "over the first", "wall ms"], rows)
    return kernels


def copy_bandwidth() -> float:
    """Bytes read and written in a millisecond."""
    source, target = torch.randn(2, 2**28, device="cuda")
    return 2 * source.nbytes / sum(kernel_ms(lambda: None, lambda: target.copy_(source)).values())


def dgc_steps(weights: list[Tensor], sparsity: float) -> dict[str, Step]:
    def dgc() -> DGCOptimizer:
        return DGCOptimizer(torch.optim.SGD(weights, **SGD), DGC(sparsity), Replay())

    scaled, scaler = dgc(), torch.amp.GradScaler("cuda")
    scaler.scale(torch.ones((), device="cuda"))
    return {
        "SGD(fused=True)": torch.optim.SGD(weights, **SGD, fused=True).step,
        "torch.topk": TopkDGC(weights, sparsity).step,
        "DGC": dgc().step,
        "DGC with a loss scaler": lambda: (scaler.step(scaled), scaler.update()),
    }


def lars_steps(weights: list[Tensor]) -> dict[str, Step]:
    velocities = [torch.zeros_like(weight) for weight in weights]

    @torch.no_grad()
    def with_foreach() -> None:
        gradients, decay = [weight.grad for weight in weights], SGD["weight_decay"]
        w, g = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
        steps = torch._foreach_add(gradients, weights, alpha=decay)
        torch._foreach_mul_(steps, (SGD["lr"] * 0.001 * w / (g + decay * w)).unbind())
        torch._foreach_mul_(velocities, SGD["momentum"])
        torch._foreach_add_(velocities, steps)
        torch._foreach_sub_(weights, velocities)

    return {
        "SGD(fused=True)": torch.optim.SGD(weights, **SGD, fused=True).step,
        "LARS with foreach": with_foreach,
        "LARS compiled": torch.compile(with_foreach),
        "LARS": LARS(torch.optim.SGD(weights, **SGD)).step,
    }


def lamb_steps(weights: list[Tensor]) -> dict[str, Step]:
    means, variances = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))

    @torch.no_grad()
    def with_foreach() -> None:
        gradients = [weight.grad for weight in weights]
        torch._foreach_lerp_(means, gradients, 0.1)
        torch._foreach_mul_(variances, 0.999)
        torch._foreach_addcmul_(variances, gradients, gradients, 0.001)
        deviations = torch._foreach_sqrt(variances)
        torch._foreach_add_(deviations, 1e-8)
        steps = torch._foreach_div(means, deviations)
        torch._foreach_add_(steps, weights, alpha=0.01)
        w, r = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, steps))
        torch._foreach_mul_(steps, (0.001 * w / r).unbind())
        torch._foreach_sub_(weights, steps)

    return {
        "AdamW(fused=True)": torch.optim.AdamW(weights, fused=True).step,
        "LAMB with foreach": with_foreach,
        "LAMB compiled": torch.compile(with_foreach),
        "LAMB": LAMB(torch.optim.AdamW(weights)).step,
        "DGC with AdamW": DGCOptimizer(torch.optim.AdamW(weights), DGC(0.99), Replay()).step,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", choices=MODELS, nargs="+", default=["resnet50", "gpt2", "gpt2-1b"]
    )
    args = parser.parse_args()
    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()} copies {bandwidth / 1e9:.2f} TB/s.")
    for model in args.model:
        weights = parameters(MODELS[model], torch.float32, "cuda")
        for sparsity in (0.999, 0.99):
            print(f"\n{model} at {sparsity}")
            kernels = compare(weights, dgc_steps(weights, sparsity))["DGC"]
            main_pass = sum(ms for name, ms in kernels.items() if "read_gradients" in name)
            share = 6 * sum(weight.nbytes for weight in weights) / main_pass / bandwidth
            print(f"The main pass reaches {share:.0%} of the copy bandwidth.")
        for steps in (lars_steps, lamb_steps):
            print(f"\n{model}")
            compare(weights, steps(weights))


if __name__ == "__main__":
    main()
