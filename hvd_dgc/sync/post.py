"""Letters between ranks that never wait for each other.

A thread on each rank takes part in one alltoall after another, and gives each whatever is waiting.
Only those threads keep time with each other, as Horovod's own do. Every round ends soon, so nothing
stalls, and a rank that dies fails the next one.
"""

import atexit
import threading
import time
from collections import defaultdict, deque
from enum import IntFlag, auto

import numpy as np

from hvd_dgc.courier import POST, Bytes, Courier
from hvd_dgc.errors import ExchangeError
from hvd_dgc.sync.letters import Letter

PIECE_BYTES = 4 * 2**20  # to one rank in one round, so that a long letter holds up no other
PAUSES = (0.001, 0.05)  # seconds between rounds: after traffic, and when long idle


class _Flag(IntFlag):
    LAST_PIECE = auto()
    BUSY = auto()  # the sender has something for some rank
    CLOSING = auto()  # the rest is the reason


class Post:
    """When any rank closes it, it closes on all, in the same round."""

    def __init__(self, courier: Courier) -> None:
        self._courier, self._ranks = courier, range(courier.size)
        self.in_use = False  # by one optimizer, from the start of training to its end
        self._changed = threading.Condition()
        self._outgoing: list[deque[Bytes]] = [deque() for _ in self._ranks]
        self._incoming: list[list[Bytes]] = [[] for _ in self._ranks]
        self._boxes: dict[str, deque[Letter]] = defaultdict(deque)
        self._farewell: str | None = None
        self._ending: str | None = None
        self._has_news = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hvd-dgc post", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # runs before Horovod's own handler

    @property
    def is_open(self) -> bool:
        return self._ending is None

    def check(self) -> None:
        if self._ending:
            raise ExchangeError(self._ending)

    def send(self, rank: int, letter: Letter) -> int:
        """Returns at once, with the number of bytes."""
        self.check()
        self._outgoing[rank].append(data := letter.encode())
        self._has_news.set()
        return len(data)

    def has(self, box: str, count: int) -> bool:
        self.check()
        return len(self._boxes[box]) >= count

    def receive(self, box: str, count: int) -> list[Letter]:
        """Waits for that many letters, and returns them in the order of their senders."""
        with self._changed:
            self._changed.wait_for(lambda: self.has(box, count))
            letters = [self._boxes[box].popleft() for _ in range(count)]
        return sorted(letters, key=lambda letter: letter.sender)

    def barrier(self) -> None:
        for rank in self._ranks:
            self.send(rank, Letter("barrier", {}))
        self.receive("barrier", len(self._ranks))

    def close(self, reason: str = "exited before training was finished") -> None:
        atexit.unregister(self.close)
        self._farewell = reason
        self._has_news.set()
        self._thread.join()

    def _run(self) -> None:
        last_busy = time.monotonic()
        try:
            while True:
                self._has_news.clear()
                if self._take_in(self._courier.deliver(self._parts(), POST)):
                    last_busy = time.monotonic()
                if not any(self._outgoing):
                    idle = time.monotonic() - last_busy
                    self._has_news.wait(min(max(idle / 8, PAUSES[0]), PAUSES[1]))
        except ExchangeError as error:
            ending = str(error)
        except Exception as error:
            ending = f"A worker or server has died, or its link has failed. Horovod says: {error}"
        with self._changed:
            self._ending = ending
            self._changed.notify_all()

    def _parts(self) -> list[Bytes]:
        if self._farewell:
            farewell = bytes([_Flag.CLOSING]) + self._farewell.encode(errors="replace")
            return [np.frombuffer(farewell, np.uint8)] * len(self._ranks)
        busy = _Flag.BUSY * any(self._outgoing)
        parts = []
        for queue in self._outgoing:
            data = queue.popleft() if queue else np.empty(0, np.uint8)
            if len(data) > PIECE_BYTES:
                queue.appendleft(data[PIECE_BYTES:])
            flags = busy | _Flag.LAST_PIECE * (0 < len(data) <= PIECE_BYTES)
            parts.append(np.concatenate([np.array([flags], np.uint8), data[:PIECE_BYTES]]))
        return parts

    def _take_in(self, parts: list[Bytes]) -> bool:
        """Returns whether any rank was busy."""
        busy = False
        for sender, part in enumerate(parts):
            flags, piece = int(part[0]), part[1:]
            if flags & _Flag.CLOSING:
                raise ExchangeError(f"Rank {sender} {piece.tobytes().decode(errors='replace')}.")
            busy |= bool(flags & _Flag.BUSY)
            if len(piece):
                self._incoming[sender].append(piece)
            if flags & _Flag.LAST_PIECE:
                letter = Letter.decode(np.concatenate(self._incoming[sender]), sender)
                self._incoming[sender].clear()
                with self._changed:
                    self._boxes[letter.box].append(letter)
                    self._changed.notify_all()
        return busy
