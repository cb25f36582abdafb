"""What a waiting client says on standard error: notices, and how far the work has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from hpcdispatch.client.views import notebook
from hpcdispatch.client.views.bar import Bar
from hpcdispatch.journal.records import Notice
from hpcdispatch.timers import Every

_LINE_PERIOD = 60
_MAX_ROUTINE_AT_ONCE = 5


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # After a hang-up there is no one to tell.
        Bar.write(f"hpcdispatch: {message}", file=sys.stderr)


class Console:
    def __init__(self, progress: bool | None) -> None:
        """By default a terminal or a notebook gets a bar, and anything else a line each minute."""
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

    def show(self, settled: int, total: int, detail: str) -> None:
        if not self._has_bar:
            if not self._is_quiet and settled < total and self._line(time.monotonic()):
                say(f"{settled:,} of {total:,} tasks finished; {detail}.")
            return
        if self._bar is None and settled < total:
            kind = notebook.CellBar if self._in_kernel else Bar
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
