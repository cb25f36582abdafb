"""Pickling of arguments, results and exceptions."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from hpcdispatch.journal.directory import INLINE_LIMIT, RunDirectory
from hpcdispatch.journal.records import Arguments, Stored

PROTOCOL = 5
_CACHED_FUNCTION: Any = type(functools.cache(abs))
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # cloudpickle hides the file's name, without which a traceback shows no source.
            build, parts = self.dispatch_table[CodeType](value)
            return build, tuple(value.co_filename if p == "<dynamic-code>" else p for p in parts)
        if type(value) is _CACHED_FUNCTION and value.__module__ == "__main__":
            return cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class _ValuePickler(_CodePickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            return script_class, (value.__qualname__, dump_code(value))
        if isinstance(value, BaseException) and _has_own_constructor(type(value)):
            rebuild = copyreg.__newobj__  # type: ignore[attr-defined]
            return rebuild, (type(value), *value.args), vars(value)
        return super().reducer_override(value)


def _has_own_constructor(kind: type[BaseException]) -> bool:
    """Pickle would call such a constructor with the exception's message, not its arguments."""
    return isinstance(kind.__init__, FunctionType) and kind.__reduce__ is BaseException.__reduce__


def script_class(name: str, definition: bytes) -> type:
    """A class from a script: the one of that name in this script, or else a stored copy.

    So a result from an earlier run is an instance of today's class. Stored pickles refer to
    this function by name, which makes the name part of the run format.
    """
    script = sys.modules["__main__"]
    found = getattr(script, name, None)
    if isinstance(found, type) and found.__module__ == "__main__":
        return found
    copy: type = pickle.loads(definition)
    return copy


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    """A script's cached function, which would else travel by name. Part of the run format too."""
    maxsize: int | None = parameters["maxsize"]
    return functools.lru_cache(maxsize, bool(parameters["typed"]))(function)


def dump_code(function_or_class: object) -> bytes:
    return _dump(_CodePickler, function_or_class)


def dumps(value: object) -> bytes:
    return pickle.dumps(value, PROTOCOL) if type(value) in _SCALARS else _dump(_ValuePickler, value)


def _dump(pickler: type[_CodePickler], value: object) -> bytes:
    buffer = io.BytesIO()
    pickler(buffer, PROTOCOL).dump(value)
    return buffer.getvalue()


def dump_arguments(
    directory: RunDirectory, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Arguments:
    if _SCALARS.issuperset(map(type, args)) and _SCALARS.issuperset(map(type, kwargs.values())):
        together = pickle.dumps((args, kwargs), PROTOCOL)
    else:
        together = dumps((args, kwargs))
    if len(together) <= INLINE_LIMIT:
        return together
    # One by one, so that an array given to many tasks is stored once.
    return (
        [directory.store(dumps(value)) for value in args],
        {name: directory.store(dumps(value)) for name, value in kwargs.items()},
    )


def load_arguments(
    arguments: Arguments, fetch: Callable[[Stored], bytes]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(arguments, bytes):
        return pickle.loads(arguments)  # type: ignore[no-any-return]
    args, kwargs = arguments
    return (
        tuple(pickle.loads(fetch(value)) for value in args),
        {name: pickle.loads(fetch(value)) for name, value in kwargs.items()},
    )
