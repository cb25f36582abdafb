"""What a waiting client says on standard error: notices, and how far the work has come."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

from hpcdispatch.client.views import notebook
from hpcdispatch.client.views.templates import render_page
from hpcdispatch.client.views.terminal import open_console, printable
from hpcdispatch.journal.records import Notice
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Status
from hpcdispatch.timers import Every
from hpcdispatch.units import format_duration

_LINE_PERIOD, _BAR_PERIOD = 60, 0.1
_MAX_ROUTINE_AT_ONCE = 5
_BAR_WIDTH = 20
_CLEAR_LINE = "\r\x1b[K"
_writing = threading.RLock()


class TerminalBar:
    """One line that is drawn over itself. The program's own streams and cursor are left alone."""

    #: The line that is on the screen, if any is.
    shown: ClassVar[str] = ""
    is_hidden: ClassVar[bool] = False

    def __init__(self) -> None:
        self._console = open_console(sys.stderr)

    def draw(self, done: int, total: int, words: str) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table

        line = Table.grid(Column(width=_BAR_WIDTH), Column(no_wrap=True), padding=(0, 1))
        line.add_row(ProgressBar(total, done, _BAR_WIDTH, complete_style="green"), words)
        with self._console.capture() as capture:
            self._console.print(line, end="", width=self._console.width - 1)
        with _writing:
            if not TerminalBar.is_hidden:
                TerminalBar.shown = capture.get().rstrip("\n")
                _write(_CLEAR_LINE + TerminalBar.shown)

    def close(self) -> None:
        with _writing:
            TerminalBar.shown = ""
            _write("\n")


class CellBar:
    """A bar for a notebook, with no widget. It stays in its cell, and moves while others run."""

    _handle: Any = None

    def draw(self, done: int, total: int, words: str) -> None:
        from IPython.display import display

        page = render_page("bar.html", done=done, total=total, words=words)
        content = {"text/html": page, "text/plain": words}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = display(content, raw=True, display_id=True)

    def close(self) -> None:
        pass


@contextmanager
def without_bar() -> Iterator[None]:
    """Leave the terminal's last line to another program's prompt."""
    with _writing:
        _write(TerminalBar.shown and _CLEAR_LINE)
        TerminalBar.shown, TerminalBar.is_hidden = "", True
    try:
        yield
    finally:
        TerminalBar.is_hidden = False


def say(message: str) -> None:
    with _writing:
        bar = TerminalBar.shown
        _write(f"{bar and _CLEAR_LINE}hpcdispatch: {printable(message)}\n{bar}")


def _write(text: str) -> None:
    with suppress(OSError, ValueError):  # After a hang-up there is no one to tell.
        print(text, end="", file=sys.stderr, flush=True)


class Console:
    """Shows progress: by default a bar in a terminal or a notebook, and else a line each minute."""

    def __init__(self, progress: bool | None) -> None:
        self._is_quiet = progress is False
        self._in_kernel = notebook.is_in_kernel()
        self._has_bar = (self._in_kernel or sys.stderr.isatty()) if progress is None else progress
        self._bar: TerminalBar | CellBar | None = None
        self._line, self._redraw = Every(_LINE_PERIOD), Every(_BAR_PERIOD)
        self._line(now := time.monotonic())
        self._began = now

    def notify(self, notices: Sequence[Notice]) -> None:
        is_flood = sum(notice.is_routine for notice in notices) > _MAX_ROUTINE_AT_ONCE
        for notice in notices:
            if not (notice.is_routine and (self._is_quiet or is_flood)):
                say(notice.message)

    def show(self, settled: int, total: int, state: RunState) -> None:
        now = time.monotonic()
        if not self._has_bar:
            if not self._is_quiet and settled < total and self._line(now):
                say(f"{settled:,} of {total:,} tasks finished; {_detail(state)}.")
            return
        if self._bar is None and settled < total:
            self._bar, self._began = CellBar() if self._in_kernel else TerminalBar(), now
        if self._bar and (self._redraw(now) or settled == total):
            elapsed = format_duration(round(now - self._began))
            counts = f"{100 * settled // total}% {settled:,}/{total:,} in {elapsed}"
            self._bar.draw(settled, total, f"{counts}, {_detail(state)}")
        if settled == total:
            self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.close()
            self._bar = None


def _detail(state: RunState) -> str:
    jobs = Counter(
        "suspended" if job.is_suspended else job.state.value for job in state.live_jobs()
    )
    words = ["jobs: " + (", ".join(f"{count} {word}" for word, count in jobs.items()) or "none")]
    if failed := state.table.totals[Status.FAILED]:
        words.append(f"{failed:,} failed")
    return "; ".join([*words, "paused"] if state.is_paused else words)
