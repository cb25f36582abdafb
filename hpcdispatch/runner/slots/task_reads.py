"""What each task in a slot rests on: its own reads, and those behind a value that was kept.

A task that finds a table in a cache reads no file, and yet rests on the one that filled the cache.
"""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Stored
from hpcdispatch.runner.slots.cached_values import CachedValues
from hpcdispatch.tasks.inputs.tracker import ReadTracker
from hpcdispatch.tasks.reads import SYSTEM, Read, Reads, encode_reads

#: Once so many tasks have added to what all rest on, a new slot costs less than listing it all.
_MAX_LASTING = 50
#: While a long task runs, so many of its reads are journalled at once, and then ever fewer.
_MAX_PUBLISHED = 20
_SHORT_TASK = 0.05
#: Reads that task after task repeats are stored once if they take more bytes than this.
_SHARED_FROM = 2000


class TaskReads:
    def __init__(self, tracker: ReadTracker, directory: RunDirectory) -> None:
        self._tracker, self._directory = tracker, directory
        #: Journals reads of the running task, so that a client can compare them before it ends.
        self.publish: Callable[[list[Stored]], object] = lambda parts: None
        self._lasting: list[Stored] = []
        self._known: set[Read] = set()
        self._kept: list[Read] = []
        self._script: list[dict[str, Any]] = []
        self._values = CachedValues([])
        self._news, self._last_published = 0, b""
        self._is_short = False
        self._previous: set[Read] = set()
        self._repeated = b""
        tracker.on_read, tracker.on_news = self._on_read, self._on_news

    @property
    def is_full(self) -> bool:
        return len(self._lasting) >= _MAX_LASTING

    def keep(self, reads: Iterable[Read]) -> None:
        """Count these as read by every later task of this slot."""
        if new := [read for read in reads if read not in self._known]:
            self._known.update(new)
            self._lasting = [*self._lasting, self._directory.store(encode_reads(Reads(new)))]

    def loaded(self, script: Iterable[dict[str, Any]]) -> None:
        """Note that a function is ready, with these globals of the user's script."""
        self._script, self._is_short = list(script), False
        self._values = CachedValues(self._script)

    def runs_once(self) -> bool:
        """Whether the running code will not run again in this process: an import, or a cache."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if frame.f_code.co_name == "_find_and_load" or frame.f_code in self._values.cached:
                return True
            frame = frame.f_back
        return False

    def _on_read(self, read: Read) -> None:
        if read not in self._known and self.runs_once():
            self._kept.append(read)

    def _on_news(self, is_program: bool) -> None:
        if is_program or not self._is_short:
            self._news += 1
            if self._news < _MAX_PUBLISHED or self._news.bit_count() == 1:
                self.publish_so_far()

    def publish_so_far(self) -> None:
        so_far = self._tracker.so_far()
        has_any = so_far.seen or self._last_published or self._lasting
        if has_any and (encoded := encode_reads(so_far)) != self._last_published:
            self._last_published = encoded
            self.publish([*self._lasting, self._directory.store(encoded)])

    def begin(self, directory: str) -> None:
        self._tracker.begin(directory)
        if self._lasting and not self._is_short:
            self.publish_so_far()

    def end(self, seconds: float) -> list[Stored] | None:
        self._is_short, self._news, self._last_published = seconds < _SHORT_TASK, 0, b""
        if not (reads := self._tracker.end()):
            return self._lasting or None
        kept, self._kept = set(self._kept), []
        if any(read.value != SYSTEM for read in reads.seen) and self._values.have_changed():
            kept, self._values = set(reads.seen), CachedValues(self._script)
        self.keep(read for read in reads.seen if read in kept)
        seen = [read for read in reads.seen if read not in self._known]
        previous, self._previous = self._previous, set(seen)
        parts = [*self._lasting]
        if repeated := [read for read in seen if read in previous]:
            parts.append(self._store_repeated(encode_reads(Reads(repeated))))
        if (own := [read for read in seen if read not in previous]) or reads.written:
            parts.append(self._directory.store(encode_reads(Reads(own, reads.written))))
        return parts

    def _store_repeated(self, encoded: bytes) -> Stored:
        is_shared, self._repeated = encoded == self._repeated, encoded
        if is_shared and len(encoded) > _SHARED_FROM:
            return self._directory.store_blob(encoded)
        return self._directory.store(encoded)
