"""Passing the job's warning on to a program, which may be a tree of processes."""

import re
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "csh", "tcsh")
#: For a `tee` to write out what it has.
_DRAIN = 2.0


class SignalForwarder:
    """The signal goes to the outermost processes that handle it or, if none does, to all.

    So a `tee` is spared, and the ranks under `mpiexec` hear it only once. The shells around those
    processes are held still and get it last, so that `solver && clean-up` goes no further.
    """

    def __init__(self, pid: int, number: int, deliver: Callable[[psutil.Process, int], None]):
        self._number = number
        self._shells: list[psutil.Process] = []
        self._handlers: list[psutil.Process] = []
        self._tree: list[psutil.Process] = []
        self._busy_at = time.monotonic()
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(pid)
            self._handlers = list(self._find_handlers(root))
            self._tree = [p for p in (root, *root.children(True)) if p not in self._shells]
        for process in self._handlers or self._tree:
            with suppress(psutil.Error):
                deliver(process, number)

    def step(self) -> None:
        if not self._shells:
            return
        if _any_alive(self._handlers):
            self._busy_at = time.monotonic()
        elif not _any_alive(self._tree) or time.monotonic() > self._busy_at + _DRAIN:
            while self._shells:
                with suppress(psutil.Error):
                    (shell := self._shells.pop()).send_signal(self._number)
                    shell.resume()

    def _find_handlers(self, process: psutil.Process) -> Iterator[psutil.Process]:
        with suppress(OSError, psutil.Error):
            caught = _caught_signals(process.pid)
            is_shell = Path(process.exe()).name in _SHELLS
            # For the sake of a trap on EXIT, bash catches every deadly signal.
            if self._number in caught and not (is_shell and signal.SIGILL in caught):
                yield process
                return
            if is_shell:
                process.suspend()
                self._shells.append(process)
            for child in process.children():
                yield from self._find_handlers(child)


@contextmanager
def ignoring(number: int | None) -> Iterator[None]:
    """Programs that start meanwhile ignore this signal, unless they handle it."""
    if number is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(number, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(number, handler)


def _caught_signals(pid: int) -> set[int]:
    found = re.search(rb"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes())
    return {bit + 1 for bit in range(64) if found and int(found[1], 16) >> bit & 1}


def _any_alive(processes: Iterable[psutil.Process]) -> bool:
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False
