"""The record of the files and variables that the running task has read. `listeners` fills it."""

import functools
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from types import ModuleType
from typing import Any

from hpcdispatch.tasks import reads
from hpcdispatch.tasks.inputs.child_channel import ChildChannel, ChildRead
from hpcdispatch.tasks.inputs.large_folders import LargeFolders
from hpcdispatch.tasks.inputs.named_files import NamedFiles
from hpcdispatch.tasks.reads import ABSENT, FileStat, Kind, Read, Reads, status_of
from hpcdispatch.tasks.variables import is_compared

_MAX_ARGUMENT_PARTS = 10_000
#: A folder that is named as a whole is compared file by file if it holds up to so many.
_MAX_IN_FOLDER = 200
#: Large files are hashed up to so many bytes, and so many more for each second of the slot's life.
_HASH_ALLOWANCE, _HASH_RATE = 2**28, 10**7


class _Busy(threading.local):
    """Whether this thread is in the tracker, whose own reads are not the task's."""

    is_set = False


class ReadTracker:
    """Records a task's reads, one per process. Paths are absolute until `collect` returns them."""

    def __init__(self, run: str, scratch: str = "\0") -> None:
        """Nothing in these two folders is compared."""
        self._run, self._scratch = run, scratch
        self.directory = ""
        #: By its file, the text of each saved module.
        self.saved: Mapping[str, bytes] = {}
        #: The submitter's variables, and the names of those that the job has set itself.
        self.variables: Mapping[str, str] = {}
        self.jobs_own: Container[str] = ()
        #: Those to record if the task takes all variables at once.
        self.named_variables: Sequence[str] = ()
        #: Called after each new read that is certain to be one.
        self.on_read: Callable[[Read], None] = lambda read: None
        #: Called after a call that brought any, with whether that starts a program.
        self.on_news: Callable[[bool], None] = lambda is_program: None
        self.is_active = False
        self.busy = _Busy()
        #: What the task has passed to `open` and asked of `os.environ`, to spare a second look.
        self.opened: set[object] = set()
        self.asked: set[str] = set()
        #: The variables that a copy of them all has yet to get, the next one last.
        self.being_copied: list[str] = []
        self._large_folders = LargeFolders()
        self._born, self._hashed = time.monotonic(), 0
        #: Whether this process is a worker of a task's pool.
        self.is_child = False
        self._channel: ChildChannel | None = None
        self._clear()

    def _clear(self) -> None:
        self._seen: dict[tuple[Kind, str], Read] = {}
        #: Files that something unseen may read or may write, as they were when they were named.
        self._named: dict[str, FileStat] = {}
        self._named_folders: dict[str, list[str]] = {}
        self._named_absent: set[str] = set()
        self._written: set[str] = set()
        self._declared: tuple[str, ...] = ()
        self._outputs: Sequence[str] = ()
        self.opened.clear()
        self.asked.clear()
        self.being_copied.clear()
        self.is_dirty = self._has_news = False

    def begin(self, directory: str) -> None:
        self.directory, self.is_active = directory, True

    def declare(self, inputs: Iterable[str], outputs: Sequence[str]) -> None:
        """Leave out the declared files, which are compared in another way."""
        self._outputs = outputs
        self._declared, self.is_dirty = tuple(f"{path}/" for path in (*inputs, *outputs)), True

    def tell_news(self, *, is_program: bool) -> None:
        if self._has_news and not self.is_child:
            self._has_news = False
            self.on_news(is_program)

    # What the task is seen to do

    def read(self, file: Any, kind: Kind = Kind.FILE) -> bool:
        """Returns whether the file is there, and is compared."""
        if not (path := self._path(file)):
            return False
        if (known := self._seen.get((kind, path))) and known.value != ABSENT:
            return True
        if kind is Kind.CODE and path in self.saved:
            self._record(kind, path, _saved_digest(path, self.saved[path]))
            return True
        if status := status_of(path):
            value = None if path in self._written else self._content(kind, path, status)
            self._record(kind, path, value, status)
        return bool(status)

    def look_for(self, file: Any) -> None:
        path = self._path(file)
        if path and (Kind.FILE, path) not in self._seen and not os.path.lexists(path):
            self._record(Kind.FILE, path, ABSENT)

    def write(self, file: Any) -> None:
        self._written.add(path := os.path.abspath(os.fsdecode(file)))
        self._has_news |= (Kind.FILE, path) in self._seen
        self._tell_parent(path)

    def replace(self, file: Any) -> None:
        self.write(file)
        if path := self._path(file):
            self._named.setdefault(path, (0, 0, 0))

    def list_folder(self, kind: Kind, folder: Any) -> None:
        if (path := self._path(folder)) and (kind, path) not in self._seen:
            found = reads.names_in(kind, path, self._run)
            names = sorted(reads.relative(each, self.directory) for each in found)
            self._record(kind, path, b"\0".join(names))

    def variable(self, name: str, value: str | None) -> None:
        is_submitters = self.variables.get(name) == value and name not in self.jobs_own
        if is_submitters and is_compared(name) and (Kind.VARIABLE, name) not in self._seen:
            self._record(Kind.VARIABLE, name, reads.variable_value(value))

    # What programs and C libraries may do

    def start_program(self, named: NamedFiles, environ: Mapping[str, str]) -> None:
        for name in [*named.programs]:
            if found := _find(Kind.PROGRAM, name, environ.get("PATH")):
                named.script_on_path(found)
            self._look_up(Kind.PROGRAM, name, found, named)
        for name, path in named.on_python_path.items():
            self._look_up(Kind.MODULE, name, path, named)
        self._written |= named.written
        for path in named.code:
            self.read(path, Kind.CODE)
        for path in named.read - named.code:
            self.read(path)
        for path in (named.words | named.read) - named.code:
            self.name(path, may_be_folder=path not in named.written)
        for path in named.tested:
            self.look_for(path)
        for pattern in named.patterns:
            self.list_folder(Kind.MATCHES, pattern)
        for name in named.variables:
            self.variable(name, environ.get(name))

    def _look_up(self, kind: Kind, name: str, found: str | None, named: NamedFiles) -> None:
        # One that the job's setup supplies is not the one that a client would find by its name.
        submitters = _find(kind, name, self.variables.get(reads.SEARCHED[kind]))
        if found is not None and found == submitters:
            named.code.discard(found)
            status = status_of(found)
            value = self._content(Kind.CODE, found, status) if status else reads.SYSTEM
            self._record(kind, name, value, status)

    def name_files(self, value: object) -> None:
        """Note each text in a task's arguments, since it may name a file that a C library opens."""
        self.busy.is_set = True
        try:
            for text in _texts_in(value):
                self.name_text(text)
        finally:
            self.busy.is_set = False

    def name_text(self, text: str) -> None:
        """Note a text that may name a file, or a folder with a suffix such as a Zarr store."""
        self.name(text, may_be_folder=bool(re.search(r"\w\.\w+/?$", text)))

    def name(self, word: str, may_be_folder: bool = False) -> None:
        if status := status_of(word):
            if (path := self._path(word)) and (Kind.FILE, path) not in self._seen:
                if self._named.setdefault(path, status) is status:
                    self._tell_parent(path, status=status)
                self.is_dirty = True
        elif may_be_folder and os.path.isdir(word):
            self._name_folder(word)
        elif len(self._named_absent) < _MAX_ARGUMENT_PARTS:
            self._named_absent.add(word)

    def _name_folder(self, word: str) -> None:
        path = self._path(word)
        if not path or path in self._named_folders or f"{self.directory}/".startswith(f"{path}/"):
            return
        if (files := reads.files_under(path, _MAX_IN_FOLDER)) is not None:
            self._named_folders[path], self.is_dirty = files, True
            for file in files:
                self.name(file)
        elif not self._run.startswith(f"{path}/"):
            self._large_folders.name(path)
            self.is_dirty = True

    def _settle_named(self) -> None:
        """Count each named file or folder as read if it is unchanged, and else as written."""
        made = filter(None, map(self._path, filter(status_of, self._named_absent)))
        self._named |= dict.fromkeys(made, (0, 0, 0))
        changed = {path for path, status in self._named.items() if status_of(path) != status}
        for folder, value in self._large_folders.take_inputs():
            if not self._is_seen_into(folder):
                self._record(Kind.TREE, folder, value)
        unused = set()
        for folder, files in self._named_folders.items():
            is_unread = self._is_seen_into(folder) or not changed.isdisjoint(files)
            if is_unread or reads.files_under(folder, _MAX_IN_FOLDER) != files:
                unused.update(files)
            else:
                self.list_folder(Kind.FOLDER, folder)
        self._written |= {path for path in changed if (Kind.FILE, path) not in self._seen}
        for path in self._named.keys() - changed - unused:
            with suppress(OSError):
                self.read(path)
        for path in unused:
            self._named.pop(path, None)

    def _is_seen_into(self, folder: str) -> bool:
        paths = (*(path for _, path in self._seen), *self._written, *self._outputs)
        return any(path.startswith(f"{folder}/") for path in paths)

    # Recording

    def _path(self, file: Any) -> str | None:
        """The absolute path, or None for one that is not compared."""
        path = os.path.abspath(os.fsdecode(file))
        is_left_out = f"{path}/".startswith((f"{self._run}/", f"{self._scratch}/", *self._declared))
        return path if not is_left_out and path != "/" and reads.is_data(path) else None

    def _content(self, kind: Kind, path: str, status: FileStat) -> bytes | None:
        if status[0] > reads.ALWAYS_HASHED:
            return self._large_content(path, status)
        return reads.content(kind, path, status)

    @functools.lru_cache(maxsize=1024)  # noqa: B019  A tracker lives as long as its process.
    def _large_content(self, path: str, status: FileStat) -> bytes | None:
        allowance = _HASH_ALLOWANCE + _HASH_RATE * (time.monotonic() - self._born)
        if self._hashed + status[0] > allowance:
            return None
        self._hashed += status[0]
        return reads.content(Kind.FILE, path, status)

    def _record(
        self, kind: Kind, name: str, value: bytes | None, status: FileStat | None = None
    ) -> None:
        if status and value and not reads.is_settled(status):
            status = status[0], 0, 0
        read = Read(kind, reads.relative(name, self.directory), value, status)
        self._seen[kind, name], self.is_dirty = read, True
        self._has_news |= value != reads.SYSTEM
        self._tell_parent(name, read) if self.is_child else self.on_read(read)

    # The workers of a pool

    def channel(self) -> ChildChannel:
        self._channel = self._channel or ChildChannel()
        return self._channel

    def become_child(self, channel: ChildChannel | None = None) -> None:
        self.is_child, self._channel = True, channel or self._channel
        self._clear()

    def follow_parent(self) -> None:
        if self._channel and self._channel.is_new_turn():
            self._clear()

    def _tell_parent(
        self, path: str, read: Read | None = None, status: FileStat | None = None
    ) -> None:
        if self.is_child and self._channel:
            self._channel.send(ChildRead(os.fsencode(path), read, status))

    def _take_from_children(self, channel: ChildChannel) -> None:
        for report in channel.take():
            path, read, self.is_dirty = os.fsdecode(report.path), report.read, True
            if read:
                self._take(path, read)
            elif report.status and self._path(path):
                self._named.setdefault(path, report.status)
            else:
                self._written.add(path)

    def _take(self, path: str, read: Read) -> None:
        if read.kind is Kind.VARIABLE:
            if read.value == reads.variable_value(value := self.variables.get(path)):
                self.variable(path, value)
        elif read.kind in reads.SEARCHED or self._path(path):
            self._seen.setdefault((read.kind, path), read)

    # The tasks that it has submitted

    def adopt(self, theirs: Reads, directory: str) -> None:
        """Count what another task has read, which was submitted from that directory."""

        def absolute(name: bytes) -> str:
            return os.path.normpath(os.path.join(directory, os.fsdecode(name)))

        self._written.update(map(absolute, theirs.written))
        for read in theirs.seen:
            if read.kind is Kind.VARIABLE or read.kind in reads.SEARCHED:
                self._take(os.fsdecode(read.name), read)
                continue
            path, value = absolute(read.name), read.value
            if value and read.kind in (Kind.FOLDER, Kind.MATCHES):
                names = map(absolute, value.split(b"\0"))
                value = b"\0".join(sorted(reads.relative(name, self.directory) for name in names))
            self._take(
                path, Read(read.kind, reads.relative(path, self.directory), value, read.status)
            )
        self.is_dirty = self._has_news = True

    def name_inputs(self, paths: Iterable[str]) -> None:
        """Count the declared inputs of another task, folders of any size among them."""
        for path in paths:
            if os.path.isdir(path):
                for folder, _, names in os.walk(path):
                    self.list_folder(Kind.FOLDER, folder)
                    for name in names:
                        self.read(os.path.join(folder, name))
            else:
                self.read(path)

    # What it gives

    def so_far(self) -> Reads:
        """What the task is certain to have read, and has not written."""
        seen = [*self._seen.items()]
        folders = [path for (kind, path), _ in seen if kind in (Kind.FOLDER, Kind.MATCHES)]
        listed = tuple(re.split(r"[^/]*[*?[]", f"{path}/")[0] for path in folders)
        written = {
            path
            for path in [*self._written]
            if (Kind.FILE, path) in self._seen or path in self._named or path.startswith(listed)
        }
        return Reads(
            [read for (_, path), read in seen if path not in written],
            sorted(reads.relative(path, self.directory) for path in written),
        )

    def end(self) -> Reads | None:
        """End the task. Returns its reads, or None if there are none, as for most short tasks."""
        self.is_active = False
        if self._channel:
            self._take_from_children(self._channel)
        if not self.is_dirty:
            self._named_absent.clear()
            return None
        found = self.collect()
        return found if found.seen or found.written else None

    def collect(self) -> Reads:
        self.is_active, on_read = False, self.on_read
        self.on_read = lambda read: None
        try:
            self._settle_named()
            for (kind, path), read in [*self._seen.items()]:
                if kind is Kind.FILE and read.value == ABSENT and os.path.lexists(path):
                    del self._seen[kind, path]  # The task has made it, or waited for it.
                    self._named[path] = 0, 0, 0
            return self.so_far()
        finally:
            self.on_read = on_read
            self._clear()


_find = functools.cache(reads.find)
_saved_digest = functools.lru_cache(maxsize=256)(reads.code_digest)


def _texts_in(value: object) -> Iterator[str]:
    todo: list[Any] = [value]
    for each in todo:
        if isinstance(each, str | PurePath):
            if 0 < len(text := str(each)) < 1000:
                yield text
        elif len(todo) < _MAX_ARGUMENT_PARTS:
            if isinstance(each, list | tuple | set | dict):
                members = each.values() if isinstance(each, dict) else each
                if not isinstance(next(iter(members), 0), int | float) or len(members) < 100:
                    todo += itertools.islice(members, _MAX_ARGUMENT_PARTS)
            elif not callable(each) and not isinstance(each, ModuleType):
                todo += getattr(each, "__dict__", {}).values()
