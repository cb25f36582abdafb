"""A runner's link to whichever manager is in charge, and starting one when none is."""

from __future__ import annotations

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from hpcdispatch.engines.base import RUNNER_SOCKET
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.launcher import ManagerLauncher
from hpcdispatch.journal.lease import HeadAddress, LeaseHolder
from hpcdispatch.processes import Child
from hpcdispatch.runner.allocation import Allocation, RunnerSettings
from hpcdispatch.runner.worker import AddressProbe, Route, start_worker

#: A waiting client should win the race to start a manager: its manager outlives any job.
_CLIENTS_HEAD_START = 2.0
_MAX_WORKER_STARTS = 5
#: An engine worker may take long to import on a slow file system.
_MIN_WORKER_TIMEOUT = 60


class Uplink:
    """Raises DispatchError from `step` for as long as no manager can be had."""

    def __init__(
        self,
        directory: RunDirectory,
        settings: RunnerSettings,
        allocation: Allocation,
        scratch: Path,
    ) -> None:
        self._settings = settings
        self._allocation = allocation
        self._scratch = scratch
        self._launcher = ManagerLauncher(directory, allocation.node if settings.queued else "")
        self._vacant_since: float | None = None
        self._worker: Child | None = None
        self._workers_started = 0
        self._follow(0, time.monotonic())

    def _follow(self, lease: int, now: float) -> None:
        self._stop_worker()
        self._lease, self._address_probe = lease, AddressProbe()
        self.heard(now)

    def heard(self, now: float) -> None:
        self._quiet_since, self._failed_starts = now, 0

    @property
    def is_attached(self) -> bool:
        return bool(
            self._worker and not self._failed_starts and self._worker.process.poll() is None
        )

    def step(self, now: float) -> None:
        monitor = self._launcher.monitor
        monitor.look()
        if monitor.lease.number != self._lease:
            self._follow(monitor.lease.number, now)
        holder = monitor.holder
        if monitor.is_vacant(self._settings.takeover_after):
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
            silent = now - self._quiet_since > max(
                self._settings.takeover_after / 3, _MIN_WORKER_TIMEOUT
            )
            if self._worker.process.poll() is None and not silent:
                return
            self._stop_worker()
        if self._failed_starts >= _MAX_WORKER_STARTS:
            raise DispatchError(
                f"{_MAX_WORKER_STARTS} {contact.backend} workers in a row brought no word from the "
                f"manager on {holder.process.host}. If that host cannot connect to this one, set "
                "`interface`, or use `--manager job`."
            )
        if route := self._address_probe.route(holder, contact):
            self._start_worker(route, now)

    def _start_worker(self, route: Route, now: float) -> None:
        self._workers_started += 1
        self._failed_starts += 1
        self._quiet_since = now
        ours = {RUNNER_SOCKET: str(self._scratch / "runner"), "OMP_NUM_THREADS": "1"}
        self._worker = start_worker(
            self._settings,
            self._allocation,
            self._launcher.monitor.lease,
            route,
            self._scratch / str(self._workers_started),
            {**os.environ, **ours},
        )

    def _stop_worker(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker = None

    def close(self) -> None:
        """A manager in a batch job goes with it, and is given a moment to put things in order."""
        manager = self._launcher.started
        if manager and self._settings.queued:
            for timeout, end in ((10, manager.terminate), (2, manager.kill)):
                with suppress(subprocess.TimeoutExpired):
                    manager.wait(timeout)
                end()
        self._stop_worker()
