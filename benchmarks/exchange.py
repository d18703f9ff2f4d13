"""Step time and bytes on the wire for DGC and its peers, on a shaped loopback link.

python benchmarks/exchange.py --link 2gbit                    exchange and update alone
python benchmarks/exchange.py --link 2gbit --whole-step 4     with ResNet-50's passes, each stage
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice

import link
import torch
import torch.distributed as dist
from resnet import resnet50
from timing import GRADIENTS, gradient_stream, parameters, print_table
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import hvd_dgc.torch as hvd
from hvd_dgc import DGC, rules
from hvd_dgc.bench.shapes import MODELS

Setup = Callable[[nn.Module], tuple[nn.Module, torch.optim.Optimizer]]


class Supply(torch.autograd.Function):
    """A backward pass that costs nothing: it hands over gradients made beforehand."""

    @staticmethod
    def forward(context: object, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context: object, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None, *context.gradients)
        context.gradients.clear()  # with no other owner, autograd takes them without a copy
        return gradients


class Shapes(nn.Module):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weight.detach() for weight in weights)

    def forward(self, supply: Callable[[], list[Tensor]]) -> Tensor:
        return Supply.apply(supply(), *self.weights)


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4, fused=True)


def horovod(compression: object) -> Setup:
    return lambda model: (model, hvd.DistributedOptimizer(sgd(model), None, compression))


def ddp(power_rank: int = 0) -> Setup:
    def set_up(model: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer]:
        # PowerSGD on Gloo needs the whole model in one bucket.
        bucket = {"bucket_cap_mb": 4000} if power_rank else {}
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, **bucket)
        if power_rank:
            state = powerSGD_hook.PowerSGDState(None, power_rank, start_powerSGD_iter=2)
            wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return wrapped, sgd(model)

    return set_up


def timed_steps(
    template: nn.Module, set_up: Setup, args: argparse.Namespace
) -> Iterator[tuple[float, int]]:
    """Each step's seconds, and all ranks' bytes on the wire meanwhile."""
    model, optimizer = set_up(copy.deepcopy(template))
    stream = gradient_stream(list(model.parameters()), args.gradients, seed=hvd.rank())
    while True:
        optimizer.zero_grad()
        if args.whole_step:
            images = torch.randn(args.whole_step, 3, 224, 224)
            labels = torch.randint(1000, (args.whole_step,))
        else:
            loss = model([next(stream)].pop)
        hvd.barrier()
        before, start = link.bytes_on_wire(), time.perf_counter()
        if args.whole_step:
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        seconds = time.perf_counter() - start
        hvd.barrier()
        yield seconds, link.bytes_on_wire() - before


def measure(
    template: nn.Module, setups: dict[str, Setup], args: argparse.Namespace
) -> dict[str, tuple[float, float]]:
    """Milliseconds a step, and kilobytes that a rank sends in it. The set-ups take turns."""
    idle_rate = link.idle_rate()
    runs = [timed_steps(template, set_up, args) for set_up in setups.values()]
    rounds = list(islice(zip(*runs, strict=True), 3, 3 + args.steps))
    results = {}
    for name, steps in zip(setups, zip(*rounds, strict=True), strict=True):
        seconds, sent = map(statistics.median, zip(*steps, strict=True))
        # Coordination pauses during a long transfer, so this takes off a little too much there.
        results[name] = (1e3 * seconds, (sent - idle_rate * seconds) / hvd.size() / 1e3)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--link", help="a rate for tc, shared by all ranks; by default, no limit")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--model", choices=MODELS, default="resnet50")
    parser.add_argument("--gradients", choices=GRADIENTS, default="normal")
    parser.add_argument("--whole-step", type=int, metavar="BATCH", help="images a rank")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the rows; must include DGC")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    link.launch(args.ranks, args.link)

    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    setups = {"Horovod, dense": horovod(hvd.Compression.none)}
    if args.whole_step:
        template = resnet50()
        setups |= {f"DGC at {s:g}": horovod(DGC(s)) for s in (0, *rules.MOMENTUM.warm_up)}
    else:
        template = Shapes(parameters(MODELS[args.model], torch.float32))
        store = hvd.broadcast_object(tempfile.mkdtemp() if hvd.rank() == 0 else "")
        dist.init_process_group(
            "gloo", f"file://{store}/store", rank=hvd.rank(), world_size=hvd.size()
        )
        setups |= {
            "Horovod, fp16": horovod(hvd.Compression.fp16),
            "DDP, dense": ddp(),
            "DDP, PowerSGD rank 1": ddp(1),
            "DGC, quantize=False": horovod(DGC(0.999, quantize=False)),
            "DGC": horovod(DGC(0.999)),
        }
    torch.manual_seed(hvd.rank())
    setups = {name: setups[name] for name in args.only or setups}
    results = measure(template, setups, args)
    if hvd.rank() == 0:
        unit = "Horovod, dense" if args.whole_step else "DGC"
        rows = [[name, ms, ms / results[unit][0], kb] for name, (ms, kb) in results.items()]
        columns = 3 if args.whole_step else 4  # idle traffic swamps the payload of a long step
        header = ["", "ms", f"over {unit}", "kB a rank"]
        print_table(header[:columns], [row[:columns] for row in rows])


if __name__ == "__main__":
    main()
