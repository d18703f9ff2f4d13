import re

from tests.end_to_end.launch import horovodrun, pytest_on_ranks


def test_torch():
    pytest_on_ranks(2, "ranks_strategy_torch.py")


def test_pipelines_with_replicas():
    pytest_on_ranks(4, "ranks_strategy_torch.py", "-k", "test_pipelines")


def test_keras():
    pytest_on_ranks(2, "ranks_strategy_keras.py")


def test_distribute_starts_horovod_without_tensor_fusion(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        """
import sys, torch, hvd_dgc, hvd_dgc.torch as hvd
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(20)))
strategy = hvd_dgc.DistributedStrategy(fuse_all_reduce_ops=sys.argv[1] == "True")
model, optimizer = hvd.distribute(model, torch.optim.SGD(model.parameters()), strategy)
optimizer.minimize(model(torch.ones(4)).sum())
"""
    )
    for fuses in (True, False):
        timeline = tmp_path / f"{fuses}.json"
        launcher = ("--timeline-filename", timeline, "--cycle-time-ms", 20)
        horovodrun(2, script, fuses, launcher=launcher)
        assert ("MEMCPY_IN_FUSION_BUFFER" in timeline.read_text()) == fuses


def test_example():
    output = horovodrun(2, "examples/torch_strategy.py", "--epochs", 10)
    assert float(re.search(r"Test accuracy ([\d.]+)%", output)[1]) > 90
