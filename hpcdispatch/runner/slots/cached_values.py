"""Noticing that the user's code has kept a value from one task for the next."""

import functools
import gc
import logging
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from hpcdispatch.tasks.code.modules import is_own
from hpcdispatch.tasks.values import CACHED_FUNCTION

#: How far below a global it looks, at how many members of one value, and at how many values.
_DEPTH, _MAX_MEMBERS, _MAX_VALUES = 4, 1000, 2000
_NO_DATA = (
    *(type, FunctionType, types.BuiltinFunctionType, ModuleType),
    *(str, bytes, int, float, type(None), logging.Logger, random.Random),
)


class CachedValues:
    """Watches the user's globals for changes. It holds no reference, so a task can free them."""

    def __init__(self, script: list[dict[str, Any]]) -> None:
        #: The code of the functions under `functools.cache`.
        self.cached: set[CodeType] = set()
        level: list[Any] = [vars(each) for name, each in [*sys.modules.items()] if is_own(name)]
        level += script
        self._namespaces: dict[int, Any] = {}
        for _ in range(3):
            self._namespaces |= {id(each): each for each in level}
            level = [inner for each in level for inner in self._namespaces_in(each)]
        self._before = self._marks()

    def _namespaces_in(self, namespace: Any) -> Iterator[Any]:
        """The namespaces of its classes and functions."""
        for value in _all_members(namespace):
            value = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(value) is CACHED_FUNCTION and isinstance(value.__wrapped__, FunctionType):
                self.cached.add(value.__wrapped__.__code__)
            elif type(value) is FunctionType and is_own(value.__module__):
                held = value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())
                yield from (vars(value), *filter(None, held))
            elif issubclass(type(value), type) and is_own(value.__module__):
                yield vars(value)

    def _marks(self) -> list[Any]:
        level = [value for each in self._namespaces.values() for value in _all_members(each)]
        marks = _marks_of(level)
        for _ in range(_DEPTH):
            holders, level = level, []
            for holder in holders:
                kind: type = type(holder)
                if members_of := _reader_of(kind):
                    with suppress(Exception):  # A proxy may refuse even `vars`.
                        if len(level) < _MAX_VALUES:
                            level += members_of(holder)
                        elif members_of is _members:
                            level += _size(holder)
            marks += _marks_of(level)
        return marks

    def have_changed(self) -> bool:
        before, now = self._before, self._marks()
        self._before = now
        return now != before and (len(now) != len(before) or any(map(_differs, before, now)))


def _marks_of(values: list[Any]) -> list[Any]:
    return [value if type(value) in (int, float) else id(value) for value in values]


def _differs(old: float, new: float) -> bool:
    is_counter = type(old) is int and old > 0 and new == old + 1
    return not (old is new or old == new or is_counter)


@functools.lru_cache(maxsize=1024)
def _reader_of(kind: type) -> Callable[[Any], list[Any]] | None:
    if issubclass(kind, _NO_DATA):
        return None
    if issubclass(kind, dict | list | tuple | set | deque):
        return _members
    if (kind.__module__, kind.__name__) == ("numpy", "ndarray"):
        return _sample
    is_open = issubclass(kind, types.SimpleNamespace | MutableMapping | threading.local)
    return _attributes if is_open or is_own(kind.__module__) else _public_attributes


def _all_members(container: Any) -> list[Any]:
    """Its members, except names such as `__warningregistry__` that Python adds by itself."""
    if isinstance(container, dict | MappingProxyType):
        items = dict.items(container) if isinstance(container, dict) else container.items()
        return [v for k, v in [*items] if type(k) is not str or k[:2] != "__"]
    return gc.get_referents(container) if type(container) is CellType else [*container]


def _members(container: Any) -> list[Any]:
    return _all_members(container) if len(container) <= _MAX_MEMBERS else _size(container)


def _size(container: Any) -> list[Any]:
    """Its length: a float, so that it is not taken for a counter."""
    return [float(len(container))]


def _sample(array: Any) -> list[Any]:
    return [hash(array.flat[:: array.size // 4096 + 1].tobytes())]


def _attributes(holder: Any) -> list[Any]:
    has_dict = type(holder).__dictoffset__ or isinstance(holder, threading.local)
    return _members(vars(holder)) if has_dict else gc.get_referents(holder)


def _public_attributes(holder: Any) -> list[Any]:
    """Its public attributes. A library's objects have caches of their own among the others."""
    found: Mapping[str, Any] = vars(holder) if type(holder).__dictoffset__ else {}
    return [value for name, value in [*found.items()] if str(name)[:1] != "_"]
