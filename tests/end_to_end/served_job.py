"""A job with two workers and a server, in which one rank does as the arguments say."""

import os
import signal
import sys
import time

import torch

import hvd_dgc.torch as hvd
from hvd_dgc import AsyncSGD, GeoSGD

kind, event, victim = sys.argv[1:]
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the survivors must notice without horovodrun's help
hvd.init()
weight = torch.zeros(10, requires_grad=True)
sync = GeoSGD(2) if kind == "geo" else AsyncSGD()
optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 0.1), sync=sync)
if event == "kill" and hvd.rank() == int(victim):
    signal.setitimer(signal.ITIMER_REAL, 2)  # nothing handles SIGALRM

if optimizer.is_server:
    start = time.thread_time(), time.process_time(), time.monotonic()
    optimizer.serve()
    own, whole, wall = (
        now - before
        for now, before in zip(
            (time.thread_time(), time.process_time(), time.monotonic()), start, strict=True
        )
    )
    print(f"server: {own / wall:.3f} of a core in serve, {whole / wall:.3f} in all")
else:
    for step in range(3 if event == "idle" else 10**9):
        time.sleep(1.5 if event == "idle" else 0.001)
        if event == "raise" and hvd.rank() == int(victim) and step == 20:
            raise OSError(f"no data in process {os.getpid()}")
        weight.grad = torch.ones(10)
        optimizer.step()
    optimizer.finish()
