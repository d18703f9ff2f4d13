"""Starts torch.distributed inside a Horovod job, through horovodrun's own key-value server."""

import os
import time
from collections.abc import Sequence
from datetime import timedelta
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import horovod.torch as hvd
import torch.distributed as dist
from torch._C._distributed_c10d import Store

_ADDRESS, _PORT = "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"
_PATIENCE = 300  # seconds


class _Store(Store):
    def set(self, key: str, value: str | bytes) -> None:
        self._request(key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                return self._request(key)
            except HTTPError as error:
                if error.code != 404 or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def _request(self, key: str, value: bytes | None = None) -> bytes:
        url = f"http://{os.environ[_ADDRESS]}:{os.environ[_PORT]}/hvd_dgc/{key.encode().hex()}"
        request = Request(url, value, method="GET" if value is None else "PUT")
        with build_opener(ProxyHandler({})).open(request) as response:
            return bytes(response.read())


_store = _Store()  # torch keeps no reference to the Python half of a store


def start_torch_distributed(*, cuda: bool) -> None:
    if dist.is_initialized():
        return
    if _ADDRESS not in os.environ:
        raise RuntimeError(
            "Under MPI, call torch.distributed.init_process_group before distribute."
        )
    if interface := os.environ.get("HOROVOD_GLOO_IFACE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    backend = "nccl" if cuda else "gloo"
    dist.init_process_group(backend, store=_store, rank=hvd.rank(), world_size=hvd.size())
