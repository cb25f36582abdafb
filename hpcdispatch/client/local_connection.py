"""The connection to a run whose directory this process can see."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate

from hpcdispatch.client.connection import Connection, P, T
from hpcdispatch.client.location import Location
from hpcdispatch.client.supervisor import ManagerSupervisor
from hpcdispatch.client.views.console import say
from hpcdispatch.file_io import length_of
from hpcdispatch.journal import records as r
from hpcdispatch.journal.attempts import AttemptFiles, Attempts
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.environments import EnvironmentCleaner, store_environment
from hpcdispatch.journal.live import LiveReader
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.summary import is_managed, stored_summary, write_summary
from hpcdispatch.processes import ProcessId
from hpcdispatch.tasks.inputs.declared import finish_upload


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
