"""What only a real GPU can show."""

import pytest
import torch

from hvd_dgc import DGC
from hvd_dgc._torch.distributed import DGCOptimizer
from hvd_dgc.native.abi import Settings
from tests.kernels.cluster import Cluster
from tests.pytorch.helpers import SGD, assert_identical, noise
from tests.threads import on_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def warmed_up(communicator):
    weights = [noise(size, size).float().cuda().requires_grad_() for size in (300_000, 70)]
    optimizer = DGCOptimizer(torch.optim.SGD(weights, **SGD), DGC(0.999), communicator)

    def step():
        for weight in weights:
            weight.grad = weight.detach().sin()
        optimizer.step()

    for _ in range(3):
        step()
    return weights, step


def test_host_neither_waits_nor_allocates_in_steady_state():
    def run(communicator):
        _, step = warmed_up(communicator)
        communicator.share("ready", None)()
        torch.cuda._sleep(4 * 10**9)
        (slept := torch.cuda.Event()).record()
        segments = torch.cuda.memory_stats()["segment.all.allocated"]
        step()
        return slept.query(), torch.cuda.memory_stats()["segment.all.allocated"] - segments

    assert on_ranks(2, run) == [(False, 0)] * 2


def test_work_goes_to_the_current_stream():
    def run(communicator, stream):
        with torch.cuda.stream(stream):
            weights, step = warmed_up(communicator)
            torch.cuda._sleep(10**9)
            step()
            return [weight.detach().cpu() for weight in weights]

    side = torch.cuda.Stream()
    assert_identical(on_ranks(2, lambda c: run(c, side)), on_ranks(2, lambda c: run(c, None)))


def test_more_than_two_to_the_31_values():
    if torch.cuda.mem_get_info()[0] < 60 * 2**30:
        pytest.skip("needs 60 GiB of GPU memory")
    gradient = torch.zeros(2**31 + 5, dtype=torch.float16, device="cuda")
    cluster = Cluster([gradient], "cuda")
    gradient[[3, 2**31 - 1, 2**31 + 4]] = gradient.new_tensor([1, 2, 3])
    cluster.step([[gradient]], Settings(lr=-1), 1 - 1.5 * 2**-31)
    assert cluster.weights[0][0][[3, 2**31 - 1, 2**31 + 4]].tolist() == [0, 2, 3]
