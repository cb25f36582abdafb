"""Noticing that the user's code has kept a value from one task for the next."""

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from hpcdispatch.tasks.code.marks import all_members, marks_of, with_members
from hpcdispatch.tasks.code.modules import is_own
from hpcdispatch.tasks.values import CACHED_FUNCTION


class CachedValues:
    """Watches the user's globals for changes. It holds no reference, so a task can free them."""

    def __init__(self, script: list[dict[str, Any]]) -> None:
        #: The code of the functions under `functools.cache`.
        self.cached: set[CodeType] = set()
        level: list[Any] = [vars(each) for name, each in [*sys.modules.items()] if is_own(name)]
        level += script
        self._namespaces: dict[int, Any] = {}
        for _ in range(3):
            self._namespaces |= {id(each): each for each in level}
            level = [inner for each in level for inner in self._namespaces_in(each)]
        self._before = self._marks()

    def _namespaces_in(self, namespace: Any) -> Iterator[Any]:
        """The namespaces of its classes and functions."""
        for value in all_members(namespace):
            value = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(value) is CACHED_FUNCTION and isinstance(value.__wrapped__, FunctionType):
                self.cached.add(value.__wrapped__.__code__)
            elif type(value) is FunctionType and is_own(value.__module__):
                held = value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())
                yield from (vars(value), *filter(None, held))
            elif issubclass(type(value), type) and is_own(value.__module__):
                yield vars(value)

    def _marks(self) -> list[Any]:
        values = [value for each in self._namespaces.values() for value in all_members(each)]
        return marks_of(with_members(values))

    def have_changed(self) -> bool:
        before, now = self._before, self._marks()
        self._before = now
        return now != before and (len(now) != len(before) or any(map(_differs, before, now)))


def _differs(old: float, new: float) -> bool:
    is_counter = type(old) is int and old > 0 and new == old + 1
    return not (old is new or old == new or is_counter)
