"""An elastic job in which one worker dies, and later another joins."""

import json
import os
import signal
import sys
import time
import zlib
from pathlib import Path

from tests.end_to_end.training import front_end

framework, folder = sys.argv[1], Path(sys.argv[2])
hvd, Job = front_end(framework)
hvd.init()
job = Job(hvd)


def record(event, state):
    weights = zlib.crc32(b"".join(weight.tobytes() for weight in job.weights()))
    facts = {"event": event, "batch": state.batch, "size": hvd.size(), "weights": weights}
    with (folder / f"{os.getpid()}.log").open("a") as log:
        print(json.dumps(facts | {"residual": float(abs(job.residual()).sum())}), file=log)


@hvd.elastic.run
def train(state):
    record("start", state)
    while state.left:
        if state.batch == 8 and os.environ["HOROVOD_HOSTNAME"] == "127.0.0.1":
            os.kill(os.getpid(), signal.SIGKILL)
        if state.batch == 12 and hvd.rank() == 0:
            (folder / "hosts").write_text("localhost:2\n127.0.0.2:1\n")
        job.train([state.batch])
        state.batch += 1
        state.left -= state.batch > 12 and hvd.size() == 3
        time.sleep(0.05)
        record("step", state)
        state.commit()


train(job.elastic_state(batch=0, left=5))
