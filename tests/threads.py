"""Several ranks in one process, one thread each."""

import copy
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch

from hvd_dgc._torch.communicator import TorchCommunicator
from hvd_dgc.courier import Courier
from hvd_dgc.exchange import Seat, TwoLevel

TIMEOUT = 30


class Meeting:
    """Matches the ranks' contributions by name and turn, as Horovod does."""

    def __init__(self):
        self.changed = threading.Condition()
        self.rounds = defaultdict(dict)
        self.failed = False

    def join(self, key, rank, size, contribution):
        with self.changed:
            contributions = self.rounds[key]
            contributions[rank] = contribution
            if len(contributions) == size:
                del self.rounds[key]
                self.changed.notify_all()

        def wait():
            with self.changed:
                self.changed.wait_for(lambda: len(contributions) == size or self.failed, TIMEOUT)
            if len(contributions) < size:
                raise TimeoutError(f"rank {rank} waited in vain for {key}")
            return [contributions[rank] for rank in range(size)]

        return wait


class ThreadCommunicator(TorchCommunicator):
    rank = size = None

    def __init__(self, meeting, rank, size, group=None):
        self.meeting, self.rank, self.size, self.group = meeting, rank, size, group
        self.turns = defaultdict(int)
        self.bytes_received = 0

    def join(self, parts):
        self.bytes_received += sum(part.nbytes for part in parts) - parts[self.rank].nbytes
        return torch.cat(parts)

    def share(self, name, contribution):
        self.turns[name] += 1
        return self.meeting.join(
            (self.group, name, self.turns[name]), self.rank, self.size, contribution
        )

    def broadcast_state(self, state, root_rank):
        states = self.share("state", copy.deepcopy(state))()
        return None if self.rank == root_rank else copy.deepcopy(states[root_rank])

    def _allgather(self, array, name):
        wait = self.share(name, array.clone())
        return lambda: self.join(wait())

    def _broadcast(self, array, rank, name):
        wait = self.share(name, array.clone() if rank == self.rank else None)
        return lambda: array.copy_(wait()[rank])

    def _alltoall(self, array, name):
        wait = self.share(name, array.clone().view(self.size, -1))
        return lambda: self.join([parts[self.rank] for parts in wait()])

    def _allreduce(self, array, name, mean):
        assert array.is_contiguous()
        wait = self.share(name, array.clone())
        return lambda: sum(wait()) / (self.size if mean else 1)


class ThreadHorovod:
    """The few of Horovod's functions that a Courier calls."""

    Sum = "sum"

    def __init__(self, communicator):
        self.rank, self.size = (lambda: communicator.rank), (lambda: communicator.size)
        self.share = lambda name, value: communicator.share(name, copy.deepcopy(value))()

    def is_initialized(self):
        return True

    def allgather(self, tensor, name):
        return torch.cat(self.share(name, tensor))

    def allreduce(self, tensor, name, op):
        return sum(self.share(name, tensor))

    def broadcast(self, tensor, root, name):
        return self.share(name, tensor)[root]

    def alltoall(self, tensor, splits=None, name=None):
        parts = tensor.chunk(self.size()) if splits is None else tensor.split(splits.tolist())
        ours = [parts[self.rank()] for parts in self.share(name, parts)]
        lengths = torch.tensor(list(map(len, ours)))
        return torch.cat(ours) if splits is None else (torch.cat(ours), lengths)


def courier_over(communicator):
    return Courier(ThreadHorovod(communicator), torch.from_numpy)


def two_levels_over(communicator, shards):
    """Makes a host of each `shards` ranks in a row."""
    (host, shard), hosts = divmod(communicator.rank, shards), communicator.size // shards
    return TwoLevel(
        ThreadCommunicator(communicator.meeting, shard, shards, f"host {host}"),
        ThreadCommunicator(communicator.meeting, host, hosts, f"shard {shard}"),
        Seat(host, hosts, shard, shards),
    )


def on_ranks(size, function):
    """Calls `function(communicator)` on each rank and returns the results in rank order."""
    meeting = Meeting()

    def run(rank):
        try:
            return function(ThreadCommunicator(meeting, rank, size))
        except BaseException:
            with meeting.changed:
                meeting.failed = True
                meeting.changed.notify_all()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    errors = [error for future in futures if (error := future.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, TimeoutError))
    return [future.result() for future in futures]
