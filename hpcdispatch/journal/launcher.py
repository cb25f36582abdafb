"""Starting a manager when none is alive. Clients and runners do it in the same way."""

import socket
import subprocess
import tempfile
import time
from typing import IO

from hpcdispatch.errors import DispatchError, MaxRestartsReachedError
from hpcdispatch.file_io import read_tail
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import STABLE_AFTER, LeaseMonitor
from hpcdispatch.journal.stop_note import leave_stop_note
from hpcdispatch.limits import limits_behind
from hpcdispatch.processes import START_FOLDER, our_module

#: Managers in a row that may end young and without progress.
MAX_STARTS = 10


class ManagerLauncher:
    """Starts managers, and gives up when they keep dying."""

    def __init__(self, directory: RunDirectory, node: str = "") -> None:
        """`node` is `job/index` for a runner in a batch job, whose managers end with that job."""
        self.monitor = LeaseMonitor(directory)
        self.started: subprocess.Popen[bytes] | None = None
        self._directory = directory
        self._node = node
        self._claiming = 0
        self._next_start_at = 0.0
        self._output: IO[bytes]
        self._starts_from: int | None = None
        self._own_starts: list[float] = []

    def reset_starts(self) -> None:
        """Reset the count of starts, after progress or a new request from the user."""
        self._starts_from = self.monitor.lease.number
        self._own_starts.clear()

    def start_manager(self) -> None:
        """Start a manager for the next lease, unless we have. If several race, the losers exit."""
        try:
            self._start_manager()
        except DispatchError as error:
            leave_stop_note(self._directory, str(error))
            raise

    def _start_manager(self) -> None:
        if self.started and self._claiming > self.monitor.lease.number:
            if (status := self.started.poll()) is None:
                return
            self.started = None
            self._output.seek(0)
            if status > 0 and (said := self._output.read().decode(errors="replace").strip()):
                raise _failed_to_start(said[-2000:])
            if status == 0:  # It lost to another manager whose lease does not show here yet.
                self._own_starts[-1:] = []
                self._next_start_at = time.monotonic() + 2
            return
        if time.monotonic() < self._next_start_at:
            return
        holder, now = self.monitor.holder, time.monotonic()
        was_reset = self._starts_from == self.monitor.lease.number
        starts = holder.starts if holder and not was_reset else 0
        self._own_starts = [when for when in self._own_starts if now - when < STABLE_AFTER]
        if max(starts, len(self._own_starts)) >= MAX_STARTS:
            tail = read_tail(log := self.monitor.lease.log) or "(nothing)"
            raise MaxRestartsReachedError(
                f"{MAX_STARTS} managers in a row ended without progress.{limits_behind(tail)} If "
                f"{socket.gethostname()} kills long processes, use `--manager job`. The end of "
                f"{log}:\n{tail}"
            )
        self._own_starts.append(now)
        self._claiming = self.monitor.lease.number + 1
        argv = our_module("manager", self._directory.path, self._claiming, starts + 1, self._node)
        try:
            # Not our own stderr, which the manager would hold open for as long as it lives.
            self._output = tempfile.TemporaryFile()  # noqa: SIM115
            self.started = subprocess.Popen(
                argv,
                cwd=START_FOLDER,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=not self._node,  # PBS ends a job by its session.
            )
        except OSError as error:
            raise _failed_to_start(f"{error}.") from None


def _failed_to_start(why: str) -> DispatchError:
    return DispatchError(f"The manager failed to start. {why}{limits_behind(why)}")
