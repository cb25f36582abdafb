"""A run's state on disk, so that only the journals' newer records need be replayed.

It is a cache of plain data. One that is damaged, or that does not match the journals, is ignored.
"""

import struct
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from io import BufferedReader

import msgspec
from xxhash import xxh3_128

from hpcdispatch.file_io import Buffer, fresh_stat, has_appeared, list_names, write_whole
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import BadBlobError, RunDirectory
from hpcdispatch.journal.pages import Page
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.stats import SimilarFailures, Usage
from hpcdispatch.journal.task import Facts, Status
from hpcdispatch.journal.task_table import TaskTable
from hpcdispatch.version import __version__

#: It is read only by the version that wrote it, and only where numbers are stored alike.
_WRITER = f"hpcdispatch {__version__}, layout 2, {sys.byteorder}-endian".encode()
#: The head's length, and a digest of `_WRITER` and all that follows.
_PREFIX = struct.Struct("<Q16s")
#: Of a longer journal that seems untouched, only the last page is checked at once.
_CHECKED_WHOLE = 2**25
_BLOCK = 2**20

Apply = Callable[[RunState, int, r.Record], None]


class _Head(msgspec.Struct):
    """All but the table's columns and index, which follow it as they lie in memory."""

    #: Each journal's length and time of change, as the snapshot was made.
    stats: dict[str, tuple[int, int]]
    additions: list[Page]
    endings: list[Page]
    log: list[tuple[int, r.ClientRecord | r.ManagerRecord]]
    client_records: dict[int, int]
    throughput: list[tuple[float, float, int]]
    facts: list[Facts]
    unknown: set[int]
    histories: dict[int, tuple[int, ...]]
    result_files: dict[int, str]
    argument_files: set[str]
    counts: list[tuple[tuple[r.SubmissionId, Status], int]]
    cancels: list[tuple[tuple[r.SubmissionId, int], int]]
    failures: list[tuple[tuple[str, str], SimilarFailures]]
    running: dict[r.Key, str]
    running_since: dict[r.Key, float]
    usage: list[tuple[r.SubmissionId, Usage]]
    #: The bytes in each of `_columns`.
    column_sizes: list[int]


def _columns(table: TaskTable) -> list["array[int] | bytearray"]:
    index = table.index.keys, *table.index.slots()
    links = table.links.with_outputs, table.links.with_dependencies
    return [table.statuses, table.fact_ids, table.addition_ids, table.ending_ids, *index, *links]


def lengths_read(table: TaskTable) -> dict[str, int]:
    """How far each journal is in the table's pages, by its path in the run."""
    pages = sorted([*table.additions.pages, *table.endings.pages], key=lambda page: page.offset)
    return {page.journal: page.end for page in pages}


def write_snapshot(directory: RunDirectory, state: RunState) -> None:
    table = state.table
    stats = {name: fresh_stat(directory.path / name) for name in lengths_read(table)}
    columns = [memoryview(column).cast("B") for column in _columns(table)]
    head = _Head(
        stats={name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()},
        additions=table.additions.pages,
        endings=table.endings.pages,
        log=state.log,
        client_records={number: client.records for number, client in state.clients.items()},
        throughput=list(state.throughput.samples),
        facts=table.facts,
        unknown=table.unknown,
        histories=table.histories,
        result_files=table.result_files,
        argument_files=table.argument_files,
        counts=list(table.counts.items()),
        cancels=list(table.cancels.items()),
        failures=list(table.failures.kinds.items()),
        running=table.running,
        running_since=table.running_since,
        usage=list(state.usage.items()),
        column_sizes=list(map(len, columns)),
    )
    parts: list[Buffer] = [msgspec.msgpack.encode(head), *columns]
    digest = xxh3_128(_WRITER)
    for part in parts:
        digest.update(part)
    try:
        prefix = _PREFIX.pack(len(parts[0]), digest.digest())
        write_whole(directory.snapshot, prefix, *parts, durable=False)
    finally:
        for column in columns:
            column.release()  # Or its array could not grow.


def read_snapshot(directory: RunDirectory, apply: Apply) -> RunState | None:
    """The state, if there is a sound snapshot of these very journals. `apply` takes a record of
    the state's `log`."""
    if directory.snapshot.name not in list_names(directory.path):
        return None
    try:
        with directory.snapshot.open("rb") as file:
            head = msgspec.msgpack.decode(file.read(_checked_head_size(file)), type=_Head)
            for page in _pages_to_check(head, directory):
                directory.fetch(page.blob)
            return _restore(head, file, apply)
    except (OSError, ValueError, EOFError, struct.error, msgspec.DecodeError, BadBlobError):
        return None


def _checked_head_size(file: BufferedReader) -> int:
    size, expected = _PREFIX.unpack(file.read(_PREFIX.size))
    digest = xxh3_128(_WRITER)
    while block := file.read(_BLOCK):
        digest.update(block)
    if digest.digest() != expected or size > file.tell():
        raise ValueError("The snapshot is damaged, or from another version.")
    file.seek(_PREFIX.size)
    return int(size)


def _pages_to_check(head: _Head, directory: RunDirectory) -> Iterator[Page]:
    pages = [*head.additions, *head.endings]
    trusted = set()
    for name, (length, changed_at) in head.stats.items():
        if not has_appeared(directory.path / name):
            raise BadBlobError(f"{name} is missing.")
        now = fresh_stat(directory.path / name)
        is_untouched = (now.st_size, now.st_mtime_ns) == (length, changed_at)
        if length > _CHECKED_WHOLE and (is_untouched or now.st_size > length):
            trusted.add(name)
    yield from {page.journal: page for page in pages if page.journal in trusted}.values()
    yield from (page for page in pages if page.journal not in trusted)


def _restore(head: _Head, file: BufferedReader, apply: Apply) -> RunState:
    state = RunState()
    for number, record in head.log:
        apply(state, number, record)
    for number, count in head.client_records.items():
        state.clients[number].records = count
    state.throughput.samples += head.throughput
    state.usage.update(head.usage)
    table = state.table
    table.running_since = head.running_since
    for column, size in zip(_columns(table), head.column_sizes, strict=True):
        del column[:]  # Resized in place, with no second copy in memory.
        column.append(0)
        column *= size // memoryview(column).itemsize
        if file.readinto(column) != size:
            raise EOFError
    table.additions.restore(head.additions)
    table.endings.restore(head.endings)
    table.restore_facts(head.facts)
    table.unknown, table.histories, table.running = head.unknown, head.histories, head.running
    table.result_files, table.argument_files = head.result_files, head.argument_files
    table.counts, table.cancels = Counter(dict(head.counts)), Counter(dict(head.cancels))
    for (_, status), count in head.counts:
        table.totals[status] += count
    table.failures.kinds = dict(head.failures)
    return state
