"""A runner's link to the manager: finding its head, starting a worker, or starting a manager."""

import os
import socket
import subprocess
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

import msgspec

from hpcdispatch.engines.addresses import first_reachable
from hpcdispatch.engines.base import RUNNER_SOCKET, WorkerConfig
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.launcher import ManagerLauncher
from hpcdispatch.journal.lease import HeadAddress, Lease, LeaseHolder
from hpcdispatch.limits import limits_behind
from hpcdispatch.processes import START_FOLDER, Child, our_module
from hpcdispatch.runner.allocation import Allocation
from hpcdispatch.runner.output import log
from hpcdispatch.timers import in_background
from hpcdispatch.units import describe_exit, format_duration

#: A waiting client should win the race to start a manager: its manager outlives any job.
_CLIENTS_HEAD_START = 2.0
_MAX_WORKER_STARTS = 5
#: An engine worker may take long to import on a slow file system.
_MIN_WORKER_TIMEOUT = 60
#: Beats of the manager, during which no address answered, that prove the network to be at fault.
_UNREACHABLE_BEATS = 2
#: How long a route is waited for that has worked for this node, or else for another.
_OWN_ROUTE_TIMEOUT, _OTHERS_ROUTE_TIMEOUT = 900.0, 300.0
#: Between the starts of workers, once many in a row have failed.
_RESTART_DELAY = 10.0
#: For a manager in our job to finish, and for one that may still be queueing its successor.
_MANAGER_GRACE, _SUCCESSOR_GRACE = 10.0, 70.0

#: The head's address that answers, and the address of ours that leads there.
Route = tuple[tuple[str, int], str]


class Uplink:
    """Keeps a worker attached to the manager. `step` raises DispatchError while none can be had."""

    def __init__(self, allocation: Allocation, scratch: Path) -> None:
        self._allocation, self._settings, self._scratch = allocation, allocation.settings, scratch
        own_node = allocation.node if self._settings.queued else ""
        self._launcher = ManagerLauncher(allocation.directory, own_node)
        self._vacant_since: float | None = None
        self._worker: Child | None = None
        self._workers_started = 0
        #: How the last worker ended, unless we ended it for its silence.
        self._last_status: int | None = None
        #: The hosts from which a manager has reached us.
        self._heard_from: set[str] = set()
        self._follow(0, time.monotonic())

    def _follow(self, lease: int, now: float) -> None:
        self._stop_worker()
        self._lease, self._address_finder = lease, AddressFinder()
        self._heard_at = self._quiet_since = now
        self._failed_starts = 0

    def heard(self, now: float) -> None:
        self._heard_at = self._quiet_since = now
        self._failed_starts = 0
        if holder := self._launcher.monitor.holder:
            self._heard_from.add(holder.process.host)

    @property
    def is_attached(self) -> bool:
        worker = self._worker
        return bool(worker and not self._failed_starts and worker.process.poll() is None)

    def step(self, now: float) -> None:
        monitor = self._launcher.monitor
        monitor.refresh()
        if monitor.lease.number != self._lease:
            self._follow(monitor.lease.number, now)
        holder = monitor.holder
        if monitor.is_vacant(self._settings.file_latency):
            self._vacant_since = self._vacant_since or now
            if now - self._vacant_since >= _CLIENTS_HEAD_START or not monitor.lease.number:
                self._launcher.start_manager()
            return
        self._vacant_since = None
        if holder and holder.stand_in:
            self._launcher.start_manager()
        elif holder and holder.contact:
            self._keep_worker(holder, holder.contact, now)

    def _keep_worker(self, holder: LeaseHolder, contact: HeadAddress, now: float) -> None:
        if contact.backend != self._settings.backend:
            raise DispatchError(
                f"This job uses {self._settings.backend}, but the run now uses {contact.backend}."
            )
        if self._worker:
            timeout = max(self._settings.takeover_after / 3, _MIN_WORKER_TIMEOUT)
            silent = now - self._quiet_since > timeout
            if self._worker.process.poll() is None and not silent:
                return
            self._last_status = self._worker.process.returncode
            self._stop_worker()
        route_timeout = route_timeout_for(holder, was_heard=holder.process.host in self._heard_from)
        if self._failed_starts >= _MAX_WORKER_STARTS:
            if now - self._heard_at >= route_timeout:
                raise DispatchError(
                    f"Its {contact.backend} workers got no answer from the manager on "
                    f"{holder.process.host}.{limits_behind('')} {self._advice()}"
                )
            if now - self._quiet_since < _RESTART_DELAY:
                return
        if route := self._address_finder.route(holder, contact, route_timeout):
            self._start_worker(route, now)

    def _advice(self) -> str:
        if self._last_status:
            return f"The last ended with {describe_exit(self._last_status)}: see its error above."
        return "If that host cannot connect to this one, set `interface`, or use `--manager job`."

    def _start_worker(self, route: Route, now: float) -> None:
        self._workers_started += 1
        self._failed_starts += 1
        self._quiet_since = now
        ours = {RUNNER_SOCKET: str(self._scratch / "runner"), "OMP_NUM_THREADS": "1"}
        lease, scratch = self._launcher.monitor.lease, self._scratch / str(self._workers_started)
        self._worker = start_worker(self._allocation, lease, route, scratch, {**os.environ, **ours})

    def _stop_worker(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker = None

    def close(self, *, has_time: bool) -> None:
        """End the worker, and a manager that runs in this batch job after time to finish."""
        manager, grace = self._launcher.started, _SUCCESSOR_GRACE if has_time else _MANAGER_GRACE
        if manager and self._settings.queued:
            for timeout, end in ((grace, manager.terminate), (2, manager.kill)):
                with suppress(subprocess.TimeoutExpired):
                    manager.wait(timeout)
                end()
        self._stop_worker()


def route_timeout_for(holder: LeaseHolder, *, was_heard: bool) -> float:
    """How long to wait for a route to this manager. One that never worked is set up wrongly."""
    return _OWN_ROUTE_TIMEOUT if was_heard else _OTHERS_ROUTE_TIMEOUT if holder.is_reached else 0


class AddressFinder:
    """Finds which of one manager's addresses this node can reach."""

    def __init__(self) -> None:
        self._search: Future[Route | None] | None = None
        self._unreachable_at_beat: int | None = None
        self._unreachable_since = 0.0

    def route(
        self, holder: LeaseHolder, contact: HeadAddress, route_timeout: float
    ) -> Route | None:
        """The route, or None while it is not known. Raises DispatchError if there is none."""
        self._search = self._search or in_background(lambda: first_reachable(contact.addresses))
        wait([self._search], timeout=0.05)
        if not self._search.done():
            return None
        route, self._search = self._search.result(), None
        if route:
            self._unreachable_at_beat = None
        elif self._unreachable_at_beat is None:
            self._unreachable_at_beat, self._unreachable_since = holder.beat, time.monotonic()
            if route_timeout:
                waiting = f"Waiting up to {format_duration(route_timeout)} for the network"
                log(f"hpcdispatch: {holder.process.host} cannot be reached. {waiting}.\n".encode())
        elif (
            holder.beat - self._unreachable_at_beat >= _UNREACHABLE_BEATS
            and time.monotonic() - self._unreachable_since >= route_timeout
        ):
            tried = ", ".join(f"{host}:{port}" for host, port in contact.addresses)
            raise DispatchError(
                f"The manager on {holder.process.host} is alive, but {socket.gethostname()} cannot "
                f"connect to it. Tried: {tried}. Name a network that both are on with "
                "`--head-interface`, or keep the manager on the compute nodes with `--manager job`."
            )
        return route


def start_worker(
    allocation: Allocation, lease: Lease, route: Route, scratch: Path, env: Mapping[str, str]
) -> Child:
    """Start an engine worker. `scratch` is named by how many this runner has started."""
    settings = allocation.settings
    config = WorkerConfig(
        backend=settings.backend,
        head=route[0],
        credential=str(lease.credential),
        member=f"{allocation.node}/{scratch.name}",
        host=allocation.address if settings.interface else route[1],
        scratch=str(scratch),
        size=allocation.size,
        gpus=allocation.gpus,
        for_cluster=settings.for_cluster,
        processes=settings.processes,
    )
    argv = our_module("engines", msgspec.json.encode(config).decode())
    return Child(argv, cwd=None if settings.for_cluster else START_FOLDER, env=env)
