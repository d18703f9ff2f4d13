import numpy as np
import pytest
import torch

from hvd_dgc import rules
from hvd_dgc._torch.kernels import Kernels
from hvd_dgc.exchange import Seat
from hvd_dgc.native.abi import TILE, Note, Settings
from hvd_dgc.plan import GatherPlan
from hvd_dgc.split import SplitPlan
from tests.kernels.cluster import Cluster, noise, numpy
from tests.threads import on_ranks

SIZES = (TILE + 500, 300, 40, 7, 150)


def train(kind, rule, settings, sparsity, device, steps=2, ranks=3):
    weights = [noise(size, size, dtype=torch.float64) for size in SIZES]
    cluster = Cluster(weights, device, ranks, rule, min_size=100, quantize=True, exclude=["w4"])

    def run(communicator):
        rank = communicator.rank
        plan = kind(rule, cluster.specs, sparsity, Seat(rank, ranks))
        kernels = Kernels(plan, cluster.weights[rank], cluster.state[rank], cluster.ledgers[rank])
        for step in range(steps):
            gradients = [
                noise((step, rank), size, dtype=torch.float64).to(device) for size in SIZES
            ]
            kernels.load(gradients, [settings], step=step, audit=True)
            plan.run(kernels, communicator, "test")
            kernels.raise_device_fault()
        assert communicator.bytes_sent == steps * plan.message_bytes

    on_ranks(ranks, run)
    for replica in zip(cluster.weights, cluster.ledgers, strict=True):
        torch.testing.assert_close(
            replica, (cluster.weights[0], cluster.ledgers[0]), rtol=0, atol=0
        )
    return cluster, [
        numpy(after) - numpy(before)
        for before, after in zip(weights, cluster.weights[0], strict=True)
    ]


def test_what_the_second_selection_drops_stays_in_a_residual(device):
    cluster, changes = train(
        SplitPlan, rules.PLAIN, Settings(lr=-1), 0.999, device, steps=1, ranks=9
    )
    assert np.count_nonzero(changes[0]) == 6 * 9 * 8
    for index, size in enumerate(SIZES):
        mean = np.mean([numpy(noise((0, rank), size, dtype=torch.float64)) for rank in range(9)], 0)
        held = (
            np.mean([cluster.array("residual", rank, index) for rank in range(9)], 0)
            if index < 4
            else 0
        )
        np.testing.assert_allclose(changes[index] + held, mean, atol=1e-12)


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        (rules.LARS, Settings(0.1, 0.9, decay=0.01, trust=0.1, velocity=True)),
        (rules.LAMB, Settings(0.1, 0.9, 0.999, 1.0, shrink=0.1, trust=1.0)),
    ],
    ids=["LARS", "LAMB"],
)
def test_ranges_of_a_tensor_share_its_norms(rule, settings, device):
    (split, ours), (gathered, theirs) = (
        train(kind, rule, settings, 0.5, device) for kind in (SplitPlan, GatherPlan)
    )
    fields = [Note.AGE, Note.COMPRESSED, Note.WEIGHT_NORM]
    torch.testing.assert_close(
        split.ledgers[0][:, fields], gathered.ledgers[0][:, fields], rtol=0.05, atol=0
    )
    assert np.linalg.norm(ours[0]) == pytest.approx(np.linalg.norm(theirs[0]), rel=0.3)
    assert np.corrcoef(ours[0], theirs[0])[0, 1] > 0.9
