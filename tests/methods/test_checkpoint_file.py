import signal
import subprocess
import sys


def test_kill_while_writing_leaves_the_previous_file(tmp_path):
    (path := tmp_path / "checkpoint").write_bytes(b"previous")
    script = (
        "import os, pathlib, sys, numpy; from hvd_dgc.checkpoint.file import Writer;"
        "writer = Writer(pathlib.Path(sys.argv[1]), {});"
        "writer.write('a', numpy.ones(10**6, 'u1'));"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.call([sys.executable, "-c", script, path], timeout=60) == -signal.SIGKILL
    assert path.read_bytes() == b"previous"
    assert next(tmp_path.glob(".*.part")).stat().st_size > 10**6
