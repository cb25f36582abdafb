"""Text and tables for a terminal."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from tabulate import tabulate

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    """A task's text must not be able to steer the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def table(columns: Mapping[str, Sequence[Any]], max_cell: int = 80) -> str:
    """Cells are shown as they are: text that looks like a number is not reformatted."""
    cells = [[_cell(value, max_cell) for value in values] for values in columns.values()]
    numeric = (all(v is None or isinstance(v, Real) for v in values) for values in columns.values())
    aligns = ["right" if is_numeric else "left" for is_numeric in numeric]
    return tabulate(
        zip(*cells, strict=True),
        headers=[_cell(name, max_cell) for name in columns],
        disable_numparse=True,
        colalign=aligns if any(cells) else None,
    )


def _cell(value: object, longest: int) -> str:
    text = "" if value is None else " ".join(str(value).split())
    return harmless(text if len(text) <= longest else text[: longest - 3] + "...")
