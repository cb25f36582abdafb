"""Tables: as wide as they are into a pipe or a file, and fitted to the window in a terminal."""

import io
import shutil
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from hpcdispatch.client.views.terminal import open_console, printable, rounded

_GAP = 2
#: Text is cut to no less than this. A number is cut only if it takes half a line.
_NARROWEST = 10

Columns = Mapping[str, Sequence[Any]]


def plain_table(columns: Columns, max_cell: int = 80) -> str:
    """Text that looks like a number is not reformatted."""
    lines = []
    for name, values in columns.items():
        title, *cells = (_cell(value, max_cell) for value in (name, *values))
        width = max([_width(title) + _GAP, *map(_width, cells)])
        pad = str.rjust if values and _is_numeric(values) else str.ljust
        texts = title, "-" * width, *cells
        lines.append([pad(text, width + len(text) - _width(text)) for text in texts])
    return "\n".join((" " * _GAP).join(line).rstrip() for line in zip(*lines, strict=True))


def fitted_table(columns: Columns, first: Sequence[str] = ()) -> tuple[str, list[str]]:
    """The table, and the columns that are left out of it. Long text is cut, and then columns go
    from the end, those that are in `first` only after all others."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    room = shutil.get_terminal_size().columns + _GAP
    cells = {
        name: [_cell(rounded(v), room) for v in (name, *values)] for name, values in columns.items()
    }
    widths = {name: max(map(_width, texts)) for name, texts in cells.items()}
    least = {name: min(widths[name], _narrowest(name, columns[name], room)) for name in columns}
    spare = [name for name in dict.fromkeys([*first, *columns]) if name in columns][1:]
    while spare and sum(least.values()) + _GAP * len(least) > room:
        del least[spare[-1]], widths[spare.pop()]
    while sum(widths.values()) + _GAP * len(widths) > room:
        if not (wide := [name for name in widths if widths[name] > least[name]]):
            break
        widths[max(wide, key=widths.__getitem__)] -= 1
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name, width in widths.items():
        side: Any = "right" if _is_numeric(columns[name]) else "left"
        table.add_column(Text(cells[name][0]), width=width, no_wrap=True, justify=side)
    for row in zip(*(cells[name][1:] for name in widths), strict=True):
        table.add_row(*map(Text, row))
    open_console(file := io.StringIO()).print(table, width=room)
    lines = (line.rstrip() for line in file.getvalue().splitlines())
    return "\n".join(lines), [name for name in columns if name not in widths]


def _narrowest(name: str, values: Sequence[Any], room: int) -> int:
    return max(room // 2 if _is_numeric(values) else _NARROWEST, _width(name))


def _is_numeric(values: Sequence[Any]) -> bool:
    return all(value is None or isinstance(value, Real) for value in values)


def _cell(value: object, longest: int) -> str:
    text = "" if value is None else " ".join(str(value).split())
    return printable(text if len(text) <= longest else text[: longest - 3] + "...")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
