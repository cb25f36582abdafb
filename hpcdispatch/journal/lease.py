"""Leases: which manager is in charge, and when another may take over."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from hpcdispatch.files import write_whole
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.processes import ProcessId
from hpcdispatch.settings import RunSettings

_LONGEST_GAP = 3
#: A manager that has lived this long was not crashing at its start.
STABLE_AFTER = 600


class HeadAddress(msgspec.Struct, frozen=True):
    """Where a manager's head listens."""

    backend: str
    #: Host and port, in the order in which to try them.
    addresses: list[tuple[str, int]]
    dashboard: str | None = None


class LeaseHolder(msgspec.Struct, frozen=True):
    """The content of a lease, which its manager rewrites with each heartbeat."""

    process: ProcessId
    #: Managers that died young and without progress, one after another, this one included.
    starts: int
    takeover_after: float
    beat: int = 0
    contact: HeadAddress | None = None
    #: It only submits jobs, and yields to the first of them that starts.
    stand_in: bool = False
    released: bool = False

    def is_alive(self, silence: float = 0) -> bool:
        """The one rule for whether a manager lives, given the seconds since its last heartbeat."""
        return not (self.released or self.process.is_gone() or silence > self.takeover_after)


@dataclass(frozen=True)
class Lease:
    """The folder of one manager. The highest number is in charge."""

    directory: RunDirectory
    number: int

    @property
    def folder(self) -> Path:
        return self.directory.leases[self.number]

    @property
    def journal(self) -> Path:
        return self.folder / "journal"

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def events(self) -> Path:
        return self.folder / "events.jsonl"

    @property
    def credential(self) -> Path:
        return self.folder / "credential"

    def holder(self) -> LeaseHolder | None:
        try:
            return msgspec.json.decode((self.folder / "holder.json").read_bytes(), type=LeaseHolder)
        except (OSError, msgspec.DecodeError):
            return None

    def live_holder(self) -> LeaseHolder | None:
        """The holder if it is alive, for display. On another host, its age is its silence."""
        if not (holder := self.holder()):
            return None
        age = time.time() - (self.folder / "holder.json").stat().st_mtime
        return holder if holder.is_alive(0 if holder.process.is_local else age) else None

    def write(self, holder: LeaseHolder) -> None:
        write_whole(self.folder / "holder.json", msgspec.json.encode(holder), durable=False)

    def is_superseded(self) -> bool:
        # By a listing, since NFS remembers for a while that a name did not exist.
        return self.directory.leases.last() > self.number

    def seal(self) -> None:
        """Fix the journal's length, so that a superseded manager's later writes are ignored."""
        if self.sealed_length() is None:
            length = 0
            # Only opening the file makes NFS ask for its true length.
            with suppress(FileNotFoundError), self.journal.open("rb") as journal:
                length = journal.seek(0, os.SEEK_END)
            write_whole(self.folder / "sealed", str(length).encode())

    def sealed_length(self) -> int | None:
        try:
            return int((self.folder / "sealed").read_bytes())
        except (FileNotFoundError, ValueError):
            return None


class LeaseMonitor:
    """Follows the latest lease, and times its silence by the observer's own clock."""

    def __init__(self, directory: RunDirectory) -> None:
        self.lease = Lease(directory, 0)
        self.holder: LeaseHolder | None = None
        #: Seconds for which the lease was seen to stand still.
        self.silence = 0.0
        self._looked_at = time.monotonic()

    def refresh(self) -> None:
        lease = Lease(self.lease.directory, self.lease.directory.leases.last())
        holder, now = lease.holder(), time.monotonic()
        if lease.number == self.lease.number and holder in (None, self.holder):
            # If the observer was held up, so perhaps was the manager, by the same file system.
            self.silence += min(now - self._looked_at, _LONGEST_GAP)
        else:
            self.lease, self.holder, self.silence = lease, holder, 0
        self._looked_at = now

    def is_vacant(self, takeover_after: float) -> bool:
        if self.lease.number == 0:
            return True
        if self.holder is None:
            # Its claimant writes the holder next thing, so there is no need to wait for long.
            return self.silence > min(takeover_after, 60)
        return not self.holder.is_alive(self.silence)


class HeldLease:
    """A lease as its own manager has it, with a thread for the heartbeat."""

    @classmethod
    def claim(cls, directory: RunDirectory, number: int, starts: int) -> HeldLease | None:
        """Take the lease with this number. Returns None if another manager was quicker."""
        return cls(Lease(directory, number), starts) if directory.leases.claim(number) else None

    def __init__(self, lease: Lease, starts: int) -> None:
        self.lease = lease
        self._holder = LeaseHolder(ProcessId.of(os.getpid()), starts, RunSettings().takeover_after)
        self._lock = threading.Lock()
        self._changed = threading.Event()
        try:
            lease.write(self._holder)
        except OSError:
            lease.folder.rmdir()  # Or the next claimant would wait for us.
            raise
        for number in range(1, lease.number):
            Lease(lease.directory, number).seal()
        # In a thread, since replaying a large run may take longer than `takeover_after`.
        threading.Thread(target=self._beat, name="lease", daemon=True).start()

    def announce(self, **changes: Any) -> None:
        if any(getattr(self._holder, name) != value for name, value in changes.items()):
            self._write(**changes)
            self._changed.set()

    def _write(self, **changes: Any) -> None:
        with self._lock:
            beat = self._holder.beat + 1
            self._holder = msgspec.structs.replace(self._holder, beat=beat, **changes)
            # A full disk shows when the journal is written, and then the process's end tells all.
            with suppress(OSError):
                self.lease.write(self._holder)

    def _beat(self) -> None:
        began = time.monotonic()
        while True:
            self._changed.wait(min(self._holder.takeover_after / 6, 3))
            self._changed.clear()
            if self._holder.released:
                return
            self._write(**({"starts": 0} if time.monotonic() - began > STABLE_AFTER else {}))
