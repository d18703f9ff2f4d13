import re
from pathlib import Path

import pytest

from tests.end_to_end.launch import horovodrun, pytest_on_ranks

JOB = Path(__file__).with_name("served_job.py")


def test_torch():
    pytest_on_ranks(4, "ranks_sync_torch.py")


def test_keras():
    pytest_on_ranks(3, "ranks_sync_keras.py")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("geo", "kill", 2), "A worker or server has died"),
        (("async", "kill", 0), "A worker or server has died"),
        (("geo", "raise", 1), "Rank 1 exited before training was finished"),
    ],
)
def test_a_dead_rank_is_an_error_on_the_others(arguments, message):
    output = horovodrun(3, JOB, *arguments, succeeds=False, timeout=60)
    assert len(set(re.findall(rf"\[(\d)\]<stderr>:.*ExchangeError: {message}", output))) == 2, (
        output
    )


def test_an_idle_server_sleeps_and_does_not_stall():
    launcher = ("--stall-check-warning-time-seconds", 1)
    output = horovodrun(3, JOB, "geo", "idle", 0, launcher=launcher)
    assert "waiting for remainder of ranks" not in output
    assert float(re.search(r"server: ([\d.]+) of a core in serve", output)[1]) < 0.2


@pytest.mark.parametrize(
    ("example", "pattern", "least"),
    [("torch_click_through.py", "AUC", 0.75), ("keras_text_matching.py", "Pair accuracy", 0.75)],
)
def test_examples_learn_on_two_servers_and_two_workers(example, pattern, least):
    output = horovodrun(4, f"examples/{example}", "--steps", 500)
    assert float(re.search(rf"{pattern} ([\d.]+);", output)[1]) > least
