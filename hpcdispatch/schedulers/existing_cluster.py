"""A Dask or Ray cluster that someone else started. Each of its workers can hold one job."""

from __future__ import annotations

import json
import re
import socket
import subprocess
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hpcdispatch.engines import check_installed
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import JobEnd, JobState
from hpcdispatch.options import Option, changed, line, one_of, text
from hpcdispatch.processes import Child, our_module
from hpcdispatch.resources import Size
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.queue import QUERY_TIMEOUT, QueueError, RefusedError, Report, Submitted
from hpcdispatch.version import __version__

_ADDRESS = re.compile(r"(?:(?:tcp|tls)://)?\[?([\w.:-]+?)\]?:(\d{1,5})")


def _address(value: object) -> str:
    if not (found := _ADDRESS.fullmatch(line(value))) or int(found[2]) > 65535:
        raise ValueError("must be a Dask scheduler's tcp://host:port, or a Ray head's host:port")
    return found[0]


def _client_credentials(security: object) -> bytes:
    """Keywords for Dask's `Security`, in JSON. It takes a file's name or, with lines, its text."""
    names = "tls_ciphers", "tls_min_version", "tls_max_version", "extra_conn_args"
    keywords = {"require_encryption": True} | {name: getattr(security, name) for name in names}
    for name in ("tls_ca_file", "tls_client_cert", "tls_client_key"):
        file = getattr(security, name)
        keywords[name] = str(Path(file).absolute()) if file and "\n" not in file else file
    try:
        return json.dumps(keywords).encode()
    except TypeError as error:
        raise UsageError(
            f"The cluster's security settings cannot be stored in the run ({error}). "
            "Give `extra_conn_args` as a dict of text and numbers."
        ) from None


class Existing(Scheduler):
    """An existing cluster. Its size is that of the largest worker when a client looked."""

    address = Option(_address, "localhost:0", "")
    engine = Option(one_of("dask", "ray"), "dask", "")
    credentials = Option(text, "", "")
    walltime = Option(lambda value: None, None, "")
    max_jobs = Scheduler.max_jobs.with_default(1)
    poll_interval = Scheduler.poll_interval.with_default("1s")

    kind = "existing"
    base_template = "existing.sh.j2"
    shares_programs = False

    @classmethod
    def found_at(cls, address: str, engine: str, security: object, run: RunDirectory) -> Existing:
        """Refuses a cluster that does not answer, or whose workers could not run tasks."""
        self = cls(address=address, engine=engine)
        check_installed(engine)
        self.check_available()
        run.create()
        if getattr(security, "require_encryption", False):
            blob = run.store_blob(_client_credentials(security))
            self = changed(self, credentials=run.path / "blobs" / blob.name)
        try:
            with closing(self.open_queue(run, None)) as queue:
                largest = queue.largest_worker()
        except QueueError as error:
            raise UsageError(str(error)) from None
        memory = largest.memory and f"{largest.memory}M"
        return changed(self, cores=largest.cores, memory=memory, gpus=largest.gpus, max_jobs=10_000)

    def check_available(self) -> None:
        found = _ADDRESS.fullmatch(self.address)
        assert found
        try:
            socket.create_connection((found[1], int(found[2])), timeout=10).close()
        except OSError as error:
            raise UsageError(
                f"Nothing answers at {self.address}: {error.strerror or error}. Check the address, "
                "and that the cluster is up."
            ) from None

    def extra_runner_kwargs(self) -> dict[str, Any]:
        return {"memory": None, "gpus": 0, "shares_gpus": not self.gpu_count}

    def open_queue(
        self, directory: RunDirectory, environ: Mapping[str, str] | None
    ) -> ExistingQueue:
        return ExistingQueue(self, directory, environ)


class ExistingQueue:
    """Jobs on a cluster's workers. A job's id is its name, and it waits in its folder for one."""

    def __init__(
        self, cluster: Existing, directory: RunDirectory, environ: Mapping[str, str] | None
    ) -> None:
        self._cluster, self._directory, self._environ = cluster, directory, environ
        self._lock = threading.Lock()
        self._server: tuple[Child, Connection] | None = None
        self._waiting: set[str] = set()

    def largest_worker(self) -> Size:
        for worker, size in self._workers(only_free=False):
            self._check(worker)
            return size
        return Size(cores=1)

    def submit(
        self, name: str, script: str, after: str | None, avoid: Collection[str]
    ) -> Submitted:
        with self._locked():
            self._script(name).write_text(script)
            if not self._waiting:
                self._start([name])
        return Submitted(name)

    def try_submit(self, script: str) -> None:
        pass

    def find(self, name: str) -> str | None:
        return name if self._script(name).with_suffix(".sh").exists() else None

    def poll(self, ids: Collection[str]) -> dict[str, Report]:
        with self._locked():
            self._start([name for name in ids if self._script(name).exists()])
            live = self._call("jobs")
        ended = Report(JobState.ENDED, "no longer running on its worker", JobEnd.OUTSIDE)
        reports = dict.fromkeys(ids, ended)
        reports |= dict.fromkeys(live.intersection(ids), Report(JobState.RUNNING))
        waiting = Report(JobState.PENDING, f"for a free worker at {self._cluster.address}")
        return reports | dict.fromkeys(self._waiting, waiting)

    def cancel(self, ids: Collection[str]) -> None:
        """Drop the waiting jobs. A running one sees the marker in its folder, and leaves."""
        with self._locked():
            for name in ids:
                self._script(name).unlink(missing_ok=True)
            self._waiting -= {*ids}

    def close(self) -> None:
        if self._server:
            self._server[0].kill()
            self._server[1].close()
            self._server = None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            raise QueueError(f"A job's script cannot be written: {error}") from None

    def _script(self, name: str) -> Path:
        return self._directory.job(name).path / "hosted.waiting"

    def _workers(self, *, only_free: bool) -> list[tuple[str, Size]]:
        sizes: dict[str, Size] = self._call("sizes", only_free)
        return sorted(sizes.items(), key=lambda item: (-item[1].gpus, -item[1].cores))

    def _start(self, names: list[str]) -> None:
        self._waiting = set(names)
        free = self._workers(only_free=True) if names else []
        for name, (worker, size) in zip(names, free, strict=False):
            self._check(worker)
            script = self._script(name).rename(self._script(name).with_suffix(".sh"))
            self._waiting.remove(name)
            self._call("start", worker, name, str(script), size)
        if self._waiting:
            self._call("request_worker")

    def _check(self, worker: str) -> None:
        host, python, version, sees_run = self._call("inspect", worker, str(self._directory.jobs))
        if version != __version__:
            has = f"hpcdispatch {version}" if version else "no hpcdispatch"
            raise RefusedError(
                f"The cluster's worker on {host} has {has} in {python}. Install hpcdispatch "
                f"{__version__} there, and start the workers again."
            )
        if not sees_run:
            raise RefusedError(
                f"The cluster's worker on {host} does not see {self._directory.path}. Keep the run "
                "on a file system that all workers share under the same path."
            )

    def _call(self, method: str, *arguments: object) -> Any:
        self._server = self._server or self._start_server()
        connection, is_ok, answer = self._server[1], False, "it gave no answer"
        with suppress(EOFError, OSError):
            connection.send((method, *arguments))
            if connection.poll(QUERY_TIMEOUT):
                is_ok, answer = connection.recv()
        if not is_ok:
            self.close()
            raise QueueError(
                f"The {self._cluster.engine} cluster at {self._cluster.address} cannot be used: "
                f"{answer[:1500]}\nCheck that it is up, that `backend` names its engine, and that "
                "it has the versions that are installed here."
            )
        return answer

    def _start_server(self) -> tuple[Child, Connection]:
        cluster, (ours, theirs) = self._cluster, Pipe()
        words = theirs.fileno(), cluster.engine, cluster.address, cluster.credentials
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        with theirs:
            argv = our_module("engines.existing_cluster", *words)
            return Child(argv, [theirs.fileno()], env=self._environ, cwd="/", **quiet), ours
