"""Any value as plain data, or as text."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

_MAX_DEPTH = 100


def for_each_text(convert: Callable[[Any], Any], values: list[Any]) -> Callable[[Any], Any]:
    """Convert each text only once, since a column mostly has few."""
    return functools.cache(convert) if {*map(type, values)} <= {str, type(None)} else convert


def as_text(value: object) -> str:
    plain = as_plain(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return encoded(text).decode().replace("\0", "\\x00")


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def as_plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    """What JSON can hold. Anything else, and whatever contains itself, becomes its text."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if len(within) < _MAX_DEPTH and id(value) not in within:
        within += (id(value),)
        if isinstance(value, Mapping):
            return {str(key): as_plain(item, within) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [as_plain(item, within) for item in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return as_plain(
                {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, within
            )
        for method in ("to_dict", "tolist"):
            if hasattr(type(value), method):
                return as_plain(getattr(value, method)(), within)
    return str(value)
