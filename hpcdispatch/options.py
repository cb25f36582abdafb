"""Options, each declared once. Keywords, flags and stored settings all come from here."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast, overload

import msgspec

from hpcdispatch.errors import UsageError, UsageTypeError, suggest

T = TypeVar("T")
SomeOptions = TypeVar("SomeOptions", bound="Options")


@dataclass
class Option(Generic[T]):
    """One option of an `Options` class. `parse` gives plain data or raises ValueError."""

    parse: Callable[[Any], T]
    default: object
    help: str
    #: The flag of an option that is a list, given once for each item on the command line.
    item_flag: str | None = None
    #: Its name on the command line and in profiles, where a job's option has its own.
    alias: str | None = None
    name: str = field(init=False)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, options: None, owner: type) -> Option[T]: ...
    @overload
    def __get__(self, options: Options, owner: type) -> T: ...
    def __get__(self, options: Options | None, owner: type) -> T | Option[T]:
        if options is None:
            return self
        if self.name in options._given:
            return cast(T, options._given[self.name])
        return self._parsed_default

    @cached_property
    def _parsed_default(self) -> T:
        return self.parse(self.default)

    def __set__(self, options: Options, value: object) -> None:
        raise AttributeError(f"{self.name} cannot be changed; make a new {type(options).__name__}")

    def with_default(self, default: object) -> Option[T]:
        return replace(self, default=default)

    def check(self, value: object) -> T:
        return checked(self.name, lambda value: _storable(self.parse(value)), value)


class Options:
    """An immutable set of checked options. None stands for the default."""

    _declared: ClassVar[dict[str, Option[Any]]]
    #: What to say of a name that is no option here, where the nearest one would mislead.
    hints: ClassVar[Mapping[str, str]] = {}
    #: What messages call it, if not by its class name.
    title: ClassVar[str] = ""
    #: Pairs of options that exclude each other. A new one takes the place of the other.
    exclusive: ClassVar[Iterable[tuple[str, str]]] = ()
    #: For an option, the switch that it turns on.
    implies: ClassVar[Mapping[str, str]] = {}
    _given: dict[str, Any]

    def __init_subclass__(cls) -> None:
        cls._declared = {
            name: option
            for base in reversed(cls.__mro__)
            for name, option in vars(base).items()
            if isinstance(option, Option)
        }
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
            for name, option in cls._declared.items()
        ]
        cls.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]

    def __init__(self, **options: Any) -> None:
        self._given = {}
        self._update(options)
        self._complete()

    def _update(self, options: Mapping[str, Any]) -> None:
        title = self.title or type(self).__name__
        for pair in self.exclusive:
            if len(given := [name for name in pair if options.get(name) is not None]) > 1:
                raise UsageError(f"{title} takes {' or '.join(pair)}, not both. Drop one of them.")
            self._given = {k: v for k, v in self._given.items() if not (given and k in pair)}
        for name, value in options.items():
            if name not in self._declared:
                hint = self.hints.get(name) or suggest(name, self._declared)
                raise UsageTypeError(f"{title} has no option {name!r}. {hint}")
            if value is not None:
                self._given[name] = self._declared[name].check(value)

    def _complete(self) -> None:
        self._given |= {on: True for name, on in self.implies.items() if self._given.get(name)}
        self.check()

    def check(self) -> None:
        """Refuse options that are fine alone and wrong together."""

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self._given.items())
        return f"{type(self).__name__}({given})"


def checked(name: str, parse: Callable[[Any], T], value: object) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise UsageError(f"{name}={value!r} {error}.") from None


def declared(kind: type[Options]) -> Mapping[str, Option[Any]]:
    return kind._declared


def stored(options: Options) -> dict[str, Any]:
    """The options that were given, as plain data for the journal."""
    return dict(options._given)


def restored(kind: type[SomeOptions], given: Mapping[str, Any]) -> SomeOptions:
    """The inverse of `stored`."""
    options = object.__new__(kind)
    options._given = dict(given)
    return options


def overlaid(options: SomeOptions, layer: Mapping[str, Any]) -> SomeOptions:
    """A copy with these values, each checked alone since a later layer may yet fix the whole."""
    copy = restored(type(options), options._given)
    copy._update(layer)
    return copy


def changed(options: SomeOptions, **changes: Any) -> SomeOptions:
    copy = overlaid(options, changes)
    copy._complete()
    return copy


def _storable(value: T) -> T:
    try:
        msgspec.msgpack.encode(value)
    except UnicodeEncodeError:
        raise ValueError("must be text in UTF-8") from None
    return value


def optional(parse: Callable[[Any], T]) -> Callable[[Any], T | None]:
    return lambda value: None if value is None else parse(value)


def at_least(minimum: int) -> Callable[[Any], int]:
    def parse(value: object) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", str(value)) or int(str(value)) < minimum:
            raise ValueError(f"must be a whole number, {minimum} or more")
        return int(str(value))

    return parse


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: object) -> str:
        if value not in choices:
            raise ValueError(f"must be one of: {', '.join(choices)}")
        return str(value)

    return parse


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false")
    return value


def text(value: object) -> str:
    if not isinstance(value, str | int | os.PathLike) or "\0" in str(value):
        raise ValueError("must be text")
    return str(value)


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path with ~ expanded. Unlike Path.expanduser, it leaves an unknown ~name as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def line(value: object) -> str:
    if not (stripped := text(value).strip()) or not stripped.isprintable():
        raise ValueError("must be one line of text, not empty")
    return stripped


def list_of(parse: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    """A list, for which a single item may stand."""

    def parse_each(value: object) -> list[T]:
        many = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        return [parse(item) for item in (cast(Iterable[Any], value) if many else [value])]

    return parse_each


def environment(value: object) -> dict[str, str]:
    """Variables, from a mapping or from NAME=value items."""
    if not isinstance(value, Mapping):
        items = (item.partition("=") for item in list_of(text)(value))
        value = {name: setting if has_value else None for name, has_value, setting in items}
    for name, setting in value.items():
        if setting is None or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            raise ValueError("must be NAME=value, with only letters, digits and _ in the name")
    return {name: text(str(setting)) for name, setting in value.items()}
