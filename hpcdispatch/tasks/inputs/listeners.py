"""Telling a ReadTracker what Python code opens, lists, looks up and starts."""

import ctypes
import glob
import importlib
import importlib.util
import io
import linecache
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

from hpcdispatch.tasks.code.modules import is_installed
from hpcdispatch.tasks.inputs import hooks
from hpcdispatch.tasks.inputs.child_channel import ChildChannel
from hpcdispatch.tasks.inputs.named_files import NamedFiles
from hpcdispatch.tasks.inputs.tracker import ReadTracker
from hpcdispatch.tasks.reads import Kind
from hpcdispatch.tasks.variables import raw_variables

#: These open and list for Python's own ends: imports, tracebacks, entry points, clean-up.
_PLUMBING = re.compile(
    r"(_frozen_)?importlib(_external|[._](_boot|metadata).*)?|linecache|tokenize|pkgutil"
    r"|pkg_resources|tempfile|glob"
)
#: These look for a variable or a file on their caller's behalf.
_PROXIES = re.compile(
    r"os|_?collections.abc|posixpath|string|pathlib(\._local)?|configparser|hpcdispatch.tasks.inputs.hooks"
)
#: What opens a file in C with no Python on the way, by its extension module.
_COMPILED_OPENERS = {"_sqlite3": "connect", "netCDF4._netCDF4": "Dataset"}


class Listeners:
    """Hooks that feed a tracker. Each `_on_` method takes a frame, then the call's arguments."""

    def __init__(self, tracker: ReadTracker) -> None:
        self._tracker = tracker

    def install(self) -> None:
        tracker, on_open = self._tracker, self._guarded(self._on_open)

        def before_open(file: Any, mode: str = "r", *_: object, **__: object) -> None:
            if not (file in tracker.opened and mode in ("r", "rb", "rt")):
                on_open(file, mode, sys._getframe(2))

        functions: dict[Callable[..., Any], Callable[..., None]] = {
            os.open: self._on_os_open,
            io.open_code: self._on_open_code,
            importlib.import_module: self._on_import,
            os.system: lambda caller, command: self._on_popen(caller, None, command, shell=True),
            os.chdir: lambda *_, **__: tracker.opened.clear(),
            os.mkdir: lambda _, path, *__, **___: tracker.write(path),
            os.path.getsize: self._on_path,
            linecache.getline: self._on_line,
            glob.iglob: self._on_glob,
            **dict.fromkeys((os.listdir, os.scandir), self._on_list),
            **dict.fromkeys((os.rename, os.replace), lambda _, __, to, **___: tracker.replace(to)),
            **dict.fromkeys((os.path.exists, os.path.isfile, os.path.isdir), self._on_test),
            # h5py, PyArrow, Polars and their like call one of these on the way to C.
            **dict.fromkeys((os.fsencode, os.path.expanduser), self._on_path),
        }
        guarded = {function: self._guarded(listener) for function, listener in functions.items()}
        hooks.before_functions({open: before_open, **guarded})
        methods: list[tuple[type, str, hooks.Listener]] = [
            *((Path, name, self._on_test) for name in ("exists", "is_file", "is_dir")),
            (Path, "glob", lambda f, path, pattern, **_: self._on_glob(f, pattern, root_dir=path)),
            (Path, "rglob", lambda f, path, p, **_: self._on_glob(f, f"**/{p}", root_dir=path)),
            (subprocess.Popen, "__init__", self._on_popen),
            (ctypes.CDLL, "__init__", self._on_library),
            (ExtensionFileLoader, "create_module", lambda _, loader, __: tracker.read(loader.path)),
            (type(os.environ), "__iter__", self._on_all_variables),
        ]
        for owner, name, listener in methods:
            hooks.before_method(owner, name, self._guarded(listener))
        on_opener = self._guarded(lambda _, path, *__, **___: tracker.name_text(os.fsdecode(path)))
        hooks.before_compiled(_COMPILED_OPENERS, on_opener)
        hooks.before_variable(self._on_variable, tracker.asked)
        os.register_at_fork(before=tracker.channel, after_in_child=tracker.become_child)
        # This is pickled for each process that multiprocessing or joblib spawns.
        multiprocessing.current_process()._config["hpcdispatch"] = self  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return _listen_in_child, (self._tracker.directory, self._tracker.channel().paths)

    def _guarded(self, listener: hooks.Listener) -> Callable[..., None]:
        tracker = self._tracker

        def listen(*args: Any, **kwargs: Any) -> None:
            if tracker.is_active and not tracker.busy.is_set:
                tracker.busy.is_set = tracker.is_dirty = True
                try:
                    if tracker.is_child:
                        tracker.follow_parent()
                    listener(sys._getframe(2), *args, **kwargs)
                    tracker.tell_news(is_program=listener == self._on_popen)
                finally:
                    tracker.busy.is_set = False

        return listen

    def _is_users(self, frame: FrameType | None) -> bool:
        while frame and _PROXIES.fullmatch(_module_of(frame)):
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else "<frozen"
        return file in self._tracker.saved or not (file.startswith("<frozen") or is_installed(file))

    # Files

    def _on_open(self, _: FrameType, file: Any, mode: str, caller: FrameType) -> None:
        if isinstance(file, int):
            return
        if "r" not in mode:
            self._tracker.write(file)
        elif "+" in mode:
            self._tracker.name(os.fsdecode(file))
        elif not _is_plumbing(caller):
            if not self._tracker.is_child:
                self._tracker.opened.add(file)
            if not self._tracker.read(file) and self._is_users(caller):
                self._tracker.look_for(file)

    def _on_os_open(
        self, caller: FrameType, path: Any, flags: int, *_: object, **more: Any
    ) -> None:
        if more.get("dir_fd") is None:
            is_written = flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            mode = "w" if is_written else "r+" if flags & os.O_RDWR else "r"
            self._on_open(caller, path, mode, caller)

    def _on_path(self, caller: FrameType, path: Any) -> None:
        package = _module_of(caller).partition(".")[0]
        if package not in sys.stdlib_module_names and package != "hpcdispatch":
            self._tracker.name_text(os.fsdecode(path))

    def _on_line(self, caller: FrameType, filename: str, *_: object, **__: object) -> None:
        if self._is_users(caller):
            self._tracker.read(filename)

    def _on_test(self, caller: FrameType, path: Any, **_: object) -> None:
        if not isinstance(path, int) and self._is_users(caller):
            self._tracker.look_for(path)

    def _on_list(self, caller: FrameType, path: Any = ".") -> None:
        if isinstance(path, int) or _is_plumbing(caller):
            return
        names = [frame.f_code.co_name for frame in (caller, caller.f_back) if frame]
        is_in_glob = _module_of(caller).startswith("pathlib") and "select" in " ".join(names)
        if not is_in_glob:
            self._tracker.list_folder(Kind.FOLDER, path or ".")

    def _on_glob(self, _: FrameType, pattern: Any, *, root_dir: Any = None, **more: Any) -> None:
        text = os.fsdecode(pattern)
        text = text.replace("**", "*") if more.get("recursive") is False else text
        root = glob.escape(os.fsdecode(root_dir or ""))
        self._tracker.list_folder(Kind.MATCHES, os.path.join(root, text))

    # Code

    def _on_open_code(self, _: FrameType, path: str) -> None:
        self._tracker.read(re.sub(r"__pycache__/([^.]*)\.[^/]*pyc$", r"\1.py", path), Kind.CODE)

    def _on_import(self, caller: FrameType, name: str, package: str | None = None) -> None:
        """Count a module as read by each task that asks for it, though only the first loads it."""
        if self._is_users(caller):
            named = NamedFiles({}, self._tracker.directory)
            named.module(importlib.util.resolve_name(name, package), sys.path)
            for path in named.code:
                self._tracker.read(path, Kind.CODE)

    def _on_library(self, _: FrameType, __: object, name: Any, *___: Any, **____: Any) -> None:
        if name and "/" in os.fsdecode(name):
            self._tracker.read(name)

    def _on_popen(self, _: FrameType, __: object, args: Any, *___: object, **popen: Any) -> None:
        environ: Mapping[str, str] = os.environ
        if given := popen.get("env"):
            environ = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        words = [*map(os.fsdecode, [args] if isinstance(args, str | bytes | PurePath) else args)]
        named = NamedFiles(environ, os.path.abspath(os.fsdecode(popen.get("cwd") or ".")))
        named.line(words[0]) if popen.get("shell") else named.command(words)
        self._tracker.start_program(named, environ)

    # Variables

    def _on_variable(self, name: str) -> None:
        tracker = self._tracker
        if not tracker.is_active or tracker.busy.is_set:
            return
        if tracker.being_copied:
            if tracker.being_copied.pop() == name:
                return
            tracker.being_copied.clear()
        if self._is_users(sys._getframe(2)):
            tracker.follow_parent() if tracker.is_child else tracker.asked.add(name)
            tracker.is_dirty = True
            tracker.variable(name, _value_of(name))
            tracker.tell_news(is_program=False)

    def _on_all_variables(self, caller: FrameType, _: object) -> None:
        """Handle a copy of all variables, which gets each in turn without asking for it by name."""
        tracker = self._tracker
        names = map(os.fsdecode, reversed(raw_variables()))
        tracker.being_copied[:] = (name for name in names if name not in tracker.asked)
        for name in tracker.named_variables if self._is_users(caller) else ():
            tracker.variable(name, _value_of(name))


def _listen_in_child(directory: str, channel: list[str]) -> Listeners | None:
    with suppress(OSError):  # There is no /proc.
        tracker = ReadTracker("\0")  # The slot leaves out what is in the run directory.
        tracker.become_child(ChildChannel(channel))
        tracker.variables = dict(os.environ)
        (listeners := Listeners(tracker)).install()
        tracker.begin(directory)
        return listeners
    return None


def _value_of(name: str) -> str | None:
    """A variable's value, read without `os.environ`, which would call the listener again."""
    raw = raw_variables().get(name.encode(sys.getfilesystemencoding(), "surrogateescape"))
    return None if raw is None else os.fsdecode(raw)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_plumbing(caller: FrameType) -> bool:
    return bool(_PLUMBING.fullmatch(_module_of(caller))) or "rmtree" in caller.f_code.co_name
