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
#: A measurement that took longer than this is kept, for a hundred times as long as it took.
_KEPT_FROM, _KEPT_FOR = 0.05, 100


def size_of_run(directory: RunDirectory) -> int:
    with suppress(OSError, msgspec.DecodeError):
        due, size = msgspec.json.decode(read_whole(directory.size_seen), type=tuple[float, int])
        if time.time() < due:
            return int(size)
    began = time.monotonic()
    size = size_on_disk(directory.path, sample=_SAMPLE)
    if (seconds := time.monotonic() - began) > _KEPT_FROM:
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
