"""The public methods of an optimizer with `sync`, in any framework."""

from typing import Any

from hvd_dgc.sync.cadence import Cadence, SyncStats


class Roles:
    cadence: Cadence[Any]

    @property
    def is_server(self) -> bool:
        return self.cadence.is_server

    @property
    def worker_rank(self) -> int:
        """Servers are the last ranks, so on a server this is `worker_num` or more."""
        return self.cadence.courier.rank

    @property
    def worker_num(self) -> int:
        return self.cadence.worker_num

    def serve(self) -> None:
        """Answers the workers until all have called `finish`. The model is then the final one."""
        self.cadence.serve()

    def finish(self) -> None:
        """Waits for the other workers, and gives every rank the same model."""
        self.cadence.finish()

    def stats(self) -> SyncStats:
        """This rank's steps and exchanges, and the traffic of its last exchange."""
        return self.cadence.stats()
