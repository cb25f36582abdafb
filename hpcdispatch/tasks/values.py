"""Pickling of arguments, results and exceptions."""

import copyreg
import functools
import io
import operator
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from hpcdispatch.file_io import Buffer
from hpcdispatch.journal import pickles
from hpcdispatch.journal.directory import INLINE_LIMIT, Blobs
from hpcdispatch.journal.records import Arguments, Blob, Key, Stored

PROTOCOL = 5
_APART_FROM = 2**10
CACHED_FUNCTION: Any = type(functools.cache(abs))
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
#: By the name of its class, each object of which a process has one. `random.gauss` and SciPy's
#: distributions hold such a generator, and a copy would give every task the same numbers.
_PROCESS_WIDE = {
    "Random": "random:gauss.__self__",
    "RandomState": "numpy.random:normal.__self__",
    "_Environ": "os:environ",
}


def process_wide_name(value: object) -> str | None:
    name = _PROCESS_WIDE.get(type(value).__name__)
    if name and name.partition(":")[0] in sys.modules and pkgutil.resolve_name(name) is value:
        return name
    return None


class Promise:
    """A placeholder among a task's arguments for another task's result, or a list of results."""

    def __init__(
        self, keys: Key | list[Key], first_keys: Mapping[Key, Key], run_dir: Path | None = None
    ) -> None:
        """For `first_keys`, see `Redone`."""
        self._promised, self._first_keys, self._run_dir = keys, first_keys, run_dir


# Functions, so that a future shows users no more than its own methods.
def promised_by(promise: Promise) -> Key | list[Key]:
    return promise._promised


def counted_as(promise: Promise) -> Key | list[Key]:
    """What stands for it in a dependant's key."""
    keys, first = promise._promised, promise._first_keys
    return (
        [first.get(key, key) for key in keys] if isinstance(keys, list) else first.get(keys, keys)
    )


def run_of(promise: Promise) -> Path | None:
    return promise._run_dir


class Keyed:
    """An argument that the task gets as `value`, and that counts in the key as `identity`."""

    def __init__(self, identity: object, value: object) -> None:
        self.identity, self.value = identity, value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.value], 0)


class Shared:
    """A large argument of many calls, which is pickled, stored and encoded only once."""

    def __init__(self, blob: Blob, encoded: bytes, own_code: list[Any]) -> None:
        self.blob, self.encoded, self.own_code = blob, encoded, own_code


class Sources(NamedTuple):
    """Where a pickle gets what it only refers to."""

    unpickle: Callable[[Stored], Any]
    result_of: Callable[[Key], Any]


_sources: ContextVar[Sources] = ContextVar("sources")
_slot_globals: ContextVar[Mapping[str, Any]] = ContextVar("slot_globals")


class _SlotGlobal:
    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return slot_global, (self._name,)


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    promises: list[Promise] | None = None
    #: Functions that a slot would not find by their names.
    by_value: Sequence[object] = ()
    #: Tells the globals that a script's function will find in its slot.
    is_given: Callable[[str, object], bool] | None = None

    def reducer_override(self, value: Any) -> Any:
        if self.is_given and type(value) is FunctionType and value.__module__ == "__main__":
            reduced = self._dynamic_function_reduce(value)
            carried = reduced[2][1]["__globals__"]
            carried |= {k: _SlotGlobal(k) for k, v in carried.items() if self.is_given(k, v)}
            return reduced
        if self.by_value and any(value is each for each in self.by_value):
            return self._dynamic_function_reduce(value)
        if isinstance(value, Promise):
            if self.promises is None:
                raise TypeError("it holds a future, which can only be among a task's arguments")
            self.promises.append(value)
            return result_of, (value._promised,)
        if isinstance(value, CodeType):
            # cloudpickle hides the file's name, without which a traceback shows no source.
            build, parts = self.dispatch_table[CodeType](value)
            return build, tuple(value.co_filename if p == "<dynamic-code>" else p for p in parts)
        if type(value) is CACHED_FUNCTION and value.__module__ == "__main__":
            return cached, (value.__wrapped__, value.cache_parameters())
        if (name := process_wide_name(value)) and self._is_part_of_a_call():
            return pkgutil.resolve_name, (name,)
        if _writes_through(value) and self._is_part_of_a_call():
            return read_only, (sys.modules["numpy"].asarray(value),)
        return super().reducer_override(value)

    def _is_part_of_a_call(self) -> bool:
        return True


class _ValuePickler(_CodePickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            return script_class, (value.__qualname__, dump_code(value))
        if isinstance(value, BaseException) and _has_own_constructor(type(value)):
            rebuild = copyreg.__newobj__  # type: ignore[attr-defined]
            return rebuild, (type(value), *value.args), vars(value)
        return super().reducer_override(value)

    def _is_part_of_a_call(self) -> bool:
        # A generator in a result or a checkpoint is there for its state.
        return self.promises is not None


def _writes_through(value: Any) -> bool:
    """Whether it is an array that maps a file for writing. A write to its copy would be lost."""
    return type(value).__name__ == "memmap" and getattr(value, "mode", None) in ("r+", "w+")


def read_only(array: Any) -> Any:
    """Part of the run format."""
    array.flags.writeable = False
    return array


def _has_own_constructor(kind: type[BaseException]) -> bool:
    """Whether it has a constructor, which pickle would call with the message as its argument."""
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


def result_of(keys: Key | list[Key]) -> Any:
    """What a promise becomes. Part of the run format too."""
    find = _sources.get().result_of
    return [find(key) for key in keys] if isinstance(keys, list) else find(keys)


def slot_global(name: str) -> Any:
    """A script's global that a child's function gets from its slot. Part of the run format too."""
    return _slot_globals.get({}).get(name)


def rank_results(parts: list[bytes | str]) -> list[Any]:
    """The results of a gang's ranks, each a pickle or a blob's name. Part of the run format too."""
    unpickle = _sources.get().unpickle
    return [unpickle(part if isinstance(part, bytes) else Blob(part)) for part in parts]


def dump_list(parts: list[Stored]) -> bytes:
    """A pickle of the list of these values, made without loading any."""

    class Gathered:
        def __reduce__(self) -> tuple[Any, ...]:
            return rank_results, (
                [part if isinstance(part, bytes) else part.name for part in parts],
            )

    return pickle.dumps(Gathered(), PROTOCOL)


def rank_files(gathered: bytes) -> set[str]:
    """The blobs that a pickle from `dump_list` names, and whatever else in it looks like one."""
    return {name.decode() for name in re.findall(b"(?=([0-9a-f]{32}))", gathered)}


def load(value: Stored, sources: Sources) -> Any:
    token = _sources.set(sources)
    try:
        return pickle.loads(value) if type(value) is bytes else sources.unpickle(value)
    finally:
        _sources.reset(token)


def load_all(
    values: list[Any], loader: Callable[[Any, Sources], object], sources: Sources
) -> list[Any]:
    """What `load` or `load_arguments` gives for each, but sooner. None stays None."""
    token, loads = _sources.set(sources), pickle.loads
    try:
        return [loads(v) if type(v) is bytes else v and loader(v, sources) for v in values]
    finally:
        _sources.reset(token)


def _dump(
    value: object,
    promises: list[Promise] | None = None,
    stays_inside: Callable[[pickle.PickleBuffer], bool] | None = None,
) -> bytes:
    pickler = _ValuePickler(file := io.BytesIO(), PROTOCOL, stays_inside)
    pickler.promises = promises
    pickler.dump(value)
    return file.getvalue()


def dump_code(
    function_or_class: object, is_given: Callable[[str, object], bool] | None = None
) -> bytes:
    pickler = _CodePickler(file := io.BytesIO(), PROTOCOL)
    pickler.is_given = is_given
    pickler.dump(function_or_class)
    return file.getvalue()


def load_code(pickled: Buffer, slot_globals: Mapping[str, Any]) -> Any:
    token = _slot_globals.set(slot_globals)
    try:
        return pickle.loads(pickled)
    finally:
        _slot_globals.reset(token)


def dumps(value: object) -> bytes:
    return _dump(value)


def dump_parts(value: object, promises: list[Promise] | None = None) -> list[Buffer]:
    """What `pickles.load` reads, in parts that may share memory with the value."""
    if type(value) in SCALARS:
        return [pickle.dumps(value, PROTOCOL)]
    arrays = pickles.LargeArrays()
    return arrays.before(_dump(value, promises, arrays.stays_inside))


def dump_result(value: object) -> list[Buffer]:
    """As `dump_parts`. If it needs a file, even its small arrays can be read singly from that."""
    if type(value) in SCALARS:
        return [pickle.dumps(value, PROTOCOL)]
    parts = dump_with_arrays_apart(value, io.BytesIO())
    return [dumps(value)] if len(parts) > 1 and sum(map(len, parts)) <= INLINE_LIMIT else parts


def dump_with_arrays_apart(value: object, file: io.BytesIO) -> list[Buffer]:
    arrays = pickles.LargeArrays(_APART_FROM)
    _ValuePickler(file, PROTOCOL, arrays.stays_inside).dump(value)
    return arrays.before(file.getvalue())


def dump_state(state: object, by_value: Sequence[object]) -> list[Buffer]:
    """As `dump_parts`, for what modules hold."""
    arrays = pickles.LargeArrays()
    pickler = _CodePickler(file := io.BytesIO(), PROTOCOL, arrays.stays_inside)
    pickler.by_value = by_value
    pickler.dump(state)
    return arrays.before(file.getvalue())


def promises_in(value: object) -> list[Promise]:
    promises: list[Promise] = []
    dump_parts(value, promises)
    return promises


def dump_arguments(
    blobs: Blobs, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Arguments, list[Promise]]:
    """The pickled arguments, and the promises among them."""
    promises: list[Promise] = []
    given = (*args, *kwargs.values()) if kwargs else args
    if SCALARS.issuperset(map(type, given)):
        if len(whole := pickle.dumps((args, kwargs), PROTOCOL)) <= INLINE_LIMIT:
            # As it comes, it lies in a larger block, which it keeps the allocator from reusing.
            return b"%b" % whole, promises
    elif Shared not in map(type, given):
        if sum(map(len, parts := dump_parts((args, kwargs), promises))) <= INLINE_LIMIT:
            return b"".join(parts), promises
        promises = []

    def store(value: object) -> Stored:
        return value.blob if type(value) is Shared else blobs.store(*dump_parts(value, promises))

    # One by one, so that an array given to many tasks is stored once.
    return (list(map(store, args)), {k: store(v) for k, v in kwargs.items()}), promises


def load_arguments(
    arguments: Arguments, sources: Sources
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(arguments, bytes):
        return load(arguments, sources)  # type: ignore[no-any-return]
    args, kwargs = arguments
    return (
        tuple(load(value, sources) for value in args),
        {name: load(value, sources) for name, value in kwargs.items()},
    )
