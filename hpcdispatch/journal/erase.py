"""Erasing forgotten values from a journal that nobody writes any more.

Each becomes a hole in a sparse copy, which then takes the journal's place. Its last four bytes are
chosen to keep its CRC. So every offset and every checksum stays valid, in the journal, in a
snapshot, and in any process that has the run open.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

from hpcdispatch.file_io import replacing
from hpcdispatch.journal import records as r
from hpcdispatch.journal.log import FrameReader
from hpcdispatch.journal.pages import Frame

#: File systems free whole blocks, so a smaller value is not worth erasing.
_BLOCK = 4096
_ZEROS, _CHUNK = bytes(_BLOCK), 2**20
_POLYNOMIAL, _ONES = 0x1DB710641, 0xFFFFFFFF


def erase(path: Path, record_type: Any, is_forgotten: Callable[[r.Key], bool]) -> int:
    """Returns how many bytes that has freed."""
    frames = FrameReader(path, record_type, offloads=False).read()
    holes = [
        (offset, len(value), _ending_for(value))
        for frame in frames
        if len(frame.data) > _BLOCK
        for key, offset, value in _large_values(frame)
        if is_forgotten(key[: r.KEY_BYTES]) and any(value[:16])
    ]
    if not holes:
        return 0
    before = path.stat().st_blocks
    with replacing(path, mode=0o600) as draft, path.open("rb") as old, draft.open("wb") as new:
        for offset, length, ending in holes:
            _copy(old, new, offset - old.tell())
            old.seek(offset + length)
            new.seek(offset + length - len(ending))
            new.write(ending)
        _copy(old, new, os.fstat(old.fileno()).st_size - old.tell())
        new.truncate()
    return max(0, before - path.stat().st_blocks) * 512


def _large_values(frame: Frame) -> Iterator[tuple[r.Key, int, bytes]]:
    """Each with its task, and its offset in the journal."""
    record, start = frame.record, 0
    values: Iterator[tuple[r.Key, r.Stored | None]] = iter(())
    if isinstance(record, r.Added):
        tasks = zip(record.keys, record.arguments, strict=True)
        values = ((key, part) for key, arguments in tasks for part in r.parts_of(arguments))
    elif isinstance(record, r.Accepted | r.Outcome):
        outcomes = record.outcomes if isinstance(record, r.Accepted) else [record]
        values = ((each.attempt.key, each.value) for each in outcomes)
    for key, value in values:
        if type(value) is bytes and len(value) >= _BLOCK:
            # Tasks may have equal values, so each is looked for beyond the last and its own key.
            start = start if isinstance(record, r.Added) else frame.data.index(key, start)
            start = frame.data.index(value, start) + len(value)
            yield key, frame.offset + start - len(value), value


def _ending_for(value: bytes) -> bytes:
    """The four bytes that give zeros before them the CRC of this value."""
    register = crc32(value) ^ _ONES
    for _ in range(32):  # The CRC's steps, backwards.
        register = register << 1 ^ (_POLYNOMIAL if register >> 31 else 0)
    return (register ^ crc32(bytes(len(value) - 4)) ^ _ONES).to_bytes(4, "little")


def _copy(old: BinaryIO, new: BinaryIO, length: int) -> None:
    """Earlier holes stay holes."""
    while length and (chunk := old.read(min(length, _CHUNK))):
        length -= len(chunk)
        for place, part in enumerate(chunk.split(_ZEROS)):
            new.seek(_BLOCK if place else 0, os.SEEK_CUR)
            new.write(part)
