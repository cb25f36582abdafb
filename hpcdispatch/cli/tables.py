"""Tables for a terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from tabulate import tabulate

_MAX_CELL = 80


def table(columns: Mapping[str, Sequence[Any]]) -> str:
    """Cells are shown as they are: text that looks like a number is not reformatted."""
    cells = {_cell(name): [_cell(value) for value in values] for name, values in columns.items()}
    numeric = (all(v is None or isinstance(v, Real) for v in values) for values in columns.values())
    aligns = ["right" if is_numeric else "left" for is_numeric in numeric]
    return tabulate(
        cells,
        headers="keys",
        disable_numparse=True,
        colalign=aligns if any(cells.values()) else None,
    )


def _cell(value: object) -> str:
    text = "" if value is None else " ".join(str(value).split())
    text = text if len(text) <= _MAX_CELL else text[: _MAX_CELL - 3] + "..."
    # A task's text must not be able to steer the terminal.
    return text if text.isprintable() else ascii(text)[1:-1]
