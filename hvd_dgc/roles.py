"""Every distributed optimizer answers to the roles, so that one script serves any `sync`."""

from typing import Any

NOT_A_SERVER = "This rank is a worker. Call optimizer.serve() only if optimizer.is_server."


class OnlyWorkers:
    """The roles of an optimizer that has no servers."""

    _communicator: Any

    @property
    def is_server(self) -> bool:
        return False

    @property
    def worker_rank(self) -> int:
        return int(self._communicator.rank)

    @property
    def worker_num(self) -> int:
        return int(self._communicator.size)

    def serve(self) -> None:
        raise RuntimeError(NOT_A_SERVER)

    def finish(self) -> None:
        """The replicas' weights are the same after every step already."""

    def record_loss(self, loss: Any) -> None:
        """Only an adaptive period needs it."""
