"""A canonical encoding of values, from which `function.Function.call` makes task keys.

Pickles will not do: equal values give different pickles from one process to the next. A change
to this encoding changes keys, and so makes users' finished tasks run again.
"""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from xxhash import xxh3_128_digest

from hpcdispatch.journal.records import Key
from hpcdispatch.tasks.code.bytecode import globals_read, normal_form
from hpcdispatch.tasks.code.modules import is_own, is_users_code, origin_of
from hpcdispatch.tasks.command import Command, spec_of
from hpcdispatch.tasks.values import Keyed, Promise, Shared, counted_as, process_wide_name

digest = xxh3_128_digest

_SCALARS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: b"N",
    bool: lambda value: b"T" if value else b"F",
    int: lambda value: b"i%x;" % value,
    float: lambda value: b"f%b;" % value.hex().encode(),
    complex: lambda value: b"c%a;" % value,
    str: lambda value: b"s%x:%b" % (len(value), value.encode(errors="surrogatepass")),
    bytes: lambda value: b"b%x:%b" % (len(value), value),
}


def repeat_key(first: Key, earlier_calls: int) -> Key:
    """The key of a call that equals some earlier ones."""
    return digest(b"%b#%d" % (first, earlier_calls))


def next_generation(key: Key) -> Key:
    """The key that replaces this one for new code, so that no old result or checkpoint is used."""
    return digest(key + b"'")


def qualified_name(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


def encode_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], kind: type[Encoder]
) -> tuple[bytes, tuple[Any, ...]]:
    """The encoded arguments, and the user's functions, classes and modules among them."""
    if len(args) == 1 and not kwargs and (scalar := _SCALARS.get(type(args[0]))):
        return b"(%b)" % scalar(args[0]), ()
    encoder = kind()
    encoded = encoder.encode(args) + (encoder.encode(kwargs) if kwargs else b"")
    return encoded, tuple(encoder.own_code)


class Encoder:
    """Encodes one value. Equal values give equal bytes, in any process."""

    def __init__(self, *, lenient: bool = False, directory: str | None = None) -> None:
        """If `lenient`, an object that has no state to tell, like a lock, counts by its type.
        `directory` is where a command runs, if that is not here."""
        self._lenient, self._directory = lenient, directory
        #: The user's functions, classes and modules that the value holds.
        self.own_code: list[Any] = []
        self._objects: dict[int, tuple[object, bytes]] = {}
        #: The depth of each object that holds the one being encoded.
        self._holders: dict[int, int] = {}

    def encode(self, value: Any) -> bytes:
        kind = type(value)
        if scalar := _SCALARS.get(kind):
            return scalar(value)
        if kind is tuple:
            return b"(%b)" % b"".join(map(self.encode, value))
        if known := self._objects.get(id(value)):
            return known[1]
        if id(value) in self._holders:
            return b"^%x;" % (len(self._holders) - self._holders[id(value)])
        self._holders[id(value)] = len(self._holders)
        encoded = self._encode_object(value)
        del self._holders[id(value)]
        self._objects[id(value)] = value, encoded
        return encoded

    def _encode_object(self, value: Any) -> bytes:
        kind = type(value)
        if kind is list:
            return b"[%b]" % b"".join(map(self.encode, value))
        if kind is dict:
            return b"{%b}" % self._unordered(value.items())
        if kind in (set, frozenset):
            return b"<%b>" % self._unordered(value)
        if kind is Shared:
            self.own_code += value.own_code
            return bytes(value.encoded)
        if isinstance(value, Promise):
            return b"p" + self.encode(counted_as(value))
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biufcSU":
            number = value.item()
            return self.encode(number if type(number) in _SCALARS else str(number))
        return b"o" + digest(self.encode(self._describe(value)))

    def _unordered(self, items: Iterable[Any]) -> bytes:
        return b"".join(sorted(map(self.encode, items)))

    def _describe(self, value: Any) -> tuple[Any, ...]:
        """Simpler values that say which object this is."""
        if not isinstance(value, type | FunctionType | ModuleType) or not is_users_code(value):
            return self._describe_by_type(value)
        self.own_code.append(value)
        return *self._describe_by_type(value), *self._describe_origin(value)

    def _describe_origin(self, code: Any) -> tuple[Any, ...]:
        """What tells apart those of one name that were loaded by path, or generated."""
        if (origin := origin_of(code)) is None:
            return ()
        if origin or not isinstance(code, FunctionType):
            return (origin,) if origin else ()
        read = globals_read(code.__code__) & code.__globals__.keys()
        return code.__code__, self._encode_leniently({k: code.__globals__[k] for k in read})

    def _describe_by_type(self, value: Any) -> tuple[Any, ...]:
        match value:
            case type():
                return "class", qualified_name(value)
            case FunctionType():
                return self._describe_function(value)
            case CodeType():
                return "code", normal_form(value)
            case MethodType():
                return "method", value.__func__, value.__self__
            case functools.partial():
                return "partial", value.func, value.args, value.keywords
            case Keyed():
                return "keyed", value.identity
            case Command():
                return spec_of(value).identity(self._directory or str(Path.cwd()))
            case ModuleType():
                return "module", value.__name__
            case MappingProxyType():
                return "mapping", dict(value)
            case defaultdict() if type(value) is defaultdict:
                return "defaultdict", value.default_factory, dict(value)
            case PurePath():
                return "path", str(value)
            case enum.Enum():
                return "enum", type(value), value.name, value.value
            case _ if dataclasses.is_dataclass(value):
                fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
                return "dataclass", type(value), fields | getattr(value, "__dict__", {})
            case _ if name := process_wide_name(value):
                return "process-wide", name
            case _ if _wraps_own_function(value):
                return "wrapper", type(value).__name__, value.__wrapped__
            case _ if _caches_facts(value):
                return self._describe_by_reduction(value.copy())
        return _describe_array(value) or self._describe_by_reduction(value)

    def _describe_function(self, function: FunctionType) -> tuple[Any, ...]:
        name = qualified_name(function)
        if "<" not in name and not self._has_own_defaults(function):
            return "function", name
        body = function.__code__ if function.__name__ == "<lambda>" else None
        return "function", name, body, self._encode_leniently(tuple(bound_values(function)))

    def _has_own_defaults(self, function: FunctionType) -> bool:
        return is_own(function.__module__) or origin_of(function) is not None

    def _encode_leniently(self, value: object) -> bytes:
        # A decorator's closure may hold a lock, which never travels with the function.
        was_lenient, self._lenient = self._lenient, True
        try:
            return self.encode(value)
        finally:
            self._lenient = was_lenient

    def _describe_by_reduction(self, value: Any) -> tuple[Any, ...]:
        reducer = copyreg.dispatch_table.get(type(value))
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            if self._lenient:
                return "opaque", type(value)
            raise
        if isinstance(reduced, str):
            return "global", getattr(value, "__module__", None), reduced
        parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
        while parts[-1] is None:  # Versions of Python differ in how many they leave out.
            parts.pop()
        return "object", *parts


class NameOnlyEncoder(Encoder):
    """The encoder of format 1, which knew code by its name alone."""

    def _describe_origin(self, code: Any) -> tuple[Any, ...]:
        return ()

    def _has_own_defaults(self, function: FunctionType) -> bool:
        return is_own(function.__module__)


def _wraps_own_function(value: object) -> bool:
    """Whether it is a cache or a compiler, which would pickle as a bare name or a changing id."""
    if not callable(value) or is_own(type(value).__module__):
        return False
    wrapped = getattr(value, "__wrapped__", None)
    return isinstance(wrapped, FunctionType) and is_own(wrapped.__module__)


def _caches_facts(value: object) -> bool:
    """Whether merely printing it can change its pickle. A copy starts without those facts."""
    pandas, sparse = sys.modules.get("pandas"), sys.modules.get("scipy.sparse")
    return bool(
        (pandas and isinstance(value, pandas.api.extensions.ExtensionArray))
        or (sparse and sparse.issparse(value))
    )


def _describe_array(value: Any) -> tuple[Any, ...] | None:
    """Describe an array by its content. Its pickle also tells how it lies in memory."""
    numpy, pandas, torch = map(sys.modules.get, ("numpy", "pandas", "torch"))
    if numpy and type(value) is numpy.ndarray:
        has_bytes = value.nbytes and not value.dtype.hasobject
        content = digest(value.ravel().view("u1")) if has_bytes else value.tolist()
        return "array", value.dtype.descr, value.shape, content
    if pandas and type(value) is pandas.DataFrame:
        columns = [column.array for _, column in value.items()]
        return "frame", value.columns, value.index, columns, value.attrs
    if torch and type(value) is torch.Tensor and value.layout is torch.strided:
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
        return "tensor", str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
    return None


def bound_values(function: FunctionType) -> list[Any]:
    """Its defaults, and the values in its closure."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values
