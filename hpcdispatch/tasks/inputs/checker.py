"""Whether what a task read is still as it was."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_128_digest

from hpcdispatch.tasks import reads
from hpcdispatch.tasks.reads import FileStat, Kind, Read

#: The files that the tasks of one function or command have written, each with whether several
#: did. Then it is a log or a cache. One that a single task made is an input of its readers.
OwnFiles = Mapping[bytes, bool]


class Change(NamedTuple):
    """Something that a stored result depends on, and that differs now."""

    #: For the user.
    what: str
    #: Digests of it as it was and as it is, by which a `keep` is remembered.
    old: bytes
    new: bytes

    @classmethod
    def of(cls, what: str, old: object, new: object) -> Change:
        old_id, new_id = (xxh3_128_digest(b"%a %a" % (what, each)) for each in (old, new))
        return cls(what, old_id, new_id)


class ReadChecker:
    """Compares recorded reads with today's state. It checks each file, folder and program once."""

    def __init__(self, directory: str, run: str = "\0") -> None:
        """The `run` directory is no part of a folder that holds it."""
        self._directory, self._run = directory, run
        self._statuses: dict[str, FileStat | None] = {}
        self._contents: dict[tuple[Kind, str], bytes] = {}
        self._listings: dict[str, set[str]] = {}
        self._trees: dict[str, bytes | None] = {}
        self._found: dict[tuple[Kind, str], str | None] = {}

    def changes_in(
        self, lists: Iterable[list[Read]], origin: str, written: OwnFiles
    ) -> list[list[Change]]:
        """How each list of reads differs now. `origin` is where the tasks were submitted."""
        return [[*filter(None, (self._change_in(r, origin, written) for r in e))] for e in lists]

    def _change_in(self, read: Read, origin: str, written: OwnFiles) -> Change | None:
        name = os.fsdecode(read.name)
        if read.kind is Kind.VARIABLE:
            now = reads.variable_value(os.environ.get(name))
            return Change.of(f"the variable {name}", read.value, now) if now != read.value else None
        if read.kind in reads.SEARCHED:
            return self._looked_up(read, name)
        # A project may have been moved or copied, or be used from another directory.
        for directory in dict.fromkeys((self._directory, origin)):
            path = os.path.normpath(os.path.join(directory, name))
            if read.kind in (Kind.FOLDER, Kind.MATCHES):
                if names := self._listing(read.kind, path):
                    return self._names(read, directory, names, written)
            elif read.kind is Kind.TREE:
                if os.path.isdir(path):
                    return self._tree(read, name, path)
            elif status := self._status(path):
                if written.get(read.name) or (read.name in written and read.value == reads.ABSENT):
                    return None
                return self._file(read, f"the file {name}", path, status)
            elif read.value == reads.ABSENT and os.path.isdir(path) and read.name not in written:
                return Change.of(f"the folder {name}", read.value, True)
        return None

    def _status(self, path: str) -> FileStat | None:
        if path not in self._statuses:
            self._statuses[path] = reads.status_of(path, is_fresh=True)
        return self._statuses[path]

    def _file(self, read: Read, what: str, path: str, status: FileStat) -> Change | None:
        # An empty file that has appeared is a signal, such as `stop` or `done`, and no data.
        if status == read.status or (read.value == reads.ABSENT and not status[0]):
            return None
        if read.value is None:
            if read.status and read.status[:2] == status[:2]:
                return None
            is_resized = read.status and read.status[0] != status[0]
            what += "" if is_resized else " (it has another time, and is too large to compare)"
            return Change.of(what, read.status, status[:2])
        now: object = status[:2]
        is_resized = read.kind is Kind.FILE and read.status and read.status[0] != status[0]
        if status[0] <= reads.ALWAYS_HASHED or not (is_resized or read.value == reads.ABSENT):
            with suppress(OSError):
                if (read.kind, path) not in self._contents:
                    self._contents[read.kind, path] = reads.content(read.kind, path, status)
                now = self._contents[read.kind, path]
        return Change.of(what, read.value, now) if now != read.value else None

    def _tree(self, read: Read, name: str, path: str) -> Change | None:
        if path not in self._trees:
            self._trees[path] = reads.tree_digest(path)
        if read.value is None:
            what = f"the folder {name}/ (over {reads.MAX_IN_TREE:,} files, too many to compare)"
        elif read.value != self._trees[path]:
            what = f"the names, sizes or times of the files in {name}/"
        else:
            return None
        return Change.of(what, read.value, self._trees[path])

    def _looked_up(self, read: Read, name: str) -> Change | None:
        if (kind := read.kind, name) not in self._found:
            self._found[kind, name] = reads.find(kind, name, os.environ.get(reads.SEARCHED[kind]))
        what, path = f"the {kind.value} {name}", self._found[kind, name]
        if path == "" and read.value != reads.SYSTEM:
            return Change.of(what, read.value, reads.SYSTEM)
        status = self._status(path) if path else None
        return self._file(read, what, path, status) if path and status else None

    def _listing(self, kind: Kind, path: str) -> set[str]:
        if path not in self._listings:
            self._listings[path] = reads.names_in(kind, path, self._run)
        return self._listings[path]

    def _names(
        self, read: Read, directory: str, paths: set[str], written: OwnFiles
    ) -> Change | None:
        now = {reads.relative(path, directory) for path in paths}
        differing = now.symmetric_difference(filter(None, (read.value or b"").split(b"\0")))
        if not (differing := differing and differing.difference(written)):
            return None
        name = os.fsdecode(read.name)
        what = f"the files in {name}/" if read.kind is Kind.FOLDER else f"the matches of {name}"
        return Change.of(what, read.value, sorted(differing))
