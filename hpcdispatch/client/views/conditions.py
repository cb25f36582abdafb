"""Conditions on a row's cells, as `--where` and `--task` take them: `loss<0.1 and L=16,32`."""

import itertools
import operator
import re
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any

from hpcdispatch.errors import UsageError, UsageTypeError, suggest
from hpcdispatch.journal.summary import COUNTED
from hpcdispatch.tasks.outline import MISSING
from hpcdispatch.tasks.params.literals import read_value

Where = str | Mapping[str, object] | Iterable[str] | None
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SIGN = re.compile("[<>=!]=|[<>=]")
_QUOTED = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)')""")
_JOINT = re.compile(r"(,|(?<=\s)(?:and|or)(?=\s))")
_NAME = re.compile(r"""[^,'"()&|!]+""")


class Condition:
    """A column, a sign and some values, of which any may be equalled."""

    def __init__(
        self, column: str, sign: str, values: list[Any], typed: Iterable[str] = ()
    ) -> None:
        """A cell that is shown as one of `typed` is equal too."""
        self.column, self._sign, self._values, self._typed = column, sign, values, {*typed}
        self._has_nan = any(isinstance(each, float) and each != each for each in values)
        self._kinds: set[type] = set()

    def check_status(self) -> None:
        for word in self._values if self.column == "status" and self._typed else ():
            if word not in COUNTED:
                raise UsageError(f"There is no status {word!r}. {suggest(str(word), COUNTED)}")

    def __str__(self) -> str:
        return f"{self.column}{self._sign}{','.join(map(repr, self._values)):.60}"

    def test(self, cells: list[Any]) -> list[bool]:
        """An empty cell meets only `=None`, and a MISSING one nothing."""
        self._kinds.update(map(type, cells))
        try:
            if order := _ORDERS.get(self._sign):
                [value] = self._values
                return [c is not None and c is not MISSING and bool(order(c, value)) for c in cells]
            if self._sign == "!=":
                return [c is not None and c is not MISSING and not self._equals(c) for c in cells]
            return [cell is not MISSING and self._equals(cell) for cell in cells]
        except (TypeError, ValueError, RuntimeError):
            raise self._mismatch() from None

    def _equals(self, cell: Any) -> bool:
        if cell in self._values or (self._has_nan and bool(cell != cell)):
            return True
        return bool(self._typed) and type(cell) not in (int, float) and f"{cell}" in self._typed

    def check_kinds(self) -> None:
        """Once the cells are tested: text for a column that has only numbers is a typo."""
        kinds = self._kinds - {type(None), type(MISSING)}
        has_text = any(isinstance(each, str) for each in self._values)
        if has_text and kinds and all(issubclass(kind, Number) for kind in kinds):
            raise self._mismatch()

    def _mismatch(self) -> UsageError:
        kinds = sorted(kind.__name__ for kind in self._kinds - {type(None), type(MISSING)})
        return UsageError(
            f"{self} cannot be tested, since that column holds {' and '.join(kinds)}. Compare a "
            "number with numbers, and text with text. For several values, write NAME=3,4,5, and "
            "for a list's first item NAME.0."
        )


#: A row passes if it meets all the conditions of any one list.
Alternatives = list[list[Condition]]


def read_conditions(text: str) -> Alternatives | None:
    """A value reaches to the joint before the next sign, so it may hold spaces and commas."""
    alternatives: Alternatives = [[]]
    sign = _SIGN.search(text)
    name = text[: sign.start()] if sign else ""
    while sign and _NAME.fullmatch(name := name.strip()):
        quoted = _QUOTED.match(text, sign.end())
        following = _SIGN.search(text, start := (quoted or sign).end())
        parts = _JOINT.split(text[start : following.start() if following else None])
        if following and len(parts) < 3:
            return None
        *value, joint, next_name = parts if following else [*parts, "", ""]
        if not (condition := _condition(name, sign[0], quoted, value)):
            return None
        alternatives[-1].append(condition)
        if not following:
            return alternatives
        alternatives += [[]] if joint == "or" else []
        name, sign = next_name, following
    return None


def _condition(
    name: str, sign: str, quoted: re.Match[str] | None, bare: list[str]
) -> Condition | None:
    """`bare` is what follows any quotes: items, with the joints between them."""
    whole, items = "".join(bare).strip(), [item.strip() for item in bare[::2]]
    if quoted:
        return None if whole else Condition(name, sign, [quoted[1] or quoted[2] or ""])
    is_list = len(items) > 1
    if not all(items) or {*bare[1::2]} - {","} or (is_list and sign in _ORDERS):
        return None
    return Condition(name, sign, list(map(read_value, items)), [whole, *items])


def equal_to(values: Mapping[str, object]) -> Alternatives:
    """A list stands for itself, or for any of its items."""
    return [
        [
            Condition(str(name), "=", [value, *value] if isinstance(value, list) else [value])
            for name, value in values.items()
        ]
    ]


def read_where(where: Where) -> list[Alternatives]:
    """All of which a row must pass."""
    if isinstance(where, Mapping):
        return [equal_to(where)]
    is_many = isinstance(where, Iterable) and not isinstance(where, str)
    return [] if where is None else list(map(_read_one, where if is_many else [where]))


def _read_one(text: object) -> Alternatives:
    if not isinstance(text, str):
        raise UsageTypeError(f"where takes text like 'loss<0.1', or a dict, and not {text!r:.60}.")
    if not (found := read_conditions(text)):
        raise UsageError(
            f"{text!r:.200} is not a condition. Write a column, one of = != < <= > >=, and a "
            "value, and join several with `and` or `or`, all in quotes: 'loss<0.1 and L=16,32'."
        )
    for condition in itertools.chain(*found):
        condition.check_status()
    return found


def passing(alternatives: Alternatives, cells: Mapping[str, list[Any]], rows: int) -> list[bool]:
    passes = [False] * rows
    for conditions in alternatives:
        meets = [True] * rows
        for each in conditions:
            meets = list(map(operator.and_, meets, each.test(cells[each.column])))
        passes = list(map(operator.or_, passes, meets))
    return passes


def check_kinds(alternatives: Alternatives) -> None:
    for conditions in alternatives:
        for each in conditions:
            each.check_kinds()


def columns_in(alternatives: Alternatives) -> list[str]:
    return [each.column for conditions in alternatives for each in conditions]
