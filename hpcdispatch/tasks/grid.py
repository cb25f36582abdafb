"""Grids of parameters."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from numbers import Integral
from typing import Any

from hpcdispatch.errors import UsageError

MAX_POINTS = 20_000_000

Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]

_WORDS = {"True": True, "true": True, "False": False, "false": False, "None": None}
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]*)")
_FLOAT = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def steps(start: float, stop: float, step: float = 1) -> list[float]:
    """Values from `start` to `stop`, both included, stepped in decimal: 0.3, never 0.3000...04.

    They are ints if all three arguments are.
    """
    shown = f"The range from {start!r} to {stop!r} in steps of {step!r}"
    try:
        first, last, stride = (Decimal(str(number)) for number in (start, stop, step))
        count = math.floor((last - first) / stride) + 1
    except (InvalidOperation, ArithmeticError, ValueError):
        raise UsageError(f"{shown} needs three finite numbers, and a step other than 0.") from None
    if count < 1:
        raise UsageError(f"{shown} is empty. Swap its ends, or change the step's sign.")
    _check_size(count, shown)
    kind = int if all(isinstance(number, Integral) for number in (start, stop, step)) else float
    return [kind(first + index * stride) for index in range(count)]


def points(grid: Grid) -> list[dict[str, Any]]:
    """The keyword arguments of each call. A mapping gives all combinations, the last name
    varying fastest; a value that is no collection is the same in all of them."""
    if isinstance(grid, Mapping):
        axes = [_axis(name, values) for name, values in grid.items()]
        _check_size(math.prod(map(len, axes)), "The grid")
        return [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]
    rows = list(grid) if isinstance(grid, Iterable) else [grid]
    for row in rows:
        if not isinstance(row, Mapping):
            raise UsageError(
                f"A sweep takes a dict of lists or a list of dicts, but found {row!r:.60}. "
                "Write it like {'T': [1, 2]} or [{'T': 1}, {'T': 2}]."
            )
    return [dict(row) for row in rows]


def _axis(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        return [values]
    axis = list(itertools.islice(values, MAX_POINTS + 1))
    if not axis:
        raise UsageError(f"The grid has no values for {name!r}. Give it at least one.")
    return sorted(axis, key=repr) if isinstance(values, set | frozenset) else axis


def _check_size(count: int, what: str) -> None:
    if count > MAX_POINTS:
        raise UsageError(
            f"{what} has {count:,} points, and the limit is {MAX_POINTS:,}. "
            "Take larger steps, or let each task cover several points."
        )


def parse_grid(axes: Iterable[str]) -> dict[str, list[Any]]:
    """A grid from texts like `T=1.0:3.0:0.1` and `L=16,32`."""
    grid = {}
    for axis in axes:
        name, _, values = (part.strip() for part in axis.partition("="))
        items = [item.strip() for item in values.split(",")]
        if not name.isidentifier() or not all(items):
            raise UsageError(
                f"--grid {axis!r} needs a name and values. Write it like L=16,32 or T=1.0:3.0:0.1."
            )
        if name in grid:
            raise UsageError(f"--grid gives {name!r} twice. List all its values in one --grid.")
        grid[name] = [value for item in items for value in _expand(item)]
    return grid


def _expand(item: str) -> Iterator[Any]:
    parts = [_read_value(part.strip()) for part in item.split(":")]
    numbers = [part for part in parts if type(part) in (int, float)]
    if len(parts) in (2, 3) and numbers == parts:
        yield from steps(*numbers)
    elif len(parts) > 1 and re.fullmatch(r"[-+.0-9 ]*(:[-+.0-9a-zA-Z ]*)+", item) and numbers:
        raise UsageError(f"{item!r} is not a range. Write start:end:step, like 1.0:3.0:0.1.")
    else:
        yield _read_value(item)


def _read_value(text: str) -> Any:
    """A number if it is written as one. 007 stays text, since it is likely an id."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
