"""The space that a run takes on disk."""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from hpcdispatch.file_io import read_whole, write_whole
from hpcdispatch.journal.directory import RunDirectory

#: Of a folder with more entries so many are measured, and stand for the rest.
_SAMPLE = 2000
#: A measurement that took more CPU time or more time is kept, for so many times as long.
_MUCH_CPU, _MUCH_TIME, _KEPT_FOR = 0.02, 2.0, 100


def size_of_run(directory: RunDirectory) -> int:
    with suppress(OSError, msgspec.DecodeError):
        due, size = msgspec.json.decode(read_whole(directory.size_seen), type=tuple[float, int])
        if time.time() < due:
            return int(size)
    began, cpu_before = time.monotonic(), time.thread_time()
    # Without our own note, or asking would change the answer.
    size = size_on_disk(directory.path, sample=_SAMPLE) - size_on_disk(directory.size_seen)
    seconds = time.monotonic() - began
    if seconds > _MUCH_TIME or time.thread_time() - cpu_before > _MUCH_CPU:
        with suppress(OSError):
            seen = msgspec.json.encode((time.time() + _KEPT_FOR * seconds, size))
            write_whole(directory.size_seen, seen, durable=False)
    return size


def size_on_disk(path: Path | str, sample: int | None = None) -> int:
    """The bytes of a file or a tree, as `du` counts them."""
    size = 0
    with suppress(OSError):
        size = (status := os.lstat(path)).st_blocks * 512
        if stat.S_ISDIR(status.st_mode) and (names := os.listdir(path)):  # noqa: PTH208
            some = names[:: -(-len(names) // (sample or len(names)))]
            inner = sum(size_on_disk(f"{path}/{name}", sample) for name in some)
            size += inner * len(names) // len(some)
    return size
