"""Recording the files and variables that a task reads, as it runs."""

from __future__ import annotations

import ctypes
import functools
import glob
import importlib
import importlib.util
import io
import itertools
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from pathlib import Path, PurePath
from types import FrameType, ModuleType
from typing import Any

import msgspec

from hpcdispatch.tasks import reads
from hpcdispatch.tasks.environment import raw_variables
from hpcdispatch.tasks.hooks import before_functions, before_method, before_variable
from hpcdispatch.tasks.modules import is_installed
from hpcdispatch.tasks.named_files import Named
from hpcdispatch.tasks.reads import ABSENT, Kind, Read, Reads, status_of
from hpcdispatch.variables import is_compared

#: These open and list for Python's own ends: imports, tracebacks, entry points, tidying up.
_PLUMBING = re.compile(
    r"(_frozen_)?importlib(_external|[._](_boot|metadata).*)?|linecache|tokenize|pkgutil|pkg_resources"
    r"|tempfile|glob"
)
#: These get a variable on their caller's behalf.
_GO_BETWEENS = {"os", "collections.abc", "_collections_abc", "posixpath", "string", "pathlib"}
_GO_BETWEENS |= {"hpcdispatch.tasks.hooks"}
_WRITING = os.O_WRONLY | os.O_RDWR
_MAX_ARGUMENT_PARTS = 10_000
#: Of a folder that is named as a whole, so many files are compared.
_MAX_IN_FOLDER = 200
#: Large files are hashed up to so many bytes, and so many more for each second of the slot's life.
_HASH_ALLOWANCE, _HASH_RATE = 2**28, 10**7


class _Busy(threading.local):
    """Whether this thread is in the tracker, whose own reads are not the task's."""

    is_set = False


class Tracker:
    """There is one in a process. Its paths are absolute until `collect` gives them out."""

    def __init__(self, run: str) -> None:
        self._run = run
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
        self._has_news = False
        self.directory = ""
        self._is_active = self._is_dirty = False
        self._busy = _Busy()
        self._born, self._hashed = time.monotonic(), 0
        self._programs: dict[tuple[str, str | None], str | None] = {}
        self._pid = os.getpid()
        self._forks: io.FileIO | None = None
        #: The variables that the task's own code has asked for.
        self._asked: set[str] = set()
        self._clear()
        self._install()

    def _clear(self) -> None:
        self._seen: dict[tuple[Kind, str], Read] = {}
        #: Files that something unseen may read or may write, as they were when they were named.
        self._named: dict[str, tuple[int, int, int]] = {}
        self._named_folders: dict[str, list[str]] = {}
        self._named_absent: set[str] = set()
        self._written: set[str] = set()
        self._declared: tuple[str, ...] = ()
        #: What `open` has been given for reading, to spare a second look.
        self._opened: set[object] = set()
        self._unread_variables: list[bytes] = []
        self._asked.clear()
        self._is_dirty = self._has_news = False

    def begin(self, directory: str) -> None:
        self.directory, self._is_active = directory, True

    def declare(self, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        """Declared files are compared in another way."""
        self._declared, self._is_dirty = tuple(f"{path}/" for path in (*inputs, *outputs)), True

    def _guarded(self, listener: Callable[..., None]) -> Callable[..., None]:
        def listen(*args: Any, **kwargs: Any) -> None:
            if self._is_active and not self._busy.is_set:
                self._busy.is_set = self._is_dirty = True
                try:
                    listener(sys._getframe(2), *args, **kwargs)
                    self._tell_news(is_program=listener == self._on_popen)
                finally:
                    self._busy.is_set = False

        return listen

    def _tell_news(self, *, is_program: bool) -> None:
        if self._has_news and os.getpid() == self._pid:
            self._has_news = False
            self.on_news(is_program)

    def _install(self) -> None:
        on_open = self._guarded(self._on_open)

        def before_open(file: Any, mode: str = "r", *_: object, **__: object) -> None:
            if not (file in self._opened and mode in ("r", "rb", "rt")):
                on_open(file, mode, sys._getframe(2))

        functions: dict[Callable[..., Any], Callable[..., None]] = {
            os.open: self._on_os_open,
            io.open_code: self._on_open_code,
            importlib.import_module: self._on_import,
            os.system: lambda _, command: self._on_popen(_, None, command, shell=True),
            os.chdir: lambda *_, **__: self._opened.clear(),
            os.mkdir: lambda _, path, *__, **___: self._write(path),
            **dict.fromkeys((os.listdir, os.scandir), self._on_list),
            **dict.fromkeys((os.rename, os.replace), lambda _, __, to, **___: self._write(to)),
            **dict.fromkeys((os.path.exists, os.path.isfile), self._on_test),
            glob.iglob: self._on_glob,
        }
        before_functions({open: before_open} | {k: self._guarded(v) for k, v in functions.items()})
        methods: list[tuple[type, str, Callable[..., None]]] = [
            (Path, "exists", self._on_test),
            (Path, "is_file", self._on_test),
            (Path, "glob", lambda f, path, pattern, **_: self._on_glob(f, pattern, root_dir=path)),
            (Path, "rglob", lambda f, path, p, **_: self._on_glob(f, f"**/{p}", root_dir=path)),
            (subprocess.Popen, "__init__", self._on_popen),
            (ctypes.CDLL, "__init__", self._on_library),
            (ExtensionFileLoader, "create_module", lambda _, loader, __: self._read(loader.path)),
        ]
        for owner, name, listener in methods:
            before_method(owner, name, self._guarded(listener))
        before_variable(self._on_variable, self._asked)
        before_method(type(os.environ), "__iter__", self._guarded(self._on_all_variables))
        os.register_at_fork(before=self._before_fork)

    # What Python code does

    def _on_open(self, _: FrameType, file: Any, mode: str, caller: FrameType) -> None:
        if isinstance(file, int):
            return
        if mode.strip("rbt"):
            self._write(file)
        elif not _is_plumbing(caller):
            self._opened.add(file)
            self._read(file, is_absence_read=self._is_users(caller))

    def _on_os_open(
        self, caller: FrameType, path: Any, flags: int, *_: object, **more: Any
    ) -> None:
        if more.get("dir_fd") is None:
            self._on_open(caller, path, "w" if flags & _WRITING else "r", caller)

    def _on_open_code(self, _: FrameType, path: str) -> None:
        self._read(re.sub(r"__pycache__/([^.]*)\.[^/]*pyc$", r"\1.py", path), Kind.CODE)

    def _on_import(self, caller: FrameType, name: str, package: str | None = None) -> None:
        """Each task that asks for a module by name rests on it, though only the first loads it."""
        if self._is_users(caller):
            named = Named({"PYTHONPATH": ":".join(sys.path)}, self.directory)
            named.module(importlib.util.resolve_name(name, package))
            for path in named.code:
                self._read(path, Kind.CODE)

    def _on_library(
        self, _: FrameType, __: object, name: Any, *___: object, **____: object
    ) -> None:
        if name and "/" in os.fsdecode(name):
            self._read(name)

    def _on_test(self, caller: FrameType, path: Any, **_: object) -> None:
        if isinstance(path, int) or not self._is_users(caller) or not (full := self._path(path)):
            return
        if (Kind.FILE, full) not in self._seen and not os.path.lexists(full):
            self._record(Kind.FILE, full, ABSENT)

    def _on_list(self, caller: FrameType, path: Any = ".") -> None:
        if isinstance(path, int) or _is_plumbing(caller):
            return
        names = [frame.f_code.co_name for frame in (caller, caller.f_back) if frame]
        is_in_pathlib = caller.f_globals.get("__name__", "").startswith("pathlib")
        if not (is_in_pathlib and any("select" in name for name in names)):  # As in `Path.glob`.
            self._list(Kind.FOLDER, path or ".")

    def _on_glob(self, _: FrameType, pattern: Any, *, root_dir: Any = None, **more: Any) -> None:
        text = os.fsdecode(pattern)
        text = text.replace("**", "*") if more.get("recursive") is False else text
        self._list(Kind.MATCHES, os.path.join(glob.escape(os.fsdecode(root_dir or "")), text))

    def _on_variable(self, name: str) -> None:
        if not self._is_active or self._busy.is_set:
            return
        if self._unread_variables:
            if self._unread_variables.pop() == os.fsencode(name):
                return
            self._unread_variables.clear()
        if self._is_users(sys._getframe(2)):
            self._asked.add(name)
            self._is_dirty = True
            self._variable(name, raw_variables().get(os.fsencode(name)))
            self._tell_news(is_program=False)

    def _on_all_variables(self, caller: FrameType, _: object) -> None:
        """A copy gets each variable in turn, which is not asking for it by name."""
        names = reversed(raw_variables())
        self._unread_variables = [name for name in names if os.fsdecode(name) not in self._asked]
        for name in self.named_variables if self._is_users(caller) else ():
            self._variable(name, raw_variables().get(os.fsencode(name)))

    def _is_users(self, frame: FrameType | None) -> bool:
        while frame and frame.f_globals.get("__name__", "").removesuffix("._local") in _GO_BETWEENS:
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else "<frozen"
        return file in self.saved or not (file.startswith("<frozen") or is_installed(file))

    # What programs and C libraries may do

    def _on_popen(self, _: FrameType, __: object, args: Any, *___: object, **popen: Any) -> None:
        environ: Mapping[str, str] = os.environ
        if given := popen.get("env"):
            environ = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        words = [*map(os.fsdecode, [args] if isinstance(args, str | bytes | PurePath) else args)]
        named = Named(environ, os.path.abspath(os.fsdecode(popen.get("cwd") or ".")))
        named.line(words[0]) if popen.get("shell") else named.command(words)
        for name in [*named.programs]:
            self._program(name, environ.get("PATH"), named)
        self._written |= named.written
        for path in named.code:
            self._read(path, Kind.CODE)
        for path in named.read - named.code:
            self._read(path)
        for path in (named.words | named.read) - named.code:
            self._name(path, may_be_folder=True)
        for pattern in named.patterns:
            self._list(Kind.MATCHES, pattern)
        for name in named.variables:
            self._variable(name, os.fsencode(environ[name]) if name in environ else None)

    def _program(self, name: str, search_path: str | None, named: Named) -> None:
        found = self._find_program(name, search_path)
        if found:
            named.script_on_path(found)
        # One that the job's set-up supplies is not the one that a client would find by its name.
        if found is not None and found == self._find_program(name, self.variables.get("PATH")):
            named.code.discard(found)
            if status := status_of(found):
                self._record(Kind.PROGRAM, name, self._content(Kind.CODE, found, status), status)
            else:
                self._record(Kind.PROGRAM, name, reads.SYSTEM)

    def _find_program(self, name: str, search_path: str | None) -> str | None:
        if (name, search_path) not in self._programs:
            self._programs[name, search_path] = reads.find_program(name, search_path)
        return self._programs[name, search_path]

    def name_files(self, value: object) -> None:
        """Any text in a task's arguments may name a file for a C library to open."""
        self._busy.is_set = True
        try:
            for text in _texts_in(value):
                self._name(text, may_be_folder=bool(re.search(r"\w\.\w+/?$", text)))
        finally:
            self._busy.is_set = False

    def _name(self, word: str, may_be_folder: bool) -> None:
        if status := status_of(word):
            if (path := self._path(word)) and (Kind.FILE, path) not in self._seen:
                self._named.setdefault(path, status)
                self._is_dirty = True
        elif may_be_folder and os.path.isdir(word) and (path := self._path(word)):
            if path in self._named_folders or f"{self.directory}/".startswith(f"{path}/"):
                return
            if (files := _files_under(path)) is not None:
                self._named_folders[path], self._is_dirty = files, True
                for file in files:
                    self._name(file, may_be_folder=False)
        elif len(self._named_absent) < _MAX_ARGUMENT_PARTS:
            self._named_absent.add(word)

    # Recording

    def _path(self, file: Any) -> str | None:
        """None for one that is not compared."""
        path = os.path.abspath(os.fsdecode(file))
        is_left_out = f"{path}/".startswith((f"{self._run}/", *self._declared))
        return path if not is_left_out and path != "/" and reads.is_data(path) else None

    def _write(self, file: Any) -> None:
        self._written.add(path := os.path.abspath(os.fsdecode(file)))
        self._has_news |= (Kind.FILE, path) in self._seen

    def _read(self, file: Any, kind: Kind = Kind.FILE, is_absence_read: bool = False) -> None:
        if not (path := self._path(file)):
            return
        if (known := self._seen.get((kind, path))) and known.value != ABSENT:
            return
        if kind is Kind.CODE and path in self.saved:
            self._record(kind, path, _saved_digest(path, self.saved[path]))
        elif status := status_of(path):
            value = None if path in self._written else self._content(kind, path, status)
            self._record(kind, path, value, status)
        elif is_absence_read and not os.path.lexists(path):
            self._record(kind, path, ABSENT)

    def _content(self, kind: Kind, path: str, status: tuple[int, int, int]) -> bytes | None:
        if status[0] > reads.ALWAYS_HASHED:
            return self._large_content(path, status)
        return reads.content(kind, path, status)

    @functools.lru_cache(maxsize=1024)  # noqa: B019  A tracker lives as long as its process.
    def _large_content(self, path: str, status: tuple[int, int, int]) -> bytes | None:
        allowance = _HASH_ALLOWANCE + _HASH_RATE * (time.monotonic() - self._born)
        if self._hashed + status[0] > allowance:
            return None
        self._hashed += status[0]
        return reads.content(Kind.FILE, path, status)

    def _list(self, kind: Kind, folder: Any) -> None:
        if (path := self._path(folder)) and (kind, path) not in self._seen:
            names = (
                reads.relative(p, self.directory) for p in reads.names_in(kind, path, self._run)
            )
            self._record(kind, path, b"\0".join(sorted(names)))

    def _variable(self, name: str, raw: bytes | None) -> None:
        value = None if raw is None else os.fsdecode(raw)
        is_submitters = self.variables.get(name) == value and name not in self.jobs_own
        if is_submitters and is_compared(name) and (Kind.VARIABLE, name) not in self._seen:
            self._record(Kind.VARIABLE, name, reads.variable_value(value))

    def _record(
        self, kind: Kind, name: str, value: bytes | None, status: tuple[int, int, int] | None = None
    ) -> None:
        if status and value and not reads.is_settled(status):
            status = status[0], 0, 0
        read = self._seen[kind, name] = Read(
            kind, reads.relative(name, self.directory), value, status
        )
        self._is_dirty = True
        self._has_news |= value != reads.SYSTEM
        if os.getpid() == self._pid:
            self.on_read(read)
        elif self._forks:
            self._forks.write(_frame((kind, os.fsencode(name), read)))

    def _before_fork(self) -> None:
        """A pool's workers read for the task, and tell this process through a file."""
        if self._is_active and not self._forks:
            self._forks = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def _take_from_forks(self) -> None:
        if self._forks and (data := os.pread(self._forks.fileno(), 2**30, 0)):
            self._forks.truncate(0)
            for kind, name, read in _frames(data):
                self._seen.setdefault((kind, os.fsdecode(name)), read)
            self._is_dirty = True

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
        """None if the task has read nothing, as most short ones have not."""
        self._is_active = False
        if self._forks:
            self._take_from_forks()
        if not self._is_dirty:
            self._named_absent.clear()
            return None
        found = self.collect()
        return found if found.seen or found.written else None

    def collect(self) -> Reads:
        self._is_active, on_read = False, self.on_read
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

    def _settle_named(self) -> None:
        """A file or folder that is as it was when it was named has been read, or else written."""
        changed = {path for path, status in self._named.items() if status_of(path) != status}
        unused = set()
        for path in filter(None, map(self._path, filter(status_of, self._named_absent))):
            self._named[path] = 0, 0, 0
            changed.add(path)
        for folder, files in self._named_folders.items():
            is_seen_into = any(path.startswith(f"{folder}/") for _, path in self._seen)
            if is_seen_into or not changed.isdisjoint(files) or _files_under(folder) != files:
                unused.update(files)
            else:
                self._list(Kind.FOLDER, folder)
        self._written |= {path for path in changed if (Kind.FILE, path) not in self._seen}
        for path in self._named.keys() - changed - unused:
            with suppress(OSError):
                self._read(path)
        for path in unused:
            self._named.pop(path, None)


_saved_digest = functools.lru_cache(maxsize=256)(reads.code_digest)
_decode_frame = msgspec.msgpack.Decoder(tuple[Kind, bytes, Read]).decode


def _frame(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)
    return len(data).to_bytes(4, "big") + data


def _frames(data: bytes) -> Iterator[tuple[Kind, bytes, Read]]:
    start = 0
    while (end := start + 4 + int.from_bytes(data[start : start + 4], "big")) <= len(data):
        yield _decode_frame(data[start + 4 : end])
        start = end


def _is_plumbing(caller: FrameType) -> bool:
    module = caller.f_globals.get("__name__", "")
    return bool(_PLUMBING.fullmatch(module)) or "rmtree" in caller.f_code.co_name


def _files_under(folder: str) -> list[str] | None:
    """None if there are too many, which it tells without listing them all."""
    files: list[str] = []
    folders = [folder]
    for parent in folders:
        with suppress(OSError), os.scandir(parent) as entries:
            for entry in entries:
                (folders if entry.is_dir(follow_symlinks=False) else files).append(entry.path)
                if max(len(files), len(folders)) > _MAX_IN_FOLDER:
                    return None
    return sorted(files)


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
