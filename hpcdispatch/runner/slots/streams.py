"""A slot's `sys.stdout` and `sys.stderr`, which also keep the end of what each task prints."""

import io
import sys
from typing import Any

from hpcdispatch.runner.output import log
from hpcdispatch.tasks.shell.program import Tail

_printed = Tail(4_000)
_streams: list[io.TextIOWrapper] = []
#: The bytes that have gone through here, apart from those that `take_output` has yet to take.
total = 0


class _Recorded(io.FileIO):
    def write(self, data: Any, /) -> int:
        written = super().write(data)
        _printed.add(bytes(data[:written]))
        return written


def open_streams() -> None:
    _streams.clear()
    for name, fd in (("stdout", 1), ("stderr", 2)):
        buffer = io.BufferedWriter(_Recorded(fd, "w", closefd=False))
        stream = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
        _streams.append(stream)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def echo(output: bytes) -> None:
    """Pass on what a program has printed. Its own result keeps the end of that."""
    global total
    total += len(output)
    log(output)


def take_output() -> str | None:
    """What the last task printed. If it closed or replaced a stream, the next gets a new one."""
    global total
    stdout, stderr = _streams
    try:
        stdout.flush()
        stderr.flush()
        is_intact = sys.stdout is stdout and sys.stderr is stderr
    except (ValueError, OSError):
        is_intact = False
    if not is_intact:
        open_streams()
    total += _printed.seen
    return _printed.take() or None
