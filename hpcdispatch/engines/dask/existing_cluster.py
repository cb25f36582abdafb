"""The workers of someone else's Dask cluster. A job is a task that holds one of them."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
from distributed import Client, Future, fire_and_forget

from hpcdispatch.engines.existing_cluster import run_script
from hpcdispatch.resources import Size

_PREFIX = "hpcdispatch_job-"


def _holders(dask_scheduler: Any) -> dict[str, str | None]:
    """The worker of each of our tasks that has not ended."""
    tasks = (task for task in dask_scheduler.tasks.values() if str(task.key).startswith(_PREFIX))
    return {
        task.key: task.processing_on and task.processing_on.address
        for task in tasks
        if task.state not in ("memory", "erred", "released", "forgotten")
    }


# The scheduler need not have hpcdispatch.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class ExistingCluster:
    def __init__(self, address: str, credentials: str) -> None:
        security = json.loads(Path(credentials).read_bytes()) if credentials else None
        self._client = Client(address, security=security, timeout=10, set_as_default=False)
        self._placeholder: Future[int] | None = None

    def _holders(self) -> dict[str, str | None]:
        holders: dict[str, str | None] = self._client.run_on_scheduler(_holders)
        return holders

    def _workers(self) -> dict[str, Any]:
        def describe(dask_scheduler: Any) -> dict[str, Any]:
            workers = dask_scheduler.running
            return {w.address: (w.nthreads, w.memory_limit, w.resources) for w in workers}

        workers: dict[str, Any] = self._client.run_on_scheduler(describe)
        return workers

    def sizes(self, only_free: bool) -> dict[str, Size]:
        taken = set(self._holders().values() if only_free else ())
        return {
            address: Size(threads, memory // 2**20 if memory else None, int(extras.get("GPU", 0)))
            for address, (threads, memory, extras) in self._workers().items()
            if address not in taken
        }

    def jobs(self) -> set[str]:
        holders = self._holders()
        # Its worker has gone, and it would wait for that one for ever.
        for key in [key for key, worker in holders.items() if not worker]:
            self._end(key.removeprefix(_PREFIX))
        return {key.removeprefix(_PREFIX) for key, worker in holders.items() if worker}

    def inspect(self, worker: str, check: Callable[[], Any]) -> Any:
        return self._client.run(check, workers=[worker])[worker]

    def start(self, worker: str, job: str, script: str, size: Size) -> None:
        self._placeholder = None
        gpus = {"GPU": size.gpus} if size.gpus else None
        options: dict[str, Any] = {"key": _PREFIX + job, "workers": [worker], "resources": gpus}
        future = self._client.submit(run_script, script, job, size, **options)
        fire_and_forget(future)
        while not future.done() and future.key not in self._holders():
            time.sleep(0.02)  # Or the worker would pass for free.

    def _end(self, job: str) -> None:
        def forget(dask_scheduler: Any) -> None:
            dask_scheduler.client_releases_keys([_PREFIX + job], "fire-and-forget")

        self._client.run_on_scheduler(forget)

    def request_worker(self) -> None:
        if not self._workers():
            self._placeholder = self._placeholder or self._client.submit(int, pure=False)
