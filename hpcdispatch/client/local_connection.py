"""The connection to a run whose directory this process can see."""

from __future__ import annotations

import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Concatenate

from hpcdispatch.client.connection import Connection, P, T
from hpcdispatch.client.location import Location
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import DispatchError
from hpcdispatch.file_io import length_of
from hpcdispatch.journal import records as r
from hpcdispatch.journal.attempts import AttemptFiles, Attempts
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.environments import EnvironmentCleaner, store_environment
from hpcdispatch.journal.launcher import ManagerLauncher
from hpcdispatch.journal.live import LiveReader
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.summary import is_managed, stored_summary, write_summary
from hpcdispatch.processes import ProcessId
from hpcdispatch.schedulers import queue_of
from hpcdispatch.schedulers.queue import QueueError
from hpcdispatch.tasks.inputs.declared import finish_upload
from hpcdispatch.units import format_duration

_LONG_SILENCE = 20


class LocalConnection(Connection):
    manager: ManagerSupervisor

    def __init__(
        self, directory: RunDirectory, *, with_unaccepted: bool = False, job: str = ""
    ) -> None:
        """See `Location.connect`. `job` is for a slot."""
        with_unaccepted = with_unaccepted and not is_managed(directory)
        self._replay = replay = Replay.read(directory)
        if with_unaccepted or replay.is_damaged:
            replay.read_unaccepted()
        replay.find_losses()
        super().__init__(Location(directory), replay)
        # A client of which the run does not know yet could lose its values to a `clean`.
        self.blobs = own_view = RunDirectory(directory.path)
        own_view.before_storing = self.register
        self.live, self.manager = LiveReader(directory), ManagerSupervisor(replay)
        self.lost_code, self.lengths = replay.lost_code(), replay.lengths
        self._job, self._is_synced = job, True
        self._journal: JournalWriter
        for damage in replay.damage():
            say(damage)

    def call(
        self,
        function: Callable[Concatenate[LocalConnection, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        return function(self, *args, **kwargs)

    # Append

    def _open_journal(self) -> None:
        with self._replay.changing():
            self.directory.prepare_for_writing()
            self.number = self._replay.own_client = self.directory.clients.claim_next()
            self._journal = JournalWriter(self.directory.clients[self.number] / "journal")
            self._journal.append(r.Opened(ProcessId.of(os.getpid()), self._job))

    def _write(self, records: tuple[r.ClientRecord, ...]) -> None:
        with self._replay.changing():
            self._is_synced = False
            try:
                self._replay.take_own(self.number, records, self._journal.append(*records))
            except OSError:
                self._replay.read_client(self.number)
                raise

    def _end_journal(self) -> None:
        self._write((r.Disconnected(),))
        self.sync()
        self._journal.close()
        self._replay.own_client = 0

    def sync(self, *, may_lag: bool = False) -> None:
        if self._has_journal and not self._is_synced:
            self._journal.sync()
            self._is_synced = True

    def _tidy_up(self) -> None:
        EnvironmentCleaner(self._replay).remove_unneeded()
        # Our last record has outdated the summary, and no manager will renew it.
        (monitor := self.manager.monitor).refresh()
        if monitor.holder and monitor.holder.released:
            # What was lost may have been redone, and the manager may have found more.
            stored = stored_summary(self.directory)
            if self._replay.refresh().damage() or (stored and stored.damage):
                self._replay.find_losses()
            write_summary(self._replay, monitor.lease, length_of(monitor.lease.journal) or 0)

    # Follow

    def refresh(self, *, may_lag: bool = False, timeout: float | None = None) -> RunState:
        return self._replay.refresh().state

    def poll(self, *, new_clients: bool, new_managers: bool, of_slots: bool) -> None:
        self.sync()
        self._replay.refresh(new_clients=new_clients, new_managers=new_managers, of_slots=of_slots)

    @property
    def is_damaged(self) -> bool:
        return self._replay.is_damaged

    def save_snapshot(self) -> None:
        """After a change to many tasks, which every reader would else have to replay."""
        with self.mutex:
            self._replay.refresh().save_readers_snapshot()

    def attempts(self) -> Attempts:
        return Attempts(self.state, AttemptFiles(self.state, self.directory))

    def is_read_by_manager(self) -> bool:
        return self.length_read_by_manager() >= self._replay.client_lengths().get(self.number, 0)

    def length_read_by_manager(self) -> int:
        """Of this client's journal. Below zero if no manager has told."""
        summary = stored_summary(self.directory)
        return summary.client_lengths.get(self.number, 0) if summary else -1

    # Values

    def _store_private(self, client: int, data: bytes) -> r.Blob:
        return store_environment(self.directory, client, data)

    def _copy(self, paths: list[Path], folder: Path) -> None:
        (draft := folder.with_name(f".{os.urandom(6).hex()}")).mkdir(parents=True)
        for path in paths:
            (shutil.copytree if path.is_dir() else shutil.copy)(path, draft / path.name)
        finish_upload(draft, folder)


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
            say(f"The manager{where} has gone silent. Another takes over after {limit} of that.")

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
