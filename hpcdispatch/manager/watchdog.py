"""Ending a manager that is stuck, so that another takes over. Its log gets each thread's stack."""

import faulthandler
import signal
import sys
import threading
import time

from hpcdispatch.units import format_duration

#: However short `takeover_after` is, an engine may take this long over one call.
_MIN_BLOCKED_SECONDS = 30
#: After a longer gap between beats the whole process was held up, as by its file system.
_LONGEST_GAP = 4


class Watchdog:
    """Python gets stuck in two ways when it is out of memory, and neither ends the process.

    It may spin and let no thread run, which stops the heartbeat. Or the main thread may block, as
    `Thread.start` does if the new thread dies at once, while the heartbeat goes on.
    """

    def __init__(self) -> None:
        self._clock = time.CLOCK_PROCESS_CPUTIME_ID
        if sys.platform == "linux":  # Only there can a thread read another's CPU time.
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._cpu_time, self._blocked_for, self._checked_at = 0, 0.0, time.monotonic()
        faulthandler.register(signal.SIGPROF, file=2, chain=True)

    def check(self, takeover_after: float) -> None:
        """To be called with each heartbeat."""
        # The kernel's timer of CPU time works while the interpreter does not.
        signal.setitimer(signal.ITIMER_PROF, min(takeover_after, 2**31 - 1))
        cpu_time, now = time.clock_gettime_ns(self._clock), time.monotonic()
        gap = min(now - self._checked_at, _LONGEST_GAP)
        self._blocked_for = self._blocked_for + gap if cpu_time == self._cpu_time else 0
        self._cpu_time, self._checked_at = cpu_time, now
        if self._blocked_for > (limit := max(takeover_after, _MIN_BLOCKED_SECONDS)):
            try:
                print(f"The manager has been blocked for {format_duration(limit)}.", flush=True)
            finally:
                signal.raise_signal(signal.SIGPROF)
