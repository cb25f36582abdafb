"""Dask for a `Cluster`: ordinary workers, each under a nanny."""

import asyncio
import logging
import time
from collections import Counter
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, Status
from distributed.scheduler import TaskState, WorkerState

from hpcdispatch.engines.addresses import LOOPBACK
from hpcdispatch.engines.base import ClusterHead, HeadConfig, WorkerConfig, job_of
from hpcdispatch.engines.dask.common import HostedScheduler, worker_options
from hpcdispatch.engines.dask.tls import security
from hpcdispatch.engines.messages import ClusterLoad

_MEASURE_PERIOD = 0.25


class _FairScheduler(Scheduler):
    """A worker's death counts against its tasks only if the job lives on and restarts it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._died_with: dict[object, list[TaskState]] = {}

    async def remove_worker(self, address: str, *, expected: bool = False, **options: Any) -> Any:
        if not expected and (worker := self.workers.get(address)):
            tasks = list(worker.processing)
            if all(task.suspicious < self.allowed_failures for task in tasks):
                self._died_with[worker.name], expected = tasks, True
        return await super().remove_worker(address, expected=expected, **options)

    async def add_worker(self, comm: Any, **options: Any) -> None:
        for task in self._died_with.pop(options["name"], ()):
            task.suspicious += 1
        await super().add_worker(comm, **options)


class DaskClusterHead(HostedScheduler, ClusterHead):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config, _FairScheduler)
        port = self._scheduler.http_server.port
        self.dashboard = f"http://{LOOPBACK}:{port}/status" if config.dashboard else None
        self._load = ClusterLoad()
        self._measuring = self._run(self._keep_measuring())

    def load(self) -> ClusterLoad:
        if self._measuring.done():
            self._measuring.result()
        return self._load

    async def _keep_measuring(self) -> None:
        while True:
            workers = self._scheduler.workers.values()
            self._load = ClusterLoad(
                Counter(job_of(worker.name) for worker in workers),
                {job_of(worker.name) for worker in workers if worker.processing},
                self._scheduler.adaptive_target(),
            )
            await asyncio.sleep(max(_MEASURE_PERIOD, len(workers) / 1000))

    def retire(self, job: str, timeout: float) -> None:
        self._run(self._retire(job, time.monotonic() + timeout))

    async def _retire(self, job: str, deadline: float) -> None:
        """Retire workers once idle. Dask's own retiring would restart their running tasks."""
        scheduler = self._scheduler
        while workers := [w for w in scheduler.workers.values() if job_of(w.name) == job]:
            for worker in workers:
                self._close_to_tasks(worker)
            await asyncio.sleep(1)  # For a heartbeat, which tells what they execute.
            is_late = time.monotonic() > deadline
            if done := [worker.address for worker in workers if is_late or not worker.executing]:
                await scheduler.retire_workers(done, close_workers=True)

    def _close_to_tasks(self, worker: WorkerState) -> None:
        closing, stimulus = Status.closing_gracefully, f"retire-{time.time()}"
        self._scheduler.handle_worker_status_change(closing, worker, stimulus)
        message = {"op": "worker-status-change", "status": closing.name, "stimulus_id": stimulus}
        self._scheduler.worker_send(worker.address, message)


def start_head(config: HeadConfig) -> DaskClusterHead:
    logging.getLogger("distributed").setLevel(logging.WARNING)
    return DaskClusterHead(config)


def run_worker(config: WorkerConfig) -> None:
    size = config.size
    count = min(config.processes or size.cores, size.cores)

    async def serve(index: int) -> None:
        gpus = config.gpus[index::count]
        nanny = await Nanny(
            name=f"{config.member}/{index}",
            nthreads=len(range(index, size.cores, count)),
            memory_limit=(size.memory or 0) * 2**20 // count,
            resources={"GPU": len(gpus)} if gpus else None,
            env={"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else None,
            silence_logs=logging.WARNING,
            **worker_options(config),
        )
        await nanny.finished()

    async def serve_all() -> None:
        await asyncio.gather(*map(serve, range(count)))

    dask.config.set({"distributed.worker.daemon": False})  # So that tasks can start processes.
    asyncio.run(serve_all())


class ClusterConnection:
    """The user's end."""

    def __init__(self, head: tuple[str, int], credential: Path) -> None:
        self.address = "tls://{}:{}".format(*head)
        self.security = security(credential)
        self._client: Client | None = None

    def open(self, cluster: object) -> Client:
        if not (self._client and self._client.status == "running"):
            self._client = Client(cluster)
        return self._client

    def close(self) -> None:
        if self._client:
            self._client.close()

    @staticmethod
    def status(is_closed: bool) -> Status:
        return Status.closed if is_closed else Status.running
