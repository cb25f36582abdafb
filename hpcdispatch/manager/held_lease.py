"""Holding a lease: claiming it, beating, and letting it go."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec

from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.lease import Holder, Lease
from hpcdispatch.journal.succession import MATURE_AFTER
from hpcdispatch.processes import ProcessId
from hpcdispatch.settings import RunSettings


class HeldLease:
    @classmethod
    def claim(cls, directory: RunDirectory, number: int, starts: int) -> HeldLease | None:
        """None if a rival was quicker."""
        return cls(Lease(directory, number), starts) if directory.leases.claim(number) else None

    def __init__(self, lease: Lease, starts: int) -> None:
        self.lease = lease
        self._holder = Holder(ProcessId.of(os.getpid()), starts, RunSettings().takeover_after)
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
            self._holder = msgspec.structs.replace(
                self._holder, beat=self._holder.beat + 1, **changes
            )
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
            self._write(**({"starts": 0} if time.monotonic() - began > MATURE_AFTER else {}))
