"""Starting our processes, ending them, and telling whether one lives."""

from __future__ import annotations

import fcntl
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

#: Where our processes start. Python imports from there, so it must not be the user's folder, nor
#: on a shared file system, where one error would end the process.
START_FOLDER = "/"
#: Bytes in a unit of `ru_maxrss`.
RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024
_umask_lock = threading.Lock()


class ProcessId(msgspec.Struct, frozen=True):
    """A process, told apart from any later one with its number."""

    host: str
    pid: int
    #: Seconds after boot, which setting the clock does not move.
    born: float
    #: Where `pid` means this process: one boot of one host, in one process namespace.
    scope: str

    @classmethod
    def of(cls, pid: int) -> ProcessId:
        return cls(socket.gethostname(), pid, _birth(psutil.Process(pid)), _scope())

    @property
    def is_local(self) -> bool:
        return self.scope == _scope()

    def is_gone(self) -> bool:
        """Whether it has certainly ended, which only its own host can tell."""
        if not self.is_local:
            return False
        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or abs(_birth(process) - self.born) > 2
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            return True

    def is_stopped(self) -> bool:
        """Whether it is certainly stopped, as in a suspended job."""
        with suppress(psutil.Error):
            return self.is_local and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False


def _birth(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


@functools.cache
def _scope() -> str:
    if sys.platform != "linux":
        return socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()}/{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"


class Child:
    """A process that leads a process group of its own, and whose group dies when we do."""

    def __init__(self, argv: Sequence[str], pass_fds: Sequence[int] = (), **popen: Any) -> None:
        #: Once `reap` has seen its end: the most bytes that it, or any one child of it, held.
        self.peak_memory = 0
        read_end, self._write_end = os.pipe()
        if sys.version_info >= (3, 11):
            popen["process_group"] = 0
        else:
            popen["preexec_fn"] = os.setpgrp
        popen.setdefault("stdin", subprocess.DEVNULL)
        try:
            self.process = subprocess.Popen(argv, pass_fds=(read_end, *pass_fds), **popen)
            if sys.platform == "linux":
                # The kernel kills the group when our end of the pipe closes, even if we were
                # killed outright and the child is stuck in C code.
                fcntl.fcntl(read_end, fcntl.F_SETOWN, -self.process.pid)
                fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
        except OSError:
            os.close(self._write_end)
            raise
        finally:
            os.close(read_end)

    def reap(self, *, wait: bool = False) -> int | None:
        """Its exit status, if it has ended. Popen's own `poll` would not tell its memory."""
        if self.process.returncode is None:
            pid, status, usage = os.wait4(self.process.pid, 0 if wait else os.WNOHANG)
            if pid:
                self.process.returncode = os.waitstatus_to_exitcode(status)
                self.peak_memory = usage.ru_maxrss * RUSAGE_UNIT
        return self.process.returncode

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def kill(self) -> None:
        """End the process with all that it started. Call this once."""
        if self.process.returncode is None:
            kill_tree(self.process.pid)
        self.signal(signal.SIGKILL)
        self.process.wait()
        os.close(self._write_end)


def kill_tree(pid: int) -> None:
    """Kill a process and its descendants, those in other groups and sessions too."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()


def kill_marked(is_marked: Callable[[Mapping[str, str]], bool]) -> None:
    """Kill the processes whose variables pass this test, wherever their parents have left them."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if is_marked(process.environ()):
                process.kill()


def has_ended(pid: int, *, timeout: float = 0) -> bool:
    """On Linux. One that is running may be dying, and gets up to `timeout` seconds for that."""
    return _state_after(f"/proc/{pid}", "RD", time.monotonic() + timeout) in "ZX"


def wait_until_asleep(pid: int, seconds: float) -> None:
    """On Linux: wait until each of its threads has finished what it is doing."""
    deadline = time.monotonic() + seconds
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
            _state_after(f"/proc/{pid}/task/{thread}", "RDTt", deadline)


def _state_after(folder: str, busy_states: str, deadline: float) -> str:
    while (state := _state(folder)) in busy_states and time.monotonic() < deadline:
        time.sleep(0.001)
    return state


def _state(folder: str) -> str:
    """The letter that `ps` shows. It is asked after tasks, for which psutil is too slow."""
    try:
        stat = os.open(f"{folder}/stat", os.O_RDONLY)
        try:
            return chr(os.read(stat, 100).rpartition(b") ")[2][0])
        finally:
            os.close(stat)
    except (FileNotFoundError, ProcessLookupError):
        return "X"
    except OSError:  # A task may have used up the descriptors.
        return "?"


def has_children() -> bool:
    """Whether this process has any that it has not waited for."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def current_umask() -> int:
    # It can be read only by setting it. Another thread's file gets a strict one meanwhile.
    with _umask_lock:
        os.umask(umask := os.umask(0o077))
    return umask


def our_module(name: str, *arguments: object) -> list[str]:
    """The command line that runs one of our modules in this Python."""
    return [sys.executable, "-m", f"hpcdispatch.{name}", *map(str, arguments)]
