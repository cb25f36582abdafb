"""What differs under IPython: cells, and rich displays."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from hpcdispatch.client.views.columns import by_column
from hpcdispatch.client.views.templates import render_page

ROWS_SHOWN = 10

_cells_run = 0
_due_after_cell: list[Callable[[], None]] = []


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def is_in_kernel() -> bool:
    return hasattr(_shell(), "kernel")


def cell_number() -> int:
    """A number that changes whenever a cell is run. It is zero outside IPython."""
    if not _cells_run and (shell := _shell()):
        shell.events.register("pre_run_cell", _count_cell)
        shell.events.register("post_run_cell", _end_cell)
        _count_cell()
    return _cells_run


def _count_cell(*_: object) -> None:
    global _cells_run
    _cells_run += 1


def after_cell(callback: Callable[[], None]) -> None:
    """Have it called once, while what it prints still shows under the cell that now runs."""
    if cell_number():
        _due_after_cell.append(callback)


def _end_cell(*_: object) -> None:
    while _due_after_cell:
        _due_after_cell.pop(0)()


def status_html(title: str, status: Mapping[str, Any]) -> str:
    return render_page("status.html", title=title, status=status)


def sweep_html(counts: Mapping[str, int], rows: list[dict[str, Any]]) -> str:
    columns = by_column(rows)
    cells = zip(*columns.values(), strict=True)
    return render_page("sweep.html", counts=counts, names=columns, rows=cells)
