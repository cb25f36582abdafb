"""JobManager: a manager in the user's own process."""

import os
import time

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import HeldLease, LeaseMonitor
from hpcdispatch.manager.loop import ManagerLoop
from hpcdispatch.settings import RunSettings


class JobManager:
    """Manages a run in this process, in the foreground. Runs otherwise start their own manager."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self._directory = RunDirectory(run_dir).check()
        self._directory.check_private()

    def run(self) -> None:
        """Return when no work is left, or raise the error that stopped the run."""
        monitor = LeaseMonitor(self._directory)
        monitor.refresh()
        first_seen = monitor.lease, monitor.holder
        while not monitor.is_vacant(RunSettings().file_latency):
            if monitor.holder and (monitor.lease, monitor.holder) != first_seen:
                process = monitor.holder.process
                raise UsageError(
                    f"{self._directory} already has a manager: process {process.pid} on "
                    f"{process.host}. Follow it with `hpcdispatch resume {self._directory}`."
                )
            time.sleep(0.2)
            monitor.refresh()
        if not (held_lease := HeldLease.claim(self._directory, monitor.lease.number + 1, starts=1)):
            return self.run()
        loop = ManagerLoop(held_lease, inside=None, may_stand_in=False)
        loop.serve()
        if stopped := loop.state.stopped:
            raise stopped.to_error()
        return None
