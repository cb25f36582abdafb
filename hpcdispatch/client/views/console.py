"""What a waiting client says on standard error: notices, and how far the work has come."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from hpcdispatch.client.views import notebook
from hpcdispatch.client.views.report import render_page
from hpcdispatch.journal.records import Notice
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Status
from hpcdispatch.timers import Every

_LINE_PERIOD = 60
_MAX_ROUTINE_AT_ONCE = 5


class Bar(tqdm):  # type: ignore[type-arg]
    """A progress bar with a lock of its own. tqdm's would fix multiprocessing's start method."""


Bar.set_lock(threading.RLock())


class CellBar(Bar):
    """A bar for a notebook, with no widget. It stays in its cell, and moves while others run."""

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
        """Do nothing, since messages go to another output."""


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # After a hang-up there is no one to tell.
        Bar.write(f"hpcdispatch: {message}", file=sys.stderr)


class Console:
    """Shows progress: by default a bar in a terminal or a notebook, and else a line each minute."""

    def __init__(self, progress: bool | None) -> None:
        self._is_quiet = progress is False
        self._in_kernel = notebook.is_in_kernel()
        self._has_bar = (self._in_kernel or sys.stderr.isatty()) if progress is None else progress
        self._bar: Bar | None = None
        self._line = Every(_LINE_PERIOD)
        self._line(time.monotonic())

    def notify(self, notices: Sequence[Notice]) -> None:
        is_flood = sum(notice.is_routine for notice in notices) > _MAX_ROUTINE_AT_ONCE
        for notice in notices:
            if not (notice.is_routine and (self._is_quiet or is_flood)):
                say(notice.message)

    def show(self, settled: int, total: int, state: RunState) -> None:
        live = state.live_jobs()
        jobs = Counter("suspended" if job.is_suspended else job.state.value for job in live)
        failed = state.table.totals[Status.FAILED]
        detail = ", ".join(f"{count} {word}" for word, count in jobs.items()) or "none"
        detail = f"jobs: {detail}" + (f"; {failed:,} failed" if failed else "")
        if not self._has_bar:
            if not self._is_quiet and settled < total and self._line(time.monotonic()):
                say(f"{settled:,} of {total:,} tasks finished; {detail}.")
            return
        if self._bar is None and settled < total:
            kind = CellBar if self._in_kernel else Bar
            self._bar = kind(
                total=total, initial=settled, unit="task", dynamic_ncols=True, miniters=0
            )
        if self._bar is not None:
            self._bar.total = total
            self._bar.set_postfix_str(detail, refresh=False)
            self._bar.update(settled - self._bar.n)
            if settled == total:
                self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
