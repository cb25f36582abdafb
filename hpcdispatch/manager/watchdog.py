"""Ending a manager that is stuck, so that another takes over. Its log gets each thread's stack."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
from types import FrameType

from hpcdispatch.units import format_duration

#: However short `takeover_after` is, an engine may take this long over one call.
_MIN_WAIT = 30
#: After a longer gap between beats the whole process was held up, as by its file system.
_LONGEST_GAP = 4


class Watchdog:
    """Python gets stuck in two ways when it is out of memory, and neither ends the process.

    It may spin and let no thread run, which stops the heartbeat. Or the main thread may wait for
    one that has died, even in `Thread.start`, while the heartbeat goes on. A slow call to the file
    system is neither: that is waited out, since another manager would do no better.
    """

    def __init__(self) -> None:
        self._main_thread = threading.get_ident()
        self._wait: FrameType | None = None
        self._waited, self._checked_at = 0.0, time.monotonic()
        faulthandler.register(signal.SIGPROF, file=2, chain=True)

    def check(self, takeover_after: float) -> None:
        """To be called with each heartbeat."""
        # The kernel's timer of CPU time works while the interpreter does not.
        signal.setitimer(signal.ITIMER_PROF, min(takeover_after, 2**31 - 1))
        wait, now = _wait_of(self._main_thread), time.monotonic()
        gap = min(now - self._checked_at, _LONGEST_GAP)
        self._waited = self._waited + gap if wait and wait is self._wait else 0
        self._wait, self._checked_at = wait, now
        if self._waited > (limit := max(takeover_after, _MIN_WAIT)):
            try:
                faulthandler.dump_traceback()
                why = f"it has waited {format_duration(limit)} for one of its threads"
                print(f"The manager ends itself, since {why}.", file=sys.stderr, flush=True)
            finally:
                os._exit(1)


def _wait_of(thread: int) -> FrameType | None:
    """The call in which a thread waits for another, if it does."""
    gc.disable()  # Python 3.11 can deadlock if it collects garbage within the next call.
    try:
        frame = sys._current_frames()[thread]
    finally:
        gc.enable()
    return frame if frame.f_globals is vars(threading) else None
