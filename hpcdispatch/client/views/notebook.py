"""What differs under IPython: cells, a progress bar that needs no widgets, and rich displays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from hpcdispatch.client.views.bar import Bar
from hpcdispatch.client.views.columns import Columns
from hpcdispatch.client.views.pages import render_page

ROWS_SHOWN = 10

_cells_run = 0
_due_after_cell: list[Callable[[], None]] = []


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def is_in_kernel() -> bool:
    return hasattr(_shell(), "kernel")


def cell_number() -> int:
    """It changes whenever a cell is run, and is zero outside IPython."""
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


class CellBar(Bar):
    """It stays in the cell where it first appeared, and goes on moving while others run."""

    _handle: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        from IPython.display import display

        words = self.format_meter(**{**self.format_dict, "ncols": 0})
        page = render_page("bar.html", done=self.n, total=self.total, words=words)
        content = {"text/html": page, "text/plain": words}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = display(content, raw=True, display_id=True)

    def clear(self, nolock: bool = False) -> None:
        """Messages go to another output, so there is no need to make way for them."""


def status_html(title: str, status: Mapping[str, Any]) -> str:
    return render_page("status.html", title=title, status=status)


def sweep_html(counts: Mapping[str, int], rows: list[dict[str, Any]]) -> str:
    columns = Columns(rows)
    return render_page(
        "sweep.html", counts=counts, names=columns.types, rows=map(columns.cells, rows)
    )
