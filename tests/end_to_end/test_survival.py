import json

import pytest

from tests.end_to_end.launch import horovodrun, pytest_on_ranks

FRAMEWORKS = ["torch", "keras"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("ranks", "tests"), [(2, ""), (1, "version_1"), (4, "version_1")])
def test_checkpoints(framework, ranks, tests, monkeypatch):
    monkeypatch.setenv("FRAMEWORK", framework)
    pytest_on_ranks(ranks, "ranks_checkpoints.py", "-k", tests)


@pytest.mark.parametrize("framework", [*FRAMEWORKS, "strategy"])
def test_elastic_job_loses_a_worker_and_gains_one(framework, tmp_path):
    # Every address is this machine's loopback, so "ssh" only has to run its last argument.
    (tmp_path / "hosts").write_text("localhost:2\n127.0.0.1:1\n")
    for name, command in (
        ("discover", 'cat "$(dirname "$0")/hosts"'),
        ("ssh", 'bash -c "${@: -1}"'),
    ):
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{command}\n")
        (tmp_path / name).chmod(0o755)
    launcher = (
        "--min-np",
        2,
        "--max-np",
        3,
        "--host-discovery-script",
        tmp_path / "discover",
        "--network-interfaces",
        "lo",
    )
    horovodrun(
        3,
        "-m",
        "tests.end_to_end.elastic_job",
        framework,
        tmp_path,
        launcher=launcher,
        tools=tmp_path,
        timeout=150,
    )

    logs = [list(map(json.loads, log.read_text().splitlines())) for log in tmp_path.glob("*.log")]
    finished = [log for log in logs if log[-1]["batch"] > 12]
    assert (len(logs), len(finished)) == (4, 3)
    assert len({log[-1]["weights"] for log in finished}) == 1
    (newcomer,) = (log for log in finished if log[0]["batch"])
    assert newcomer[0]["residual"] == 0
    for log in (log for log in finished if log is not newcomer):
        restarts = [i for i, entry in enumerate(log) if entry["event"] == "start"][1:]
        assert [log[i]["size"] for i in restarts] == [2, 3]
        assert all(log[i]["residual"] == log[i - 1]["residual"] > 0 for i in restarts)
