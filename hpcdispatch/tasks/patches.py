"""How a value differs from another process's, as changes that can be made in place.

In place, since `CFG["n"] = 5` must show wherever CFG was imported, and leave `CFG["device"]` alone.
"""

from __future__ import annotations

import argparse
import enum
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from hpcdispatch.tasks.code.contents import ContentEncoder
from hpcdispatch.tasks.code.modules import is_users_code

#: A larger container is compared, and sent, as a whole.
_MAX_PARTS = 1000
_MAX_DEPTH = 20
_PLAIN_KEYS = (str, int, bool, float, type(None))
#: What Python itself keeps in a class.
BOOKKEEPING = re.compile(r"__\w+__|_abc_impl|_value2member_map_")


class Attribute(NamedTuple):
    """A step in a path. Any other is a key or an index."""

    name: str


class Deleted:
    """A patch's value for what is there no longer."""


class Members:
    """A last step that stands for all of a list, which is refilled in its place."""


class Patch(NamedTuple):
    path: tuple[Any, ...]
    value: Any


class Outline(NamedTuple):
    """A digest of a value or, if it has parts, of what it is beside those."""

    kind: str
    digest: bytes | None
    parts: dict[Any, Outline] | None = None


class Outliner:
    """Makes outlines of values, and the patches between them."""

    def __init__(self) -> None:
        self._encoder = ContentEncoder()
        self._known: dict[int, tuple[object, Outline]] = {}

    def outline(self, value: object, depth: int = 0) -> Outline:
        if id(value) not in self._known:
            kind = type(value).__name__
            parts = _parts_of(value) if depth < _MAX_DEPTH else None
            if parts is None:
                return Outline(kind, self._digest(value))
            name, code = getattr(value, "__qualname__", ""), getattr(value, "__code__", None)
            shell = type(value), name, code
            self._known[id(value)] = value, Outline(kind, own := self._digest(shell))
            inner = {step: self.outline(part, depth + 1) for step, part in parts.items()}
            self._known[id(value)] = value, Outline(kind, own, inner)
        return self._known[id(value)][1]

    def _digest(self, value: object) -> bytes | None:
        with suppress(RecursionError):
            return self._encoder.digest(value)
        self._encoder = ContentEncoder()
        return None

    def patches(self, path: tuple[Any, ...], value: object, theirs: Outline | None) -> list[Patch]:
        """What turns their value into this one."""
        found = self._patches(path, value, self.outline(value), theirs, set())
        return [Patch(path, value)] if found is None else found

    def _patches(
        self,
        path: tuple[Any, ...],
        value: object,
        ours: Outline,
        theirs: Outline | None,
        seen: set[tuple[int, int]],
    ) -> list[Patch] | None:
        """The patches within the value, or None if it must be replaced."""
        if theirs is None or ours.digest is None or ours[:2] != theirs[:2]:
            return None
        if ours.parts is None or theirs.parts is None or (id(ours), id(theirs)) in seen:
            return []
        kept = [step for step in theirs.parts if step in ours.parts]
        is_in_order = kept == [*ours.parts][: len(kept)] or isinstance(value, type)
        is_resized = isinstance(value, list | tuple) and len(ours.parts) != len(theirs.parts)
        if type(value) is list and (is_resized or _is_rearranged(ours.parts, theirs.parts)):
            return [Patch((*path, Members), [*value])]
        if is_resized or not is_in_order:
            return None
        found = [Patch((*path, step), Deleted) for step in theirs.parts if step not in ours.parts]
        for step, part in (_parts_of(value) or {}).items():
            inner = self._patches(
                (*path, step), part, ours.parts[step], theirs.parts.get(step), seen
            )
            if inner is None and (isinstance(value, tuple) or step == Attribute("__closure__")):
                return None
            found += [Patch((*path, step), part)] if inner is None else inner
        seen.add((id(ours), id(theirs)))
        return found


def _is_rearranged(ours: dict[Any, Outline], theirs: dict[Any, Outline]) -> bool:
    """Whether to replace a list whole. A slot's import may give a third order, as of a set."""
    if any(ours[place][:2] != theirs[place][:2] for place in ours):
        return True
    return ours != theirs and sorted(map(repr, ours.values())) == sorted(map(repr, theirs.values()))


def kind_at(outline: Outline | None, steps: Iterable[Any]) -> str | None:
    for step in steps:
        outline = outline if step is Members else outline and (outline.parts or {}).get(step)
    return outline and outline.kind


def follow(root: Any, steps: Iterable[Any]) -> Any:
    for step in steps:
        root = getattr(root, step.name) if isinstance(step, Attribute) else root[step]
    return root


def _parts_of(value: Any) -> dict[Any, Any] | None:
    kind = type(value)
    if kind in (list, tuple) and len(value) <= _MAX_PARTS:
        return dict(enumerate(value))
    if kind is dict and len(value) <= _MAX_PARTS:
        return dict(value) if all(type(key) in _PLAIN_KEYS for key in value) else None
    if kind is CellType:
        with suppress(ValueError):  # The variable has no value yet.
            return {Attribute("cell_contents"): value.cell_contents}
        return {}
    if kind is FunctionType and is_users_code(value):
        names = "__dict__", "__defaults__", "__kwdefaults__", "__closure__"
        return {Attribute(name): getattr(value, name) for name in names}
    if isinstance(value, type) and is_users_code(value) and not issubclass(value, enum.Enum):
        return {
            Attribute(name): member
            for name, member in vars(value).items()
            if not BOOKKEEPING.fullmatch(name)
            or (isinstance(member, FunctionType) and "annotate" not in name)
        }
    is_all_in_its_dict = kind in (SimpleNamespace, argparse.Namespace, threading.local) or (
        kind is not object
        and all(is_users_code(base) and "__slots__" not in vars(base) for base in kind.__mro__[:-1])
    )
    return {Attribute("__dict__"): vars(value)} if is_all_in_its_dict else None


def apply_patch(root: Any, patch: Patch) -> None:
    *way, last = patch.path
    root = follow(root, way)
    if not isinstance(last, Attribute):
        root[slice(None) if last is Members else last] = patch.value
        if patch.value is Deleted:
            del root[last]
    elif patch.value is Deleted:
        with suppress(AttributeError):
            delattr(root, last.name)
    elif last.name == "__dict__":
        vars(root).clear()
        vars(root).update(patch.value)
    else:
        setattr(root, last.name, patch.value)


def spell(path: tuple[Any, ...]) -> str:
    """The path as one would write it after a module's name."""
    steps = (step for step in path if step is not Members)
    text = "".join(f".{s.name}" if isinstance(s, Attribute) else f"[{s!r}]" for s in steps)
    return re.sub(r"\.__dict__\['(\w+)'\]", r".\1", text)
