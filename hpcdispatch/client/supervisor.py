"""Seeing to it that a run has a manager, and standing in for one that is silent."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

from hpcdispatch.client.views.console import say
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal import records as r
from hpcdispatch.journal.launcher import ManagerLauncher
from hpcdispatch.journal.replay import Replay
from hpcdispatch.schedulers import queue_of
from hpcdispatch.schedulers.queue import QueueError
from hpcdispatch.units import format_duration

_LONG_SILENCE = 20


class ManagerSupervisor:
    """Keeps a manager alive for as long as a client needs one, and ends jobs without one."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._state, self._directory = replay, replay.state, replay.directory
        self._launcher = ManagerLauncher(replay.directory)
        self.monitor = self._launcher.monitor
        self._has_told_of_silence = False

    @property
    def silence(self) -> float:
        return self.monitor.silence

    def look(self) -> int:
        """The number of the newest lease."""
        self.monitor.refresh()
        return self.monitor.lease.number

    def reset_starts(self) -> None:
        self._launcher.reset_starts()

    def ensure(self, *, for_work: bool, for_jobs_since: int | None = None) -> None:
        """Start a manager if none is alive, and tasks or jobs need one."""
        self.monitor.refresh()
        holder = self.monitor.holder
        if self.is_absent():
            self._has_told_of_silence = False
            self._replay.refresh()  # Its last records may say that the work is done.
            if (for_work and self._state.has_work) or self._has_jobs_to_end(for_jobs_since):
                self._launcher.start_manager()
        elif self.monitor.silence > _LONG_SILENCE and not self._has_told_of_silence:
            self._has_told_of_silence = True
            where = f" on {holder.process.host}" if holder else ""
            limit = format_duration(self.monitor.silence_limit(self._state.file_latency))
            say(f"The manager{where} is not responding. Another takes over after {limit}.")

    def start_early(self) -> None:
        """`ensure` for new work, before the first poll. That meets any error again."""
        with suppress(DispatchError):
            self.ensure(for_work=True)

    def is_followed(self) -> bool:
        """Whether the last look found a manager at work, whose journal is being read. It touches
        no file, and yet notices the end of a manager on this host."""
        holder, lease = self.monitor.holder, self.monitor.lease.number
        is_read = self._replay.is_reading_lease(lease) and self._state.has_work
        return bool(is_read and holder and holder.contact and not self.is_absent())

    def is_absent(self) -> bool:
        return self.monitor.is_vacant(self._state.file_latency)

    def has_shut_down(self, since: int) -> bool:
        """Whether the jobs and the manager have gone, for one who has waited since that lease."""
        started = self._launcher.started
        is_running = started is not None and started.poll() is None
        return self.is_absent() and not is_running and not self._has_jobs_to_end(since)

    def _has_jobs_to_end(self, since: int | None) -> bool:
        """Whether jobs or `on_end` need a manager. Not if a later one has tried, and left."""
        holder = self.monitor.holder
        if since is None or (holder and holder.released and self.monitor.lease.number > since):
            return False
        is_announced = not self._state.due_on_end
        return not (is_announced and all(job.settled for job in self._state.jobs.values()))

    def mark_cancelled(self, jobs: list[r.Job]) -> None:
        for job in jobs:
            self._directory.job(job.name).mark_cancelled()

    def cancel_jobs(self) -> None:
        """Cancel the live jobs directly, when the manager neither answers nor can be replaced."""
        pools: defaultdict[str, list[str]] = defaultdict(list)
        for job in sorted(self._state.live_jobs(), key=lambda job: job.after is None):
            if job.id:
                pools[job.pool].append(job.id)
        for pool, ids in pools.items():
            try:
                queue_of(self._state.pools[pool], self._directory).cancel(ids)
            except QueueError as error:
                raise DispatchError(
                    f"The tasks are cancelled, but not their jobs: {' '.join(ids)}. Those leave as "
                    f"soon as they run, or cancel them by hand. {error}"
                ) from None
