"""Any value as plain data, or as text."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from hpcdispatch.journal.records import storable
from hpcdispatch.tasks.outline import members_of

_MAX_DEPTH = 100


def for_each_text(convert: Callable[[Any], Any], values: list[Any]) -> Callable[[Any], Any]:
    """Convert each text only once, since a column mostly has few."""
    return functools.cache(convert) if {*map(type, values)} <= {str, type(None)} else convert


def as_text(value: object) -> str:
    plain = as_plain(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return storable(text).replace("\0", "\\x00")


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def is_record(value: object) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance or isinstance(value, Mapping)


def items_of(array: Any) -> Any:
    """An array as Python's own values. `tolist` alone would drop fields' names and times' units."""
    dtype = getattr(array, "dtype", None)
    if names := getattr(dtype, "names", None):
        return {name: array[name] for name in names}
    return (array.astype(str) if getattr(dtype, "kind", "") in ("M", "m") else array).tolist()


def as_plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    """What JSON can hold. Anything else, and whatever contains itself, becomes its text."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if len(within) < _MAX_DEPTH and id(value) not in within:
        within += (id(value),)
        if is_record(value):
            return {name: as_plain(item, within) for name, item in members_of(value).items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [as_plain(item, within) for item in value]
        if hasattr(type(value), "to_dict"):
            has_repeats = not getattr(getattr(value, "index", None), "is_unique", True)
            return as_plain(
                value.reset_index().to_dict() if has_repeats else value.to_dict(), within
            )
        if hasattr(type(value), "tolist") and type(items := items_of(value)) is not type(value):
            return as_plain(items, within)
    return str(value)
