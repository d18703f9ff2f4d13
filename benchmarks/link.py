"""Runs a benchmark's ranks in a network namespace whose loopback link is shaped and counted."""

import os
import sys
import time
from pathlib import Path


def launch(ranks: int, rate: str | None) -> None:
    """Starts this script again under horovodrun. Returns only inside a rank."""
    if "HOROVOD_RANK" in os.environ:
        return
    set_up = (
        'ip link set lo up && { [ -z "$1" ] || '
        'tc qdisc add dev lo root tbf rate "$1" burst 256kb latency 100ms; } && shift && exec "$@"'
    )
    horovodrun = Path(sys.executable).with_name("horovodrun")
    command = [horovodrun, "-np", str(ranks), sys.executable, *sys.argv]
    namespace = ["unshare", "--map-root-user", "--net", "sh", "-c", set_up, "sh", rate or ""]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.execvp("unshare", [*namespace, *command])


def bytes_on_wire() -> int:
    """All ranks' traffic so far, with headers."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.strip().startswith("lo:"))


def idle_rate() -> float:
    """The bytes a second that Horovod's coordination sends while nothing is exchanged."""
    before, start = bytes_on_wire(), time.perf_counter()
    time.sleep(1)
    return (bytes_on_wire() - before) / (time.perf_counter() - start)
