"""A value's pickle, with the data of large arrays beside it rather than inside.

Pickle's own copy of such data takes a fault for every small page, which costs more than the copy.
"""

import mmap
import pickle
import struct
from contextlib import suppress
from typing import Any

from hpcdispatch.file_io import Buffer

_LARGE = 2**22
#: A pickle never begins with the zero. The count is of the bytes that follow.
_PREFIX = struct.Struct("<xQ")


class LargeArrays:
    """Collects a pickle's large arrays, as the pickler's `buffer_callback`."""

    def __init__(self) -> None:
        self._parts: list[Buffer] = []

    def stays_inside(self, buffer: pickle.PickleBuffer) -> bool:
        if len(data := buffer.raw()) < _LARGE:
            return True
        self._parts += _PREFIX.pack(len(data)), data
        return False

    def before(self, pickled: bytes) -> list[Buffer]:
        return [*self._parts, pickled]


def load(data: Buffer) -> Any:
    arrays = []
    while data[0] == 0:
        [length], rest = _PREFIX.unpack_from(data), memoryview(data)[_PREFIX.size :]
        arrays.append(_copy(rest[:length]))
        data = rest[length:]
    return pickle.loads(data, buffers=arrays)


def _copy(data: memoryview) -> mmap.mmap:
    copy = mmap.mmap(-1, len(data), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has them.
        copy.madvise(mmap.MADV_HUGEPAGE)
    copy.write(data)
    return copy
