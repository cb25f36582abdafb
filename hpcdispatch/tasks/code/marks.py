"""A quick and bounded look into values, to notice that they have been changed in place."""

import functools
import gc
import logging
import random
import threading
import types
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from types import CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from hpcdispatch.tasks.code.modules import is_own

#: How far below a global it looks, at how many members of one value, and at how many values.
_DEPTH, _MAX_MEMBERS, _MAX_VALUES = 4, 1000, 2000
_NO_DATA = (
    *(type, FunctionType, types.BuiltinFunctionType, ModuleType),
    *(str, bytes, int, float, type(None), logging.Logger, random.Random),
)


def with_members(level: list[Any]) -> list[Any]:
    """The values and what they hold. A number stands for the contents of a large one."""
    found = [*level]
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
        found += level
    return found


def marks_of(values: list[Any]) -> list[Any]:
    """Numbers that tell these values from others, without keeping them alive."""
    return [value if type(value) in (int, float) else id(value) for value in values]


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


def all_members(container: Any) -> list[Any]:
    """Its members, except names such as `__warningregistry__` that Python adds by itself."""
    if isinstance(container, dict | MappingProxyType):
        items = dict.items(container) if isinstance(container, dict) else container.items()
        return [v for k, v in [*items] if type(k) is not str or k[:2] != "__"]
    return gc.get_referents(container) if type(container) is CellType else [*container]


def _members(container: Any) -> list[Any]:
    return all_members(container) if len(container) <= _MAX_MEMBERS else _size(container)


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
