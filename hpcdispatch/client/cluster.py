"""Cluster: Dask or Ray itself, on jobs that are replaced when they end."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from hpcdispatch.client.client import Client
from hpcdispatch.client.location import Location, local_only
from hpcdispatch.client.profiles import as_scheduler, resolve
from hpcdispatch.client.run_config import check_settings, make_pools
from hpcdispatch.client.supervisor import ManagerSupervisor
from hpcdispatch.client.views.console import say
from hpcdispatch.engines import check_dashboard, load
from hpcdispatch.engines.addresses import outward
from hpcdispatch.errors import DispatchError, UsageError, UsageTypeError, suggest
from hpcdispatch.file_io import read_tail
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import HeadAddress
from hpcdispatch.journal.records import RunConfig, Scaled
from hpcdispatch.options import at_least, changed, checked, optional, stored, switch
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.settings import RunSettings
from hpcdispatch.tasks.code.modules import own_import_path
from hpcdispatch.units import Duration, count_of, parse_interval

#: Those of a run's settings that mean something here.
_SETTINGS = ("max_failed_jobs", "idle_timeout", "takeover_after", "file_latency", "head_interface")
_IDLE_TIMEOUT = "30s"
_UNLIMITED = 100_000


class Cluster:
    """Ordinary workers of Dask or Ray, in a scheduler's jobs. It ends with this process.

    Pass it to `distributed.Client`, or call `connect`.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        scheduler: Scheduler | str | None = None,
        *,
        backend: str | None = None,
        jobs: int = 1,
        processes: int | None = None,
        dashboard: bool = False,
        **options: Any,
    ) -> None:
        if name := min(options.keys() - _SETTINGS, default=None):
            raise UsageTypeError(f"Cluster has no option {name!r}. {suggest(name, _SETTINGS)}")
        local_only(run_dir, "A Cluster")
        self._directory = RunDirectory(run_dir)
        self._directory.check_usable()
        location = Location(self._directory)
        scheduler, settings, _ = resolve(location, scheduler, {"backend": backend, **options})
        defaults = {"idle_timeout": _IDLE_TIMEOUT} | stored(settings)
        self._settings = RunSettings(**defaults | {"manager": "here"})
        check_settings(self._settings)
        if checked("dashboard", switch, dashboard):
            check_dashboard(self._settings.backend)
        self._scheduler = as_scheduler(location, scheduler)
        self._scheduler.check_available()
        self._processes = checked("processes", optional(at_least(1)), processes)
        self._run_config = self._make_config()
        size = self._run_config.pools[0].size
        per_node = 1 if self._settings.backend == "ray" else self._processes or size.cores
        workers = size.nodes * per_node
        self._scaled = Scaled(0, 0, workers, dashboard, str(Path.cwd()), _import_path())
        self._scaled = self._rescaled(jobs, jobs, "jobs")
        self._client = Client(location, progress=False)
        self._manager = cast(ManagerSupervisor, self._client.connection.manager)
        self._pid = os.getpid()
        self._engine: Any = None
        self._start()

    def _make_config(self) -> RunConfig:
        """The cluster's one pool. Without `max_jobs`, it allows any number of jobs."""
        scheduler, processes = self._scheduler, self._processes
        if processes and (self._settings.backend == "ray" or processes > scheduler.cores):
            raise UsageError(
                f"processes={processes} is not possible: it is for Dask, and at most the "
                f"{count_of(scheduler.cores, 'core')} of a node. Leave it out, or raise cores."
            )
        scheduler = changed(scheduler, max_jobs=stored(scheduler).get("max_jobs", _UNLIMITED))
        for_runners = {"for_cluster": True, "processes": processes, "path": _import_path()}
        pools = make_pools(
            scheduler, self._directory, self._settings, Path.cwd(), for_runners=for_runners
        )
        if len(pools) > 1:
            raise UsageError(
                "A Cluster takes one pool of identical jobs, so give SSH a single host."
            )
        return RunConfig(stored(self._settings), pools)

    def _start(self) -> None:
        client = self._client
        if client.state.submissions or client.state.has_work:
            held = "a Dispatcher's tasks" if client.state.submissions else "a Cluster that is open"
            raise UsageError(f"{self._directory} holds {held}. Give this Cluster another folder.")
        client.watcher.wait_for_shutdown()
        self._earlier_lease = self._directory.leases.last()
        atexit.register(self.close)
        try:
            with client.connection.lock:
                client.watcher.configure(self._run_config)
                client.connection.append(self._scaled)
                client.connection.sync()
                client.watcher.subscribe(self._watch_manager, self._tell_failure)
                self._manager.ensure(for_work=True)
                client.watcher.wake()
            client.watcher.wait_until(self._contact)
        except BaseException:
            self.close()
            raise
        contact = self._contact()
        assert contact
        #: Where the dashboard is, if one was asked for. It listens on this host only.
        self.dashboard_link = contact.dashboard
        hosts, port = [host for host, _ in contact.addresses], contact.addresses[0][1]
        engine = load(contact.backend, "cluster")
        credential = self._manager.monitor.lease.credential
        self._engine = engine.ClusterConnection((outward(hosts), port), credential)
        self.scheduler_address: str = self._engine.address
        self.security = self._engine.security

    def _contact(self) -> HeadAddress | None:
        monitor = self._manager.monitor
        is_ours = monitor.lease.number > self._earlier_lease
        return monitor.holder.contact if monitor.holder and is_ours else None

    def _watch_manager(self) -> None:
        """Raise if the manager has died. It is not replaced, since the head died with it."""
        client = self._client
        monitor = self._manager.monitor
        if client.connection.is_closed or client.watcher.failure:
            return
        if monitor.lease.number == self._earlier_lease:
            self._manager.ensure(for_work=True)
        elif self._manager.is_absent() and client.connection.refresh().has_work:
            raise DispatchError(
                "The cluster has ended, since its manager died. Its jobs are ending; make a new "
                f"Cluster. Its log is {monitor.lease.log}.\n{read_tail(monitor.lease.log)}".strip()
            )
        if not (client.state.has_work or client.state.stopped):
            raise DispatchError(f"The cluster {self._directory} was cancelled.")

    def _tell_failure(self, _: object, failure: DispatchError | None) -> Callable[[], None]:
        return lambda: say(str(failure)) if failure else None

    def scale(self, jobs: int) -> None:
        """Keep so many jobs. Surplus ones leave once their tasks and their data allow."""
        self._write(self._rescaled(jobs, jobs, "jobs"))

    def adapt(self, minimum_jobs: int = 0, maximum_jobs: int | None = None) -> None:
        """Follow the load. The maximum is the scheduler's `max_jobs` unless it is given."""
        minimum = checked("minimum_jobs", at_least(0), minimum_jobs)
        maximum = max(minimum, self._scheduler.max_jobs) if maximum_jobs is None else maximum_jobs
        self._write(self._rescaled(minimum, maximum, "maximum_jobs"))

    def _rescaled(self, minimum: int, maximum: int, name: str) -> Scaled:
        maximum = checked(name, at_least(0 if name == "jobs" else minimum), maximum)
        limit = stored(self._scheduler).get("max_jobs", _UNLIMITED)
        if maximum > limit:
            raise UsageError(f"{name}={maximum} is over max_jobs={limit}. Raise that, or drop it.")
        if limit == maximum == 1 and self._scheduler.walltime:
            say("With max_jobs=1 no job overlaps the next, so each walltime loses the data.")
        return replace(self._scaled, minimum=min(int(minimum), maximum), maximum=maximum)

    def _write(self, scaled: Scaled) -> None:
        self._check_open()
        self._scaled = scaled
        self._client.connection.append(scaled)

    def wait_for_workers(self, n: int = 1, timeout: Duration | None = None) -> None:
        """Wait until `n` workers have connected: processes on Dask, and nodes on Ray. If jobs
        cannot start, this closes the cluster and raises, with the end of a job's log."""
        self._check_open()
        n = checked("n", at_least(0), n)
        seconds = checked("timeout", optional(parse_interval), timeout)
        if n > (most := self._scaled.maximum * self._scaled.workers):
            raise UsageError(
                f"{count_of(n, 'worker')} will never come: {count_of(self._scaled.maximum, 'job')} "
                f"can have {most}. Call scale first."
            )
        try:
            if not self._client.watcher.wait_until(lambda: self._workers >= n, seconds):
                jobs = self._client.state.live_jobs()
                states = ", ".join(sorted({f"{j.state.value} {j.reason}".strip() for j in jobs}))
                raise TimeoutError(
                    f"Only {self._workers} of {n} workers came. Jobs: {states or 'none'}."
                )
        except DispatchError:
            self.close()
            raise

    @property
    def _workers(self) -> int:
        return sum(job.workers for job in self._client.state.live_jobs())

    def connect(self) -> Any:
        """Return a `distributed.Client` on Dask. On Ray, this takes the place of `ray.init`."""
        self._check_open()
        return self._engine.open(self)

    @property
    def status(self) -> object:
        """The status that `distributed.Client` reads, with `scheduler_address` and `security`."""
        return self._engine.status(self._client.connection.is_closed)

    def _check_open(self) -> None:
        if failure := self._client.watcher.failure:
            self.close()
            raise failure
        if self._client.connection.is_closed:
            raise UsageError(f"{self!r} is closed. Make a new one.")

    def close(self) -> None:
        """End its jobs and its head, and wait for them to go."""
        if os.getpid() != self._pid or self._client.connection.is_closed:
            return
        atexit.unregister(self.close)
        try:
            if self._engine:
                self._engine.close()
        finally:
            self._client.connection.close()
            self._client.watcher.wait_for_shutdown()
            self._client.disconnect()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cluster({str(self._directory.path)!r})"


def _import_path() -> list[str]:
    return [folder for folder in own_import_path() if folder]
