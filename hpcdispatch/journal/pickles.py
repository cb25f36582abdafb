"""A value's pickle, with the data of large arrays beside it rather than inside.

Pickle's own copy of such data takes a fault for every small page, which costs more than the copy.
And beside it, one array can be read without the others.
"""

import itertools
import mmap
import pickle
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hpcdispatch.file_io import Buffer

_LARGE = 2**22
#: A pickle never begins with the zero. The count is of the bytes that follow.
_PREFIX = struct.Struct("<xQ")


class LargeArrays:
    """Collects a pickle's large arrays, as the pickler's `buffer_callback`."""

    def __init__(self, least: int = _LARGE) -> None:
        self._least = least
        self._parts: list[Buffer] = []

    def stays_inside(self, buffer: pickle.PickleBuffer) -> bool:
        if len(data := buffer.raw()) < self._least:
            return True
        self._parts += _PREFIX.pack(len(data)), data
        return False

    def before(self, pickled: bytes) -> list[Buffer]:
        return [*self._parts, pickled]


def arrays_in(parts: list[Buffer]) -> Iterator[tuple[int, Buffer]]:
    """The offset and the data of each array in what `LargeArrays.before` gave."""
    offsets = itertools.accumulate(map(len, parts), initial=0)
    return itertools.islice(zip(offsets, parts, strict=False), 1, None, 2)


def load(data: Buffer) -> Any:
    arrays = []
    while data[0] == 0:
        [length], rest = _PREFIX.unpack_from(data), memoryview(data)[_PREFIX.size :]
        arrays.append(_copy(rest[:length]))
        data = rest[length:]
    return pickle.loads(data, buffers=arrays)


def _copy(data: memoryview) -> bytearray | mmap.mmap:
    if len(data) < _LARGE:
        return bytearray(data)
    copy = mmap.mmap(-1, len(data), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has them.
        copy.madvise(mmap.MADV_HUGEPAGE)
    copy.write(data)
    return copy
