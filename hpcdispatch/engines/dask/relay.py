"""Dask as a relay. Calls go straight to a worker, so Dask has no task to retry or blame."""

import asyncio
import logging
from concurrent.futures import Future

import dask
from distributed import Worker

from hpcdispatch.engines.base import HeadConfig, WorkerConfig, relay
from hpcdispatch.engines.dask.common import HostedScheduler, worker_options

_CONFIG: dict[str, object] = {
    # Whether a node is dead is the manager's decision.
    "distributed.scheduler.worker-ttl": None,
    # These only cost CPU where there are no tasks.
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "30s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


def _configure() -> None:
    dask.config.set(_CONFIG)
    logging.getLogger("distributed").setLevel(logging.ERROR)
    # Heads come and go, and a missed heartbeat would put a traceback into a healthy job's log.
    logging.getLogger("distributed.worker").addFilter(lambda line: "heartbeat" not in str(line.msg))


async def _relay(request: bytes) -> bytes:
    return await asyncio.to_thread(relay, bytes(request))


class DaskHead(HostedScheduler):
    def members(self) -> set[str]:
        return {str(name) for name in list(self._scheduler.aliases)}

    def call(self, member: str, request: bytes) -> Future[bytes]:
        return self._run(self._call(member, request))

    async def _call(self, member: str, request: bytes) -> bytes:
        worker = self._scheduler.rpc(self._scheduler.aliases[member])
        reply: bytes = await worker.hpcdispatch(request=request)
        return bytes(reply)


def start_head(config: HeadConfig) -> DaskHead:
    _configure()
    return DaskHead(config)


def run_worker(config: WorkerConfig) -> None:
    async def serve() -> None:
        options = worker_options(config)
        worker = Worker(name=config.member, nthreads=1, memory_limit=0, **options)
        worker.handlers["hpcdispatch"] = _relay
        await (await worker).finished()

    _configure()
    asyncio.run(serve())
