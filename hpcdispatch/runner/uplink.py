"""A runner's link to whichever manager is in charge, and starting one when none is."""

from __future__ import annotations

import os
import socket
import subprocess
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import msgspec

from hpcdispatch.engines.addresses import first_reachable
from hpcdispatch.engines.base import RUNNER_SOCKET, Attachment
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import Contact, Holder
from hpcdispatch.journal.succession import Succession
from hpcdispatch.processes import Child, our_module
from hpcdispatch.runner.allocation import Allocation, RunnerSettings

#: A waiting client should win the race to start a manager: its manager outlives any job.
_CLIENTS_HEAD_START = 2.0
#: Beats of the manager, during which no address answered, that prove the network to be at fault.
_UNREACHABLE_BEATS = 2
_MAX_WORKER_STARTS = 5
#: An engine worker may take long to import on a slow file system.
_MIN_PATIENCE = 60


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
        self._host = settings.interface and allocation.address
        self._succession = Succession(directory, allocation.node if settings.queued else "")
        self._vacant_since: float | None = None
        self._prober = ThreadPoolExecutor(1)
        self._probe: Future[tuple[tuple[str, int], str] | None] | None = None
        self._worker: Child | None = None
        self._workers_started = 0
        self._follow(0, time.monotonic())

    def _follow(self, lease: int, now: float) -> None:
        self._stop_worker()
        self._lease, self._probe = lease, None
        self._unreachable_at_beat: int | None = None
        self.heard(now)

    def heard(self, now: float) -> None:
        self._quiet_since, self._fruitless_starts = now, 0

    @property
    def is_attached(self) -> bool:
        return bool(
            self._worker and not self._fruitless_starts and self._worker.process.poll() is None
        )

    def step(self, now: float) -> None:
        watch = self._succession.watch
        watch.look()
        if watch.lease.number != self._lease:
            self._follow(watch.lease.number, now)
        holder = watch.holder
        if watch.is_vacant(self._settings.takeover_after):
            self._vacant_since = self._vacant_since or now
            if now - self._vacant_since >= _CLIENTS_HEAD_START or not watch.lease.number:
                self._succession.start_manager()
            return
        self._vacant_since = None
        if holder and holder.stand_in:
            self._succession.start_manager()
        elif holder and holder.contact:
            self._keep_worker(holder, holder.contact, now)

    def _keep_worker(self, holder: Holder, contact: Contact, now: float) -> None:
        if contact.backend != self._settings.backend:
            raise DispatchError(
                f"This job uses {self._settings.backend}, but the run now uses {contact.backend}."
            )
        if self._worker:
            silent = now - self._quiet_since > max(self._settings.takeover_after / 3, _MIN_PATIENCE)
            if self._worker.process.poll() is None and not silent:
                return
            self._stop_worker()
        if self._fruitless_starts >= _MAX_WORKER_STARTS:
            raise DispatchError(
                f"{_MAX_WORKER_STARTS} {contact.backend} workers in a row brought no word from the "
                f"manager on {holder.process.host}. If that host cannot connect to this one, set "
                "`interface`, or use `--manager job`."
            )
        self._probe = self._probe or self._prober.submit(first_reachable, contact.addresses)
        if wait([self._probe], timeout=0.05).done:
            route, self._probe = self._probe.result(), None
            if route:
                self._start_worker(*route, now)
            else:
                self._note_unreachable(holder, contact)

    def _note_unreachable(self, holder: Holder, contact: Contact) -> None:
        if self._unreachable_at_beat is None:
            self._unreachable_at_beat = holder.beat
        if holder.beat - self._unreachable_at_beat >= _UNREACHABLE_BEATS:
            tried = ", ".join(f"{host}:{port}" for host, port in contact.addresses)
            raise DispatchError(
                f"The manager on {holder.process.host} is alive, but {socket.gethostname()} cannot "
                f"connect to it. Tried: {tried}. Name a network that both are on with "
                "`--head-interface`, or keep the manager on the compute nodes with `--manager job`."
            )

    def _start_worker(self, head: tuple[str, int], own_address: str, now: float) -> None:
        self._workers_started += 1
        self._fruitless_starts += 1
        self._quiet_since, self._unreachable_at_beat = now, None
        lease = self._succession.watch.lease
        attachment = Attachment(
            backend=self._settings.backend,
            head=head,
            credential=str(lease.credential),
            member=f"{self._allocation.node}/{self._workers_started}",
            host=self._host or own_address,
            scratch=str(self._scratch / str(self._workers_started)),
            size=self._allocation.size,
        )
        self._worker = Child(
            our_module("engines", msgspec.json.encode(attachment).decode()),
            cwd=lease.directory.path,
            env={
                **os.environ,
                RUNNER_SOCKET: str(self._scratch / "runner"),
                "OMP_NUM_THREADS": "1",
            },
        )

    def _stop_worker(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker = None

    def close(self) -> None:
        """A manager in a batch job goes with it, and is given a moment to put things in order."""
        manager = self._succession.started
        if manager and self._settings.queued:
            for end in (manager.terminate, manager.kill):
                with suppress(subprocess.TimeoutExpired):
                    manager.wait(2)
                end()
        self._stop_worker()
        self._prober.shutdown(wait=False)
