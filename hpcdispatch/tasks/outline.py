"""The outline of a large result, from which one member can be had without reading the others.

It is a tree of the result's dicts and dataclasses. A leaf is a number; or a member's own small
pickle, with the places of its arrays in the result's file; or None, for any other member.
"""

import dataclasses
import io
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import msgspec

from hpcdispatch.file_io import Buffer
from hpcdispatch.journal import pickles
from hpcdispatch.journal.directory import Blobs, digest_of
from hpcdispatch.journal.records import Blob
from hpcdispatch.tasks import values

#: An outline lies in the journals, so it is at most so large, and a small share of its result.
_MAX_BYTES, _MAX_SHARE = 2**15, 1 / 16
_MAX_MEMBERS, _MAX_DEPTH = 1000, 10
#: The offset, the length and the digest of an array's data.
_Place = tuple[int, int, str]
MISSING = object()


class NotInOutlineError(Exception):
    """The member can be had only from the whole result."""


def members_of(value: Any) -> Mapping[str, Any]:
    """What a column's name may lead to after a dot. A field is not copied."""
    if isinstance(value, Mapping):
        return value if type(value) is dict and _has_names(value) else _by_text(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    is_plain = isinstance(value, type) or hasattr(value, "shape") or not hasattr(value, "__dict__")
    return {} if is_plain else {k: v for k, v in vars(value).items() if not k.startswith("_")}


def _has_names(value: dict[Any, Any]) -> bool:
    return {str}.issuperset(map(type, value))


def _by_text(value: Mapping[Any, Any]) -> dict[str, Any]:
    """Of the keys 1 and "1", the second gets quotes."""
    members = {str.__str__(k) if isinstance(k, str) else str(k): v for k, v in value.items()}
    return members if len(members) == len(value) else {repr(k): v for k, v in value.items()}


def member_at(value: Any, path: str) -> Any:
    """What a path like `fit.errors.0` leads to, or MISSING. A name may itself hold dots."""
    if type(value) is dict and path in value:
        return value[path]
    members = members_of(value)
    for name, rest in splits(path):
        if name in members:
            found = members[name]
        elif _is_item(value, name):
            found = value[int(name)]
        else:
            continue
        if (found := found if rest is None else member_at(found, rest)) is not MISSING:
            return found
    return MISSING


def splits(path: str) -> list[tuple[str, str | None]]:
    """Each first name that the path may have, the longest first, with what would follow it."""
    dots = [place for place, letter in enumerate(path) if letter == "."]
    return [(path, None), *((path[:dot], path[dot + 1 :]) for dot in reversed(dots))]


def _is_item(value: Any, name: str) -> bool:
    is_list = isinstance(value, list | tuple) or (hasattr(value, "flat") and value.ndim)
    is_number = name.removeprefix("-").isdecimal()
    return bool(is_list and is_number and -len(value) <= int(name) < len(value))


def _is_tree(value: object) -> bool:
    """Whether its members come out of a pickle just as they go in."""
    kind = type(value)
    if any(hasattr(kind, hook) for hook in ("__setstate__", "__getnewargs_ex__")) or any(
        getattr(kind, hook, None) is not getattr(object, hook, None)
        for hook in ("__getstate__", "__reduce__", "__reduce_ex__")
    ):
        return kind in (defaultdict, OrderedDict)
    return isinstance(value, dict) or hasattr(value, "_fields") or dataclasses.is_dataclass(value)


class _Outliner:
    def __init__(self, parts: list[Buffer]) -> None:
        arrays = ((offset, len(data), digest_of(data)) for offset, data in pickles.arrays_in(parts))
        self._places = {place[2]: place for place in arrays}
        self._room = min(_MAX_BYTES, _MAX_SHARE * sum(map(len, parts)))

    def tree(self, value: object, depth: int = 0) -> object:
        if type(value) in (float, bool) or (type(value) is int and abs(value) < 2**63):
            return value
        members = members_of(value) if _is_tree(value) and depth < _MAX_DEPTH else {}
        if not 0 < len(members) <= _MAX_MEMBERS:
            return self._leaf(value, may_have_arrays=True) if depth else None
        if leaf := depth and self._leaf(value, may_have_arrays=False):
            return leaf
        if (room := self._room - sum(len(name) + 10 for name in members)) < 0:
            return None
        self._room, found = room, dict.fromkeys(members)
        # Numbers first, since they are what rows are chosen by.
        for name in sorted(members, key=lambda name: not isinstance(members[name], Number)):
            found[name] = self.tree(members[name], depth + 1)
        return found

    def _leaf(self, value: object, *, may_have_arrays: bool) -> tuple[bytes, list[_Place]] | None:
        with suppress(Exception):
            parts = values.dump_with_arrays_apart(value, _LimitedFile(self._room / 2))
            size = len(parts[-1]) + 25 * len(parts)
            if size < self._room and (may_have_arrays or len(parts) == 1):
                places = [self._places[digest_of(data)] for _, data in pickles.arrays_in(parts)]
                self._room -= size
                return bytes(parts[-1]), places
        return None


class _LimitedFile(io.BytesIO):
    """It ends a pickling as soon as that is known to be too large."""

    def __init__(self, limit: float) -> None:
        self._limit = limit

    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise OverflowError
        return super().write(data)


def outline_of(result: object, parts: list[Buffer]) -> bytes | None:
    """`parts` are those of its file."""
    with suppress(Exception):  # A result can do without.
        if not members_of(result):
            return msgspec.msgpack.encode({})
        if _is_tree(result) and (tree := _Outliner(parts).tree(result)):
            return msgspec.msgpack.encode(tree)
    return None


class Outline:
    """An outline that is read back."""

    def __init__(self, outline: bytes, blob: Blob, blobs: Blobs) -> None:
        self._tree: dict[str, Any] = msgspec.msgpack.decode(outline)
        self._blob, self._blobs = blob, blobs

    @property
    def names(self) -> list[str]:
        return list(self._tree)

    def member_at(self, path: str) -> Any:
        return self._find(self._tree, path)

    def _find(self, tree: dict[str, Any], path: str) -> Any:
        for name, rest in splits(path):
            if name not in tree:
                if name.removeprefix("-").isdecimal():  # It may be an index.
                    raise NotInOutlineError
                continue
            if isinstance(node := tree[name], dict) and rest is not None:
                found = self._find(node, rest)
            elif isinstance(node, list):
                arrays = [self._blobs.fetch_part(self._blob, *place) for place in node[1]]
                found = pickle.loads(node[0], buffers=arrays)
                found = found if rest is None else member_at(found, rest)
            elif isinstance(node, int | float):
                found = node if rest is None else MISSING
            else:
                raise NotInOutlineError
            if found is not MISSING:
                return found
        return MISSING
