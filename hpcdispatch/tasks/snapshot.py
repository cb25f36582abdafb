"""Telling that a function would travel as it did, without making its fingerprint again."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Hashable
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType

import cloudpickle

from hpcdispatch.tasks import bytecode
from hpcdispatch.tasks.keys import bound_values, digest
from hpcdispatch.tasks.values import SCALARS, dump_parts

_globals_read = functools.lru_cache(maxsize=1024)(bytecode.globals_read)


def variant_of(code: object) -> Hashable:
    """The same for closures of one function, until the script changes a global that they read."""
    if isinstance(code, FunctionType):
        read = sorted(_globals_read(code.__code__))
        identity: Hashable = code.__code__
        carried: object = [code.__globals__.get(name) for name in read]
    else:
        identity = carried = code
    if getattr(code, "__module__", None) == "__main__":
        with suppress(Exception):  # The call has been pickled, so this is no part of it.
            return identity, *map(digest, dump_parts(carried, []))
    return identity


class Snapshot:
    """Compares a function with its past in a tenth of the time that pickling takes."""

    def __init__(self, function: object) -> None:
        self._parts = _parts_of(function)

    def matches(self, function: object) -> bool:
        """Never if it holds anything that could have been changed in place."""
        if not (self._parts and (parts := _parts_of(function))):
            return False
        return len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))


def _parts_of(function: object) -> list[object] | None:
    if cloudpickle.list_registry_pickle_by_value():
        return None
    parts, seen = [function], set()
    for value in parts:
        if type(value) in SCALARS or _travels_by_name(value):
            continue
        if type(value) is tuple:
            parts += value
        elif type(value) is not FunctionType or vars(value):
            return None
        elif value not in seen:
            seen.add(value)
            parts += [value.__globals__.get(name) for name in _globals_read(value.__code__)]
            parts += bound_values(value)
    return [*parts, *(each.__code__ for each in seen)]


def _travels_by_name(value: object) -> bool:
    if type(value) is ModuleType:
        return sys.modules.get(value.__name__) is value
    if not isinstance(value, FunctionType | BuiltinFunctionType | type):
        return False
    home = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    return home is not None and vars(home).get(value.__qualname__) is value
