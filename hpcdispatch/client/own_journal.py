"""The journal that one client writes."""

from __future__ import annotations

import os

from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.records import ClientRecord, Departed, Opened
from hpcdispatch.processes import ProcessId


class OwnJournal:
    """It takes a client's number at its first write, so one that only reads leaves no trace."""

    def __init__(self, directory: RunDirectory) -> None:
        self.number = 0
        self._directory = directory
        self._writer: JournalWriter | None = None
        self._is_synced = True

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def append(self, *records: ClientRecord) -> int:
        """Returns how many bytes the records took."""
        if not self._writer:
            self._directory.upgrade()
            self.number = self._directory.clients.claim_next()
            self._writer = JournalWriter(self._directory.clients[self.number] / "journal")
            self._writer.append(Opened(ProcessId.of(os.getpid())))
        self._is_synced = False
        return len(self._writer.append(*records))

    def sync(self) -> None:
        if self._writer and not self._is_synced:
            self._writer.sync()
            self._is_synced = True

    def finish(self) -> None:
        """Readers stop following it here, so a later `append` begins another journal."""
        if self._writer:
            self.append(Departed())
            self.sync()
            self._writer.close()
            self._writer = None
