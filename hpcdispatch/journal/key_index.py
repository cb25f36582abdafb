"""Tasks' keys and numbers, in a fifth of the memory that a dict would take."""

import re
import struct
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence

from xxhash import xxh3_128_digest

from hpcdispatch.journal.records import KEY_BYTES, Key

#: Keys are digests, so their own bytes serve as a tag and as a hash.
_TAG_AND_HASH = struct.Struct(">B11xI")
_unpack: Callable[[Key], tuple[int, int]] = _TAG_AND_HASH.unpack
_KEY = struct.Struct(f"{KEY_BYTES}s").unpack_from
split_keys = re.compile(b".{%d}" % KEY_BYTES, re.DOTALL).findall
#: The share of the slots that may be in use.
_MAX_LOAD = 0.6
#: From so many keys on, it pays to look among the neighbours of the first.
_MANY = 50

#: For each slot a tag, which is zero while it is free, and a key's number.
Slots = tuple[bytearray, "array[int]"]


class KeyIndex:
    """A hash table with linear probing. While one thread changes it, others may only `find`."""

    def __init__(self) -> None:
        #: The keys, one after another in the order of their numbers.
        self.keys = bytearray()
        self._slots: Slots | None = None
        self._size, self._lock = 8, threading.Lock()
        self._last_found: tuple[list[Key], Sequence[int]] = [], []

    def __getstate__(self) -> tuple[bytearray, Slots | None, int]:
        return self.keys, self._slots, self._size

    def __setstate__(self, state: tuple[bytearray, Slots | None, int]) -> None:
        KeyIndex.__init__(self)
        self.keys, self._slots, self._size = state

    def slots(self) -> Slots:
        """The table, which is built anew from the keys if it has been dropped."""
        with self._lock:
            if not self._slots:
                slots = bytearray(self._size), array("I", [0]) * self._size
                self._fill(slots, 0)
                self._slots = slots
            return self._slots

    def key(self, number: int) -> Key:
        return bytes(self.keys[number * KEY_BYTES : (number + 1) * KEY_BYTES])

    def find(self, key: Key) -> int:
        """The number, or -1."""
        if len(key) == KEY_BYTES:
            (tags, numbers), (tag, slot) = self._slots or self.slots(), _unpack(key)
            slot %= len(tags)
            while found := tags[slot]:
                if found == tag | 1 and self.keys.startswith(key, numbers[slot] * KEY_BYTES):
                    return numbers[slot]
                slot -= 1  # Below zero, it goes on from the end.
        return -1

    def keys_of(self, numbers: Sequence[int]) -> list[Key]:
        if type(numbers) is range and numbers.step == 1:
            return split_keys(self.keys[numbers.start * KEY_BYTES : numbers.stop * KEY_BYTES])
        return [_KEY(self.keys, number * KEY_BYTES)[0] for number in numbers]

    def find_all(self, keys: list[Key]) -> Sequence[int]:
        """As `find`. It is quicker for keys that were added at about the same time, as are those
        of tasks that end together, and for the same keys as last time."""
        last_keys, numbers = self._last_found
        if keys == last_keys:
            return numbers
        if len(keys) < _MANY or (first := self.find(keys[0])) < 0:
            return list(map(self.find, keys))
        near = range(max(0, first - len(keys) // 4), first + len(keys) * 5 // 4)
        known, find = dict(zip(self.keys_of(near), near, strict=False)).get, self.find
        numbers = [known(key) or find(key) for key in keys]  # Number 0 takes the long way.
        if -1 not in numbers:
            self._last_found = keys, numbers
        return numbers

    def add(self, keys: list[Key]) -> int:
        """Give keys the next numbers, up to the first that has one. Returns how many got one."""
        first = len(self.keys) // KEY_BYTES
        if first + len(keys) > len(self.slots()[0]) * _MAX_LOAD:
            # The old table goes first: both at once would be the peak of a large run's memory.
            with self._lock:
                self._slots, self._size = None, 2 * int((first + len(keys)) / _MAX_LOAD)
        slots = self.slots()
        self.keys += b"".join(keys)
        end = self._fill(slots, first)
        del self.keys[end * KEY_BYTES :]
        self._last_found = keys[: end - first], range(first, end)
        return end - first

    def _fill(self, slots: Slots, first: int) -> int:
        """Enter the keys from this number on. Returns the number at which it stopped."""
        (tags, numbers), size, key = slots, len(slots[0]), self.key
        with memoryview(self.keys)[first * KEY_BYTES :] as new:
            for number, (tag, slot) in enumerate(_TAG_AND_HASH.iter_unpack(new), first):
                slot, tag = slot % size, tag | 1
                while found := tags[slot]:
                    if found == tag and key(numbers[slot]) == key(number):
                        return number
                    slot -= 1
                numbers[slot], tags[slot] = number, tag
        return len(self.keys) // KEY_BYTES

    def renumber(self, number: int) -> None:
        """Give a key the next number in place of this one."""
        key = self.key(number)
        # The old number gets a key that no call has.
        self.keys[number * KEY_BYTES : (number + 1) * KEY_BYTES] = xxh3_128_digest(b"moved " + key)
        self.add([key])

    def starting_with(self, digits: str) -> Iterator[int]:
        """The numbers of the keys that begin with these hexadecimal digits."""
        start, place = bytes.fromhex(digits[: len(digits) & ~1]), 0
        while 0 <= (place := self.keys.find(start, place)) < len(self.keys):
            number, rest = divmod(place, KEY_BYTES)
            if not rest and self.key(number).hex().startswith(digits):
                yield number
            place = (number + 1) * KEY_BYTES
