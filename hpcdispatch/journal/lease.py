"""Leases: which manager is in charge, and when another may take over."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from hpcdispatch.file_io import length_of, read_whole, write_in_place, write_whole
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.processes import ProcessId
from hpcdispatch.retries import retried
from hpcdispatch.settings import RunSettings, heartbeat_period, silence_limit
from hpcdispatch.timers import LISTING_PERIOD

_LONGEST_GAP = LISTING_PERIOD + 1
#: For a claimant to write the holder, and for a superseded manager to notice and leave.
_REACTION_TIME = 10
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
    file_latency: float = 0
    #: Whether any node has reached its head, which shows that there is a route.
    is_reached: bool = False
    run_dir: str = ""
    #: Once released: how much it had read or written of each journal, by its path in the run.
    lengths: dict[str, int] = {}

    @property
    def silence_limit(self) -> float:
        return silence_limit(self.takeover_after, 0 if self.process.is_local else self.file_latency)

    def is_alive(self, silence: float = 0) -> bool:
        """The one rule for whether a manager lives, given the seconds since its last heartbeat."""
        return not (self.released or self.process.is_gone() or silence > self.silence_limit)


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
            holder = msgspec.json.decode(read_whole(self._holder_file), type=LeaseHolder)
        except (PermissionError, msgspec.DecodeError):
            return None
        if self.directory.is_elsewhere(holder.run_dir):  # It manages the original of this copy.
            return msgspec.structs.replace(holder, released=True)
        return holder

    @property
    def _holder_file(self) -> Path:
        return self.folder / "holder.json"

    def live_holder(self) -> LeaseHolder | None:
        """The holder if it is alive, for display. On another host, its age is its silence."""
        if not (holder := self.holder()):
            return None
        age = time.time() - retried(self._holder_file.stat)().st_mtime
        return holder if holder.is_alive(0 if holder.process.is_local else age) else None

    def write(self, holder: LeaseHolder) -> None:
        write_in_place(self._holder_file, msgspec.json.encode(holder))

    def is_superseded(self) -> bool:
        """Whether there is a later lease, or the run has been moved or deleted under this one."""
        return self.directory.leases.last() != self.number

    def is_visible(self) -> bool:
        """Whether this host is known to see all that the manager wrote, and all that it read."""
        if not (holder := self.holder()):
            return self.number == 0
        if holder.process.is_local:
            earlier = Lease(self.directory, self.number - 1)
            has_taken_over = holder.released or earlier.sealed_length() is not None
            return has_taken_over or earlier.is_visible()
        lengths = ((self.directory.path / name, length) for name, length in holder.lengths.items())
        return holder.released and all((length_of(path) or 0) >= n for path, n in lengths)

    def seal(self, lengths: Mapping[str, int]) -> None:
        """Fix the journal's length, so that a superseded manager's later writes are ignored.

        `lengths` are the last manager's, and may hold a seal that does not show here yet.
        """
        if self.sealed_length() is None:
            name = str(self.journal.relative_to(self.directory.path))
            if (length := lengths.get(name, length_of(self.journal))) is not None:
                write_whole(self.folder / "sealed", str(length).encode())

    def sealed_length(self) -> int | None:
        sealed = read_whole(self.folder / "sealed")
        return int(sealed) if sealed.isdigit() else None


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

    def silence_limit(self, file_latency: float) -> float:
        return self.holder.silence_limit if self.holder else file_latency + _REACTION_TIME

    def is_vacant(self, file_latency: float) -> bool:
        if self.lease.number == 0:
            return True
        if self.holder is None:
            return self.silence > self.silence_limit(file_latency)
        return not self.holder.is_alive(self.silence)


class HeldLease:
    """A lease as its own manager has it, with a thread for the heartbeat."""

    @classmethod
    def claim(cls, directory: RunDirectory, number: int, starts: int) -> HeldLease | None:
        """Take the lease with this number. Returns None if another manager was quicker."""
        return cls(Lease(directory, number), starts) if directory.leases.claim(number) else None

    def __init__(self, lease: Lease, starts: int) -> None:
        self.lease = lease
        defaults = RunSettings()
        self._holder = LeaseHolder(
            ProcessId.of(os.getpid()),
            starts,
            defaults.takeover_after,
            file_latency=defaults.file_latency,
            run_dir=str(lease.directory.path),
        )
        #: Called with each heartbeat, with the seconds of silence that would make it dead.
        self.on_beat: Callable[[float], None] = lambda seconds: None
        self._lock = threading.Lock()
        self._changed = threading.Event()
        try:
            lease.write(self._holder)
        except OSError:
            shutil.rmtree(lease.folder)  # Or the next claimant would wait for us.
            raise
        # In a thread, since replaying a large run may take longer than `takeover_after`.
        threading.Thread(target=self._beat, name="lease", daemon=True).start()

    def take_over(self, file_latency: float) -> None:
        """Seal the earlier journals, once this host sees all that their managers wrote and read."""
        directory = self.lease.directory
        last, began = Lease(directory, self.lease.number - 1), time.monotonic()
        first_seen = last.holder()
        while not last.is_visible():
            holder = last.holder()
            wait = max(file_latency, holder.file_latency if holder else 0)
            if holder != first_seen:  # It lives, so it has to see our claim, and we its answer.
                wait = 2 * wait + _REACTION_TIME
            if time.monotonic() - began >= wait:
                break
            time.sleep(0.1)
        lengths = holder.lengths if (holder := last.holder()) else {}
        for number in directory.leases.numbers():
            if number < self.lease.number:
                Lease(directory, number).seal(lengths)

    def announce(self, **changes: Any) -> None:
        if any(getattr(self._holder, name) != value for name, value in changes.items()):
            self._write(**changes)
            self._changed.set()

    def _write(self, **changes: Any) -> None:
        with self._lock:
            beat = self._holder.beat + 1
            self._holder = msgspec.structs.replace(self._holder, beat=beat, **changes)
            self.on_beat(self._holder.takeover_after)
            # A full disk shows when the journal is written, and then the process's end tells all.
            with suppress(OSError):
                self.lease.write(self._holder)

    def _beat(self) -> None:
        began = time.monotonic()
        while True:
            self._changed.wait(min(heartbeat_period(self._holder.takeover_after), 3))
            self._changed.clear()
            if self._holder.released:
                return
            self._write(**({"starts": 0} if time.monotonic() - began > STABLE_AFTER else {}))
