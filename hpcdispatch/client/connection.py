"""A client's one way to its run: append, follow, store values, and ensure a manager."""

import itertools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpcdispatch.client.views.console import say
from hpcdispatch.errors import DispatchError
from hpcdispatch.file_io import length_of
from hpcdispatch.journal import records as r
from hpcdispatch.journal.attempts import Attempts
from hpcdispatch.journal.directory import Blobs, RunDirectory
from hpcdispatch.journal.environments import EnvironmentCleaner, store_environment
from hpcdispatch.journal.launcher import ManagerLauncher
from hpcdispatch.journal.live import LiveReader
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.summary import is_managed, stored_summary, write_summary
from hpcdispatch.limits import limits_behind
from hpcdispatch.processes import ProcessId
from hpcdispatch.schedulers import queue_of
from hpcdispatch.schedulers.queue import QueueError
from hpcdispatch.tasks.inputs.declared import upload
from hpcdispatch.units import format_duration

_LONG_SILENCE = 20


class Connection:
    """One client's access to a run directory. Hold `lock` while using `state`.

    It takes a client's number at its first write, so one that only reads leaves no trace.
    """

    def __init__(
        self, directory: RunDirectory, *, with_unaccepted: bool = False, job: str = ""
    ) -> None:
        """`with_unaccepted` is for a reader, who should also see results that await a manager.
        `job` is for a slot."""
        self._job = job
        self._directory, self.path = directory, directory.path
        # A client of which the run does not know yet could lose its values to a `clean`.
        self.blobs: Blobs = (own_view := RunDirectory(directory.path))
        own_view.before_storing = self.register
        self.live = LiveReader(directory)
        #: The same lock as `lock`, but quicker to take.
        self.mutex = threading.RLock()
        self.lock = threading.Condition(self.mutex)
        with_unaccepted = with_unaccepted and not is_managed(directory)
        self._replay = Replay.read(directory)
        if with_unaccepted or self._replay.is_damaged:
            self._replay.read_unaccepted()
        self._replay.find_losses()
        self.state, self.manager = self._replay.state, ManagerSupervisor(self._replay)
        #: Raises if the state can no longer be trusted.
        self.check, self.lengths = self._replay.check, self._replay.lengths
        self.lost_code = self._replay.lost_code()
        #: Zero until `register`.
        self.number = 0
        self.is_closed = self.is_disconnected = False
        self.written_at = time.monotonic()
        self._journal: JournalWriter | None = None
        self._is_synced, self._submission_numbers = True, itertools.count()
        self._private_blobs: dict[bytes, r.Blob] = {}
        for damage in self._replay.damage():
            say(damage)

    def __str__(self) -> str:
        return str(self._directory)

    # Append

    def register(self) -> int:
        """Become one of the run's clients, which any `append` also does. Returns our number."""
        if not self._journal:
            self.append()
        return self.number

    def next_submission_id(self) -> r.SubmissionId:
        return self.register(), next(self._submission_numbers)

    def append(self, *records: r.ClientRecord) -> None:
        with self.mutex, self._replay.changing():
            if self._replay.lost_results:
                records = (*self._losses_among(records), *records)
            try:
                journal = self._journal = self._journal or self._open_journal()
                self._is_synced = False
                self._replay.take_own(self.number, records, journal.append(*records))
                if self.is_disconnected:  # Readers stop here, so a later write begins another.
                    journal.append(r.Disconnected())
                    self.sync()
                    journal.close()
                    self._journal = None
                    self._replay.own_client = 0
                    self._replay.read_client(self.number)
            except OSError as error:
                if self._journal:
                    self._replay.read_client(self.number)
                raise self._unwritable(error) from None
            self.written_at = time.monotonic()

    def _losses_among(self, records: Iterable[r.ClientRecord]) -> list[r.Lost]:
        """A loss is journalled only for a task that is redone: its file may yet be restored."""
        lost = self._replay.lost_results
        keys = (key for each in records if isinstance(each, r.Added) for key in each.keys)
        rounds = [(key, lost.pop(key)) for key in keys if key in lost]
        return [r.Lost(rounds)] if rounds else []

    def _open_journal(self) -> JournalWriter:
        self._directory.prepare_for_writing()
        self.number = self._replay.own_client = self._directory.clients.claim_next()
        self._journal = JournalWriter(self._directory.clients[self.number] / "journal")
        self._journal.append(r.Opened(ProcessId.of(os.getpid()), self._job))
        return self._journal

    def _unwritable(self, error: OSError) -> DispatchError:
        return DispatchError(
            f"The run {self} cannot be written: {error.strerror}.{limits_behind(error)} "
            "Free some space or quota, then run the same command again."
        )

    def sync(self) -> None:
        if self._journal and not self._is_synced:
            self._journal.sync()
            self._is_synced = True

    def close(self) -> None:
        """Record that we add no more tasks, so that jobs need not wait for any."""
        with self.lock:
            self.is_closed = True
            if self._journal and not self.state.clients[self.number].closed:
                self.append(r.Closed())
                self.sync()

    def disconnect(self) -> None:
        with self.lock, suppress(DispatchError, OSError):
            self.is_closed = self.is_disconnected = True
            if self._journal:
                self.append()
                EnvironmentCleaner(self._replay).remove_unneeded()
                # Our last record has outdated the summary, and no manager will renew it.
                (monitor := self.manager.monitor).refresh()
                if monitor.holder and monitor.holder.released:
                    # What was lost may have been redone, and the manager may have found more.
                    stored = stored_summary(self._directory)
                    if self._replay.refresh().damage() or (stored and stored.damage):
                        self._replay.find_losses()
                    write_summary(
                        self._replay, monitor.lease, length_of(monitor.lease.journal) or 0
                    )

    # Follow

    def refresh(
        self, *, new_clients: bool = True, new_managers: bool = True, of_slots: bool = True
    ) -> RunState:
        self._replay.refresh(new_clients=new_clients, new_managers=new_managers, of_slots=of_slots)
        return self.state

    @property
    def is_damaged(self) -> bool:
        return self._replay.is_damaged

    def save_snapshot(self) -> None:
        """After a change to many tasks, which every reader would else have to replay."""
        with self.mutex:
            self._replay.refresh().save_readers_snapshot()

    def attempts(self) -> Attempts:
        return Attempts(self._replay)

    def is_read_by_manager(self) -> bool:
        """Whether a manager has seen all that we have appended."""
        summary, length = stored_summary(self._directory), self._replay.client_lengths()
        own = length.get(self.number, -1)
        return bool(summary and summary.client_lengths.get(self.number, -1) >= own)

    # Values, beside `blobs`

    def store_private(self, data: bytes) -> r.Blob:
        """Store data that may hold a secret. It is deleted once no task needs it."""
        if data not in self._private_blobs:
            try:
                self._private_blobs[data] = store_environment(
                    self._directory, self.register(), data
                )
            except OSError as error:
                raise self._unwritable(error) from None
        return self._private_blobs[data]

    def upload(self, paths: list[Path]) -> str:
        return upload(paths, self._directory.uploads)


class ManagerSupervisor:
    """Keeps a manager alive for as long as a client needs one, and ends jobs without one."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._state, self._directory = replay, replay.state, replay.directory
        self._launcher = ManagerLauncher(replay.directory)
        self.monitor, self.reset_starts = self._launcher.monitor, self._launcher.reset_starts
        self._has_told_of_silence = False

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
            say(f"The manager{where} has gone silent. Another takes over after {limit} of that.")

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
