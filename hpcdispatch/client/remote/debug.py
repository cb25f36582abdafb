"""`debug` for a remote run: the task runs on the login node, with this terminal's streams."""

import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress

from hpcdispatch.client.debug import debugger_command
from hpcdispatch.client.location import Location
from hpcdispatch.client.selection import Selection
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.processes import Child

_PERIOD, _MAX_BYTES = 0.05, 2**20


def debug_remotely(location: Location, selection: Selection) -> int:
    """Returns the status of its process."""
    token, is_interrupted, sources = os.urandom(8), False, [0]
    location.call(_start, token, location.directory, selection)

    def note_interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True

    with ExitStack() as stack:
        with suppress(ValueError):  # Only the main thread hears it.
            stack.callback(
                signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, note_interrupt)
            )
        while True:
            typed = os.read(0, 4096) if select.select(sources, [], [], _PERIOD)[0] else None
            sources = [] if typed == b"" else sources
            interrupts, is_interrupted = is_interrupted, False
            printed, status = location.call(_exchange, token, typed, interrupts)
            for stream, data in zip((sys.stdout, sys.stderr), printed, strict=True):
                print(data.decode(errors="replace"), end="", file=stream, flush=True)
            if status is not None and not any(printed):
                return status


class _Debugger:
    """The task's process, which dies with the connection."""

    def __init__(self, directory: RunDirectory, selection: Selection) -> None:
        self._stack = stack = ExitStack()
        argv, popen = stack.enter_context(debugger_command(Location(directory), selection))
        popen["env"] |= {"PYTHONUNBUFFERED": "1"}
        self._files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)]  # noqa: SIM115
        self._offsets = [0, 0]
        popen |= {"stdin": subprocess.PIPE, "stdout": self._files[0], "stderr": self._files[1]}
        self._child = Child(argv, bufsize=0, **popen)
        stack.callback(self._child.kill)

    def exchange(self, typed: bytes | None, interrupts: bool) -> tuple[list[bytes], int | None]:
        stdin = self._child.process.stdin
        assert stdin
        if interrupts:
            self._child.signal(signal.SIGINT)
        with suppress(OSError):
            if typed:
                stdin.write(typed)
            elif typed is not None:
                stdin.close()
        status, printed = self._child.process.poll(), []
        for place, file in enumerate(self._files):
            printed.append(os.pread(file.fileno(), _MAX_BYTES, self._offsets[place]))
            self._offsets[place] += len(printed[-1])
        if status is not None and not any(printed):
            self._stack.close()
        return printed, status


_debuggers: dict[bytes, _Debugger] = {}


def _start(token: bytes, directory: RunDirectory, selection: Selection) -> None:
    _debuggers[token] = _Debugger(directory, selection)


def _exchange(
    token: bytes, typed: bytes | None, interrupts: bool
) -> tuple[list[bytes], int | None]:
    if token not in _debuggers:
        raise DispatchError("The debugger has ended with the connection. Start it again.")
    return _debuggers[token].exchange(typed, interrupts)
