"""Someone else's Dask or Ray cluster as a place to run job scripts.

`python -m` this serves one `ExistingCluster` to `schedulers.existing_cluster`, which started it. So
an engine that hangs, or ends its process when its head dies, takes nothing else along.
"""

import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol

from hpcdispatch.engines import load
from hpcdispatch.resources import Size


class ExistingCluster(Protocol):
    """A cluster's workers, given its address and a file of credentials. Its jobs outlive it."""

    def sizes(self, only_free: bool) -> dict[str, Size]:
        """What each worker has; or what those offer now that run no job of ours."""

    def jobs(self) -> set[str]: ...

    def inspect(self, worker: str, check: Callable[[], Any]) -> Any:
        """What `check` returns there."""

    def start(self, worker: str, job: str, script: str, size: Size) -> None: ...

    def request_worker(self) -> None:
        """Show a cluster that adapts, and has no worker, that there is work."""


def run_script(script: str, job: str, size: Size) -> None:
    """Run a job on a worker, until the job or that worker's process ends."""
    import os

    from hpcdispatch.processes import Child

    given = {"PYTHON": sys.executable, "CORES": size.cores, "MEMORY": size.memory or 0}
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HPCDISPATCH_")}
    environment |= {f"HPCDISPATCH_HOST_{name}": str(value) for name, value in given.items()}
    if size.gpus:
        environment.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(size.gpus))))
    child = Child(["bash", script, job], env=environment)
    child.process.wait()
    child.kill()


def _inspector(folder: str) -> Callable[[], tuple[str, str, str | None, bool]]:
    def look() -> tuple[str, str, str | None, bool]:
        """Describe the worker. It is pickled by value, so it runs where we are not installed."""
        import importlib.util
        import os.path
        import socket

        found = importlib.util.find_spec("hpcdispatch")
        version = importlib.import_module("hpcdispatch").__version__ if found else None
        return socket.gethostname(), sys.executable, version, os.path.isdir(folder)  # noqa: PTH112

    return look


def _serve(caller: Connection, backend: str, *arguments: str) -> None:
    cluster: ExistingCluster | None = None
    while True:
        method, *rest = caller.recv()
        try:
            cluster = cluster or load(backend, "existing_cluster").ExistingCluster(*arguments)
            if method == "inspect":
                rest[1] = _inspector(rest[1])
            caller.send((True, getattr(cluster, method)(*rest)))
        except Exception as error:
            caller.send((False, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), *sys.argv[2:])
