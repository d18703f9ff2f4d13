"""Real training by two processes over torch.distributed. They share the GPU if there is one."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from hvd_dgc import DGC
from hvd_dgc._torch.process_group import ProcessGroupCommunicator
from tests.pytorch.helpers import SMALL, assert_replicas_agree, loss_of, perceptron, train, wrap
from tests.threads import on_ranks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIONS = {"sparsity": [0.5, 0.9], "rampup_begin_step": 2, "rampup_step": 10, **SMALL}


def trained(communicator, device):
    model = perceptron().to(device)
    optimizer = wrap(model, DGC(**OPTIONS, quantize=False), communicator)
    weights = train(model, optimizer, communicator.rank, range(60))
    assert loss_of(model, 999) < 0.8 * loss_of(perceptron().to(device), 999)
    return [weight.cpu() for weight in weights]


def process(rank, folder):
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    torch.save(trained(ProcessGroupCommunicator(), DEVICE), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.timeout(180)
def test_same_training_as_on_the_cpu(tmp_path):
    torch.multiprocessing.spawn(process, (tmp_path,), nprocs=2)
    replicas = [torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2)]
    assert_replicas_agree(replicas)
    torch.testing.assert_close(replicas[0], on_ranks(2, lambda c: trained(c, "cpu"))[0])
