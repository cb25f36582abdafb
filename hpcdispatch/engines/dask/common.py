"""Dask, secured: mutual TLS, and no page served."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import dask
from distributed import Scheduler

from hpcdispatch.engines.addresses import LOOPBACK
from hpcdispatch.engines.base import HeadConfig, WorkerConfig
from hpcdispatch.engines.dask.tls import security
from hpcdispatch.file_io import write_whole

T = TypeVar("T")

_CONFIG: dict[str, object] = {
    # Even with no dashboard these would serve logs and names to anyone.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # When a head or a job ends is the manager's decision.
    "distributed.scheduler.idle-timeout": None,
    "distributed.worker.lifetime.duration": None,
    "distributed.worker.use-file-locking": False,
}


def worker_options(config: WorkerConfig) -> dict[str, Any]:
    dask.config.set(_CONFIG)
    return {
        "scheduler_ip": "tls://{}:{}".format(*config.head),
        "host": config.host,
        "protocol": "tls",
        "security": security(config.credential),
        "local_directory": config.scratch,
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK}:0",
        "death_timeout": 60,
    }


class HostedScheduler:
    """A Dask scheduler on a thread of its own."""

    def __init__(self, config: HeadConfig, kind: type[Scheduler] = Scheduler) -> None:
        from hpcdispatch.engines.dask.credential import make_credential  # Workers can do without.

        write_whole(config.credential, make_credential())
        kept = ["distributed.scheduler.http.routes"] if config.dashboard else []
        dask.config.set({name: value for name, value in _CONFIG.items() if name not in kept})
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="dask head", daemon=True).start()
        self._run(self._start(config, kind)).result()
        self.addresses = [listener.get_host_port() for listener in self._scheduler.listeners]

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _start(self, config: HeadConfig, kind: type[Scheduler]) -> None:
        self._scheduler = await kind(
            host=config.hosts,  # type: ignore[arg-type]  # It documents, and takes, a list.
            port=0,
            protocol="tls",
            security=security(config.credential),
            dashboard=config.dashboard,
            dashboard_address=f"{LOOPBACK}:0",
        )

    def close(self) -> None:
        wait([self._run(self._scheduler.close())], timeout=2)
