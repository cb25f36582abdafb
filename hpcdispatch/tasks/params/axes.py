"""The axes of a grid as they are typed: `T=1.0:3.0:0.1`, `L=16,32`, `id=001:100`."""

import glob
import re
from collections.abc import Callable, Iterable
from typing import Any

from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.grid import Joined, Range
from hpcdispatch.tasks.params.literals import PARAMETER_NAME, read_value

_TIME = re.compile(r"[0-9]{2}:[0-9]{2}:[0-9]{2}")
_PADDED_RANGE = re.compile(r"(0[0-9]{1,20}):([0-9]{1,20})(?::([1-9][0-9]{0,20}))?")


def read_axes(
    texts: Iterable[str], *, verbatim: bool, tell: Callable[[str], None]
) -> dict[str, Joined]:
    """If `verbatim`, an item that would not be written back the same, like 1e3, stays text."""
    axes: dict[str, Joined] = {}
    for text in texts:
        name, _, values = (part.strip() for part in text.partition("="))
        items = [item.strip() for item in _split(values)]
        if not re.fullmatch(PARAMETER_NAME, name) or not all(items):
            raise UsageError(
                f"--grid {text!r} needs a name and values. Write it like L=16,32 or T=1.0:3.0:0.1."
            )
        if name in axes:
            raise UsageError(f"--grid gives {name!r} twice. List all its values in one --grid.")
        if advice := next(filter(None, map(_advice, items)), None):
            tell(f"In --grid {name}, {advice}")
        axes[name] = Joined([_expand(item, verbatim) for item in items])
    return axes


def _split(values: str) -> list[str]:
    """Split at the commas that are not within brackets."""
    items: list[str] = []
    depth = 0
    for part in values.split(","):
        if depth > 0:
            items[-1] += f",{part}"
        else:
            items.append(part)
        depth = max(0, depth + sum(map(part.count, "([{")) - sum(map(part.count, ")]}")))
    return values.split(",") if depth else items


def _advice(item: str) -> str | None:
    """For an item that is one value, though it was likely meant for many."""
    span = re.fullmatch(r"([0-9]{1,9})(?:-|\.\.)([0-9]{1,9})", item.strip("{}"))
    if span and int(span[1]) < int(span[2]):
        return f"{item} is one value. For a range, write {span[1]}:{span[2]}."
    if "*" in item and (re.search(r"[./]", item) or next(glob.iglob(item), None)):  # noqa: PTH207
        pattern = item.replace("*", "{name}", 1)
        return f"{item} is one value. For a task for each file, use --files '{pattern}'."
    return None


def _expand(item: str, verbatim: bool) -> list[Any] | Range:
    padded = None if _TIME.fullmatch(item) else _PADDED_RANGE.fullmatch(item)
    if padded and int(padded[1]) <= int(padded[2]):
        return Range(int(padded[1]), int(padded[2]), int(padded[3] or 1), width=len(padded[1]))
    parts = [read_value(part.strip()) for part in item.split(":")]
    numbers = [part for part in parts if type(part) in (int, float)]
    if len(parts) in (2, 3) and numbers == parts:
        return Range(*numbers)
    if (
        len(parts) > 1
        and re.fullmatch(r"[-+.0-9 ]*(:[-+.0-9a-zA-Z ]*)+", item)
        and (numbers or re.fullmatch(r"0[0-9]{2,}:[0-9]+(:[0-9]+)?", item))
    ):
        raise UsageError(f"{item!r} is not a range. Write start:end:step, like 1.0:3.0:0.1.")
    value = read_value(item)
    return [item if verbatim and str(value) != item else value]
