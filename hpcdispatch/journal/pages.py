"""Tasks' arguments and outcomes, which stay in their journals and are read back page by page."""

import bisect
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar
from zlib import crc32

import msgspec

from hpcdispatch.journal import records as r

E = TypeVar("E")

#: A page takes no further record once it has so many bytes.
_PAGE_BYTES = 2**15
#: The cache's size at first, and at most. An entry counts as its bytes and its objects.
_CACHE_BYTES, _MAX_CACHE_BYTES, _ENTRY_BYTES = 2**23, 2**26, 300
#: A page that is read more often shows that the cache is too small for the work in flight.
_USUAL_READS = 4

#: A task's key, its arguments and its details, and the record that adds it.
Addition = tuple[r.Key, r.Arguments, r.Details | None, r.Added]
#: An outcome, and the record that has its job and host.
Ending = tuple[r.Outcome, r.Accepted | r.Requeued]


def additions_in(record: r.Record) -> list[Addition]:
    if type(record) is not r.Added:
        return []
    details = record.details or itertools.repeat(None)
    return list(zip(record.keys, record.arguments, details, itertools.repeat(record)))


def endings_in(record: r.Record) -> list[Ending]:
    if isinstance(record, r.Accepted | r.Requeued):
        return list(zip(record.outcomes, itertools.repeat(record)))
    return []


class Frame(NamedTuple):
    """A record, and its bytes in a journal."""

    record: r.Record
    #: The journal's path in the run.
    journal: str
    offset: int
    data: bytes


class Page(msgspec.Struct, array_like=True, gc=False):
    """Records that follow each other in a journal."""

    journal: str
    offset: int
    #: The id of its first entry, and how many it has.
    first: int
    entries: int = 0
    length: int = 0
    checksum: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.length

    @property
    def blob(self) -> r.Blob:
        return r.Blob(self.journal, (self.offset, self.length, self.checksum))

    @property
    def memory(self) -> int:
        return self.length + self.entries * _ENTRY_BYTES


class Pager(Generic[E]):
    """Gives each entry of the records an id, from 1 on, and finds it again by that.

    An entry is kept in memory until its record's place in a journal is known. Any thread may `get`.
    """

    def __init__(self, entries_in: Callable[[r.Record], list[E]]) -> None:
        #: Reads a page's records. `Replay` sets it, as the only one who can place any.
        self.read: Callable[[Page], Iterable[r.Record]] = lambda page: ()
        self.pages: list[Page] = []
        #: How many entries there have been.
        self.count = 0
        self._entries_in = entries_in
        self._firsts: list[int] = []
        #: Entries without a page and, by the `id()` of their records, each record's first id.
        self._unplaced: dict[int, E] = {}
        self._records: dict[int, tuple[r.Record, int, list[E]]] = {}
        self._cache: dict[int, list[E]] = {}
        self._reads: dict[int, int] = {}
        self._cached_bytes, self._limit = 0, _CACHE_BYTES
        self._last_used: tuple[int, list[E]] = 0, []
        self._lock = threading.Lock()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._entries_in, self.pages, self.count, self._unplaced, [*self._records.values()]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """A copy has no cache, and reads its pages by its own means."""
        entries_in, pages, count, unplaced, records = state
        Pager.__init__(self, entries_in)
        self.restore(pages)
        self.count, self._unplaced = count, unplaced
        self._records = {id(each[0]): each for each in records}

    @property
    def is_all_placed(self) -> bool:
        return not self._records

    def restore(self, pages: list[Page]) -> None:
        self.pages, self._firsts = pages, [page.first for page in pages]
        self.count = sum(page.entries for page in pages)

    def register(self, record: r.Record) -> int:
        """Returns the id of the record's first entry."""
        first, entries = self.count + 1, self._entries_in(record)
        self.count += len(entries)
        self._records[id(record)] = record, first, entries
        self._unplaced.update(enumerate(entries, first))
        return first

    def place(self, frame: Frame) -> None:
        """Note where a record lies, after any `register` of it."""
        with self._lock:
            page = self.pages[-1] if self.pages else Page("", 0, 1)
            following = page.first + page.entries
            _, first, entries = self._records.pop(id(frame.record), (None, following, []))
            is_next = (frame.journal, frame.offset, first) == (page.journal, page.end, following)
            if not is_next or page.length >= _PAGE_BYTES:
                self._cache[len(self.pages)] = []
                self.pages.append(page := Page(frame.journal, frame.offset, first))
                self._firsts.append(first)
            page.entries += len(entries)
            page.length += len(frame.data)
            page.checksum = crc32(frame.data, page.checksum)
            if (cached := self._cache.get(len(self.pages) - 1)) is not None:
                cached += entries
                self._make_room(len(frame.data) + len(entries) * _ENTRY_BYTES)
            if self._records:
                for id_ in range(first, first + len(entries)):
                    del self._unplaced[id_]
            else:
                self._unplaced = {}

    def get(self, id_: int) -> E:
        first, entries = self._last_used
        if 0 <= id_ - first < len(entries):
            return entries[id_ - first]
        if entry := self._unplaced.get(id_):
            return entry
        with self._lock:
            number = bisect.bisect(self._firsts, id_) - 1
            first, entries = self._firsts[number], self._cache.pop(number, [])
            self._cache[number] = entries = entries or self._load(number)
            self._last_used = first, entries
        return entries[id_ - first]

    def get_all(self, ids: Iterable[int]) -> list[E]:
        found, first, end = [], 0, 0
        entries: list[E] = []
        for id_ in ids:
            if first <= id_ < end:
                found.append(entries[id_ - first])
            else:
                found.append(self.get(id_))
                first, entries = self._last_used
                end = first + len(entries)
        return found

    def _load(self, number: int) -> list[E]:
        page = self.pages[number]
        entries = [entry for record in self.read(page) for entry in self._entries_in(record)]
        self._reads[number] = self._reads.get(number, 0) + 1
        if self._reads[number] > _USUAL_READS:
            self._limit = min(self._limit + page.memory, _MAX_CACHE_BYTES)
        self._make_room(page.memory)
        return entries

    def _make_room(self, size: int) -> None:
        """Count so many more bytes, and drop the pages that were used longest ago."""
        self._cached_bytes += size
        while self._cached_bytes > self._limit and len(self._cache) > 1:
            oldest = next(iter(self._cache))
            del self._cache[oldest]
            self._cached_bytes -= self.pages[oldest].memory
