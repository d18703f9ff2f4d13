import re
from pathlib import Path

import pytest

from tests.end_to_end.launch import pytest_on_ranks, torchrun

RANKS = Path(__file__).with_name("ranks_ddp.py")


def test_two_ranks():
    pytest_on_ranks(2, RANKS, run=torchrun)


def test_two_levels():
    pytest_on_ranks(4, RANKS, "-k", "two_levels", run=torchrun)


def test_lightning_trains_and_resumes(tmp_path):
    arguments = "examples/lightning_ddp.py", "--folder", tmp_path
    torchrun(2, *arguments, "--epochs", 10)
    output = torchrun(2, *arguments, "--epochs", 15, "--resume", tmp_path / "last.ckpt")
    first, second = re.findall(r"Accuracy ([\d.]+)%; Stats\(step=180, sparsity=0.999", output)
    assert float(first) == float(second) > 90


def test_trainer_trains_and_resumes(tmp_path):
    arguments = "examples/trainer_ddp.py", "--folder", tmp_path
    torchrun(2, *arguments, "--steps", 20)
    output = torchrun(2, *arguments, "--steps", 45, "--resume")
    first, second = re.findall(r"Loss ([\d.]+); Stats\(step=45, sparsity=0.875", output)
    assert float(first) == float(second) == pytest.approx(2.8, abs=0.7)
