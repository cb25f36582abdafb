"""Telling that a function would travel as it did, without making its fingerprint again."""

import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from xxhash import xxh3_128

from hpcdispatch.tasks.code import bytecode
from hpcdispatch.tasks.code.contents import IMMUTABLE, is_generator, is_resource
from hpcdispatch.tasks.code.modules import is_users
from hpcdispatch.tasks.keys import bound_values, digest
from hpcdispatch.tasks.values import SCALARS, dump_parts

#: A namespace, and a name in it.
Global = tuple[Mapping[str, Any], str]

_globals_read = functools.lru_cache(maxsize=1024)(bytecode.globals_read)


def variant_of(code: object) -> Hashable:
    """An identity that closures of one function share, until a global that they read changes."""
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
        """Whether it is unchanged. Never if it holds anything that can be changed in place."""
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


class GlobalsSnapshot:
    """Tells whether some globals are as they were, much more quickly than a fingerprint would."""

    def __init__(self, places: Iterable[Global], held: Iterable[object]) -> None:
        """`held` has further values that may be changed in place."""
        self._places = [*places]
        self._values = self._current()
        self._mutable = [value for value in (*self._values, *held) if not _is_fixed(value)]
        self._digest = self._quick_digest()

    def _current(self) -> list[Any]:
        current = [namespace.get(name) for namespace, name in self._places]
        functions = [value for value in current if type(value) is FunctionType]
        return current + [f.__defaults__ for f in functions] + [len(vars(f)) for f in functions]

    def is_current(self) -> bool:
        if not self._places:
            return True
        current = self._current()
        is_bound_so = len(current) == len(self._values) and all(
            map(operator.is_, current, self._values)
        )
        return is_bound_so and self._quick_digest() == self._digest

    def _quick_digest(self) -> bytes:
        if not self._mutable:
            return b""
        total = xxh3_128()
        for value in self._mutable:
            with suppress(Exception):  # What came before the failure is in the digest.
                _QuickPickler(
                    _Sink(total.update), 5, buffer_callback=_Sink(total.update).take
                ).dump(value)
        return total.digest()


def _is_fixed(value: object) -> bool:
    if isinstance(value, FunctionType):
        return not vars(value) and all(isinstance(v, IMMUTABLE) for v in bound_values(value))
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    is_foreign = isinstance(value, type) and not is_users(value.__module__)
    return is_foreign or isinstance(value, (*IMMUTABLE, ModuleType))


class _Sink(io.RawIOBase):
    def __init__(self, update: Callable[[Any], None]) -> None:
        self._update = update

    def write(self, data: Any, /) -> int:
        self._update(data)
        return len(data)

    def take(self, buffer: pickle.PickleBuffer) -> None:
        self._update(buffer.raw())


class _QuickPickler(pickle.Pickler):
    """A pickler whose output is only for comparing, within one process."""

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if isinstance(value, FunctionType):
            return int, (id(value),), (vars(value), bound_values(value))
        if isinstance(value, type) and is_users(value.__module__):
            members = {k: v for k, v in vars(value).items() if not k.startswith(("__", "_abc_"))}
            return int, (id(value),), members
        if not isinstance(value, type | ModuleType) and type(value).__name__ != "memmap":
            with suppress(Exception):
                if not (is_resource(value) or is_generator(value) or callable(value)):
                    reduced = value.__reduce_ex__(5)
                    return int, (0,), [list(p) if isinstance(p, Iterator) else p for p in reduced]
        state = getattr(value, "__dict__", None) if _is_callable_object(value) else None
        return int, (id(value),), state


def _is_callable_object(value: object) -> bool:
    return callable(value) and not isinstance(value, type) and not hasattr(value, "__wrapped__")
