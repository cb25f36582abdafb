"""The runner in a `Cluster`'s job. It keeps the engine's own workers while they are of use."""

import math
import os
import signal
import time
from pathlib import Path

from hpcdispatch.errors import DispatchError
from hpcdispatch.file_io import private_scratch
from hpcdispatch.journal.lease import LeaseMonitor
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.records import Cause, Heartbeat, Leaving, Left, NodeRecord
from hpcdispatch.processes import Child
from hpcdispatch.runner.allocation import Allocation
from hpcdispatch.runner.leftovers import NODE_MARK
from hpcdispatch.runner.output import log
from hpcdispatch.runner.signals import JobSignals
from hpcdispatch.runner.uplink import AddressFinder, route_timeout_for, start_worker
from hpcdispatch.settings import heartbeat_period
from hpcdispatch.timers import Every
from hpcdispatch.units import describe_exit


class ClusterNode:
    def __init__(self, allocation: Allocation) -> None:
        directory, settings = allocation.directory, allocation.settings
        self._deadline, self._signals = allocation.deadline, JobSignals(allocation.deadline)
        self._settings, self._allocation = settings, allocation
        self._began = self._deadline.now()
        self._folder = directory.job(allocation.job)
        self._journal = JournalWriter(self._folder.journal(allocation.index))
        self._scratch = private_scratch()
        self._monitor = LeaseMonitor(directory)
        self._address_finder = AddressFinder()
        self._workers: Child | None = None
        self._check_due, self._beat = Every(2), Every(heartbeat_period(settings.takeover_after))

    def run(self) -> int:
        """Returns the job's exit status."""
        deadline = self._deadline
        notice = deadline.warn_at - deadline.now(), deadline.notice
        self._write(self._allocation.hello(notice if math.isfinite(deadline.limit) else None))
        try:
            while not (cause := self._step(deadline.now())):
                time.sleep(0.1)
            leaving = Leaving(cause)
        except DispatchError as error:
            log(f"hpcdispatch: {error}\n".encode())
            leaving = Leaving(Cause.BROKEN, str(error))
        finally:
            if self._workers:
                self._workers.kill()
            self._signals.close()
            self._scratch.cleanup()
        self._write(leaving, Left(time.time()))
        return int(leaving.cause is Cause.BROKEN)

    def _step(self, now: float) -> Cause | None:
        """Returns why to leave, if it is time."""
        if signal.SIGTERM in (signals := self._signals.take()):
            return Cause.TERMINATED
        if now >= self._deadline.leave_at:
            return Cause.WALLTIME
        if signals:
            self._write(Leaving(Cause.WARNED))
        if self._beat(now):
            self._write(Heartbeat())
        if self._workers and (status := self._workers.process.poll()) is not None:
            if status:
                raise DispatchError(f"The node's workers ended with {describe_exit(status)}.")
            return Cause.DISMISSED
        if self._check_due(now) or not self._workers:
            self._monitor.refresh()
            latency = self._settings.file_latency
            # Until we have seen our manager, an earlier Cluster's lease may be all that shows.
            if self._monitor.is_vacant(latency) and (self._workers or now > self._began + latency):
                return Cause.DISMISSED
            if self._folder.listing().is_cancelled:
                return Cause.TERMINATED
        self._workers = self._workers or self._attach()
        return None

    def _attach(self) -> Child | None:
        holder, settings = self._monitor.holder, self._settings
        if not (holder and holder.contact and holder.is_alive()):
            return None
        timeout = route_timeout_for(holder, was_heard=False)
        if not (route := self._address_finder.route(holder, holder.contact, timeout)):
            return None
        path = os.pathsep.join(filter(None, [*settings.path, os.environ.get("PYTHONPATH")]))
        scratch = Path(self._scratch.name, "1")
        environment = {**os.environ, "PYTHONPATH": path, NODE_MARK: str(self._journal.path)}
        return start_worker(self._allocation, self._monitor.lease, route, scratch, environment)

    def _write(self, *records: NodeRecord) -> None:
        self._journal.append(*records)
        self._journal.sync()
