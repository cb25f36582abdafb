"""Grids of parameters."""

import copy
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from decimal import Decimal, InvalidOperation
from numbers import Integral
from typing import Any, TypeAlias

from hpcdispatch.errors import UsageError

MAX_POINTS = 20_000_000
#: A longer range is never made into a list.
_LONG_AXIS = 100_000

Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]
Point = dict[str, Any]
Axis: TypeAlias = "Collection[Any] | Joined"


def steps(start: float, stop: float, step: float = 1) -> list[float]:
    """Values from `start` to `stop`, both included, stepped in decimal: 0.3, never 0.3000...04.

    They are ints if all three arguments are.
    """
    return list(Range(start, stop, step))


class Range:
    """A range of decimal steps, whose size is known before any value is made."""

    def __init__(self, start: float, stop: float, step: float = 1, width: int = 0) -> None:
        """With a `width`, its values are texts that are padded with zeros."""
        shown = f"The range from {start!r} to {stop!r} in steps of {step!r}"
        try:
            self._first, last, self._stride = (Decimal(str(n)) for n in (start, stop, step))
            self._count = math.floor((last - self._first) / self._stride) + 1
        except (InvalidOperation, ArithmeticError, ValueError):
            problem = "needs three finite numbers, and a step other than 0"
            raise UsageError(f"{shown} {problem}.") from None
        if self._count < 1:
            raise UsageError(f"{shown} is empty. Swap its ends, or change the step's sign.")
        check_size(self._count, shown)
        kind = int if all(isinstance(n, Integral) for n in (start, stop, step)) else float
        self._convert: Callable[[Decimal], Any] = (lambda n: f"{n:0{width}}") if width else kind

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (self._convert(self._first + index * self._stride) for index in range(self._count))


class Joined:
    """Several lists and ranges as one axis."""

    def __init__(self, parts: list[list[Any] | Range]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(*self._parts)


class Points:
    """Each row with each combination of the axes' values, made only as it is read."""

    def __init__(self, rows: Sequence[Point], axes: Mapping[str, Axis] = {}) -> None:
        self._rows, self._count = rows, len(rows) * math.prod(map(len, axes.values()))
        check_size(self._count, "The grid")
        self._axes = [
            (
                name,
                axis if isinstance(axis, range | Joined) and len(axis) > _LONG_AXIS else [*axis],
            )
            for name, axis in axes.items()
        ]

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Point]:
        found: Iterator[Point] = map(dict, self._rows)
        for name, axis in self._axes:
            found = _crossed(found, name, axis)
        return itertools.islice(found, self._count)

    def with_constants(self, constants: Mapping[str, Any]) -> "Points":
        if not constants:
            return self
        swept = itertools.chain(dict(self._axes), *self._rows)
        if name := next(filter(constants.__contains__, swept), None):
            raise UsageError(f"{name!r} is both in the grid and a constant. Drop one of them.")
        points = copy.copy(self)
        points._axes = [*self._axes, *((name, [value]) for name, value in constants.items())]
        return points

    def keep_first(self, count: int) -> None:
        self._count = min(self._count, count)


def _crossed(rows: Iterable[Point], name: str, axis: Axis) -> Iterator[Point]:
    return ({**row, name: value} for row in rows for value in axis)


def points(grid: Grid) -> Points:
    """The keyword arguments of each call. A mapping gives all combinations, the last name
    varying fastest; a value that is no collection is the same in all of them."""
    if isinstance(grid, Points):
        return grid
    if isinstance(grid, Mapping):
        return Points([{}], {name: _axis(name, values) for name, values in grid.items()})
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(grid, pandas.DataFrame):
        return Points(_records(grid))
    rows = []
    for row in grid if isinstance(grid, Iterable) else [grid]:
        if not isinstance(row, Mapping):
            raise UsageError(
                f"A sweep takes a dict of lists, a list of dicts or a DataFrame, but found "
                f"{row!r:.60}. Write it like {{'T': [1, 2]}} or [{{'T': 1}}, {{'T': 2}}]."
            )
        rows.append(row if isinstance(grid, list) and type(row) is dict else dict(row))
    return Points(rows)


def _records(frame: Any) -> list[dict[str, Any]]:
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    for name in frame.columns:
        if not (isinstance(name, str) and name) or list(frame.columns).count(name) > 1:
            raise UsageError(f"The DataFrame's column {name!r} needs a name of its own. Rename it.")
    return list(frame.to_dict("records"))


def _axis(name: str, values: Any) -> Collection[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        return [values]
    axis: Any = (
        values if isinstance(values, Sized) else list(itertools.islice(values, MAX_POINTS + 1))
    )
    if not len(axis):
        raise UsageError(f"The grid has no values for {name!r}. Give it at least one.")
    return sorted(axis, key=repr) if isinstance(values, set | frozenset) else axis


def check_size(count: int, what: str) -> None:
    if count > MAX_POINTS:
        raise UsageError(
            f"{what} has {count:,} points, and the limit is {MAX_POINTS:,}. "
            "Take larger steps, or let each task cover several points."
        )
