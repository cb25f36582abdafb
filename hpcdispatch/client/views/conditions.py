"""Conditions on a row's cells, as `--where` and `--task` take them: `loss<0.1 and L=16`."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from hpcdispatch.errors import UsageError, UsageTypeError
from hpcdispatch.tasks.params.literals import read_value

Where = str | Mapping[str, object] | Iterable[str] | None
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NAME, _SIGN = r"""[^\s<>=!,'"()&|]+(?: [^\s<>=!,'"()&|]+)*?""", "[<>=!]=|[<>=]"
#: A value ends only where another condition begins, so it may hold commas and spaces.
_CONDITION = re.compile(
    rf"""\s*(?P<name>{_NAME})\s*(?P<sign>{_SIGN})\s*(?:"(?P<quoted>[^"]*)"|'(?P<single>[^']*)'"""
    rf"""|(?P<bare>[^<>=!'"](?:[^<>=]*?[^<>=!])??))"""
    rf"""\s*(?:$|(?P<joint>,|(?<=\s)(?:and|or)\s)(?=\s*{_NAME}\s*(?:{_SIGN})))"""
)


class Condition:
    """A column, a sign and a value. A missing cell meets only `=None`."""

    def __init__(self, column: str, sign: str, value: Any, text: str | None = None) -> None:
        """`text` is the value as it was typed, which also equals any cell that is shown so."""
        self.column, self._sign, self._value, self._text = column, sign, value, text

    def test(self, cells: list[Any]) -> list[bool]:
        try:
            return [bool(self._test(cell)) for cell in cells]
        except (TypeError, ValueError, RuntimeError):
            kinds = sorted({type(cell).__name__ for cell in cells} - {"NoneType"})
            raise UsageError(
                f"{self.column}{self._sign}{self._value!r:.60} cannot be tested, since that column "
                f"holds {' and '.join(kinds)}. Compare like with like, or name one member, as in "
                f"{self.column}.0 or {self.column}.mean."
            ) from None

    @cached_property
    def _test(self) -> Callable[[Any], object]:
        value, text = self._value, self._text

        def is_equal(cell: Any) -> object:
            if type(cell) in (int, float):
                return cell == value or (cell != cell and value != value)
            return bool(cell == value) or (
                text is not None and cell is not None and f"{cell}" == text
            )

        if order := _ORDERS.get(self._sign):
            return lambda cell: cell is not None and order(cell, value)
        if self._sign == "!=":
            return lambda cell: cell is not None and not is_equal(cell)
        return is_equal


#: A row passes if it meets all the conditions of any one list.
Alternatives = list[list[Condition]]


def read_conditions(text: str) -> Alternatives | None:
    alternatives: Alternatives = [[]]
    place = 0
    while found := _CONDITION.match(text, place):
        bare = found["bare"] and found["bare"].strip()
        value = read_value(bare) if bare else found["quoted"] or found["single"] or ""
        alternatives[-1].append(Condition(found["name"], found["sign"], value, bare))
        if not found["joint"]:
            return alternatives
        alternatives += [[]] if found["joint"].strip() == "or" else []
        place = found.end()
    return None


def equal_to(values: Mapping[str, object]) -> Alternatives:
    return [[Condition(str(name), "=", value) for name, value in values.items()]]


def read_where(where: Where) -> list[Alternatives]:
    """All of which a row must pass."""
    if isinstance(where, Mapping):
        return [equal_to(where)]
    texts = [where] if isinstance(where, str) or callable(where) else where or ()
    return list(map(_read_one, texts))


def _read_one(text: object) -> Alternatives:
    if not isinstance(text, str):
        raise UsageTypeError(f"where takes text like 'loss<0.1', or a dict, and not {text!r:.60}.")
    if not (found := read_conditions(text)):
        raise UsageError(
            f"{text!r} is no condition. Write a column, one of = != < <= > >=, and a value, and "
            "join several with `and` or `or`, all in quotes: 'loss<0.1 and L=16'."
        )
    return found


def passing(alternatives: Alternatives, cells: Mapping[str, list[Any]], rows: int) -> list[bool]:
    passes = [False] * rows
    for conditions in alternatives:
        meets = [True] * rows
        for each in conditions:
            meets = list(map(operator.and_, meets, each.test(cells[each.column])))
        passes = list(map(operator.or_, passes, meets))
    return passes


def columns_in(alternatives: Alternatives) -> list[str]:
    return [each.column for conditions in alternatives for each in conditions]
