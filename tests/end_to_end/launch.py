import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def horovodrun(
    ranks, *arguments, two_hosts=False, launcher=(), tools=None, succeeds=True, timeout=300
):
    """Runs Python with these arguments on each rank, and returns all output."""
    program = Path(sys.executable).with_name("horovodrun")
    start = [Path(__file__).with_name("two_hosts.sh"), program] if two_hosts else [program]
    path = os.pathsep.join(map(str, filter(None, (tools, os.environ["PATH"]))))
    command = [*start, "--gloo", "-np", ranks, *launcher, sys.executable, *arguments]
    return run(command, path=path, succeeds=succeeds, timeout=timeout)


def torchrun(ranks, *arguments, timeout=300):
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return run(
        [sys.executable, "-m", "torch.distributed.run", *options, *arguments], timeout=timeout
    )


def run(command, path=os.environ["PATH"], succeeds=True, timeout=300):
    job = subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2", "PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output, _ = job.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        for process in (*psutil.Process(job.pid).children(recursive=True), job):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        raise AssertionError(f"timed out:\n{job.communicate()[0]}") from None
    assert (job.returncode == 0) == succeeds, output
    return output


def pytest_on_ranks(ranks, file, *arguments, run=horovodrun, timeout=300):
    """Runs a file of tests in which every rank takes part in every test."""
    path = Path(__file__).parent / file
    options = (
        "-x",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "--timeout=120",
        "--timeout-method=thread",
    )
    output = run(ranks, "-m", "pytest", *options, path, *arguments, timeout=timeout)
    assert output.count(" passed") == ranks, output
