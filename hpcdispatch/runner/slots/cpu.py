"""Measuring the CPU time of a slot's tasks, with the processes that they start."""

import math
import resource
import time
from contextlib import suppress

import psutil

from hpcdispatch.processes import has_children

#: Reading the clock costs a tenth of the shortest tasks, so it is read at most this often. A task
#: that is shorter counts as busy throughout.
RESOLUTION = 0.0005
#: Looking through all processes costs too much after a shorter task.
_LIVE_ONES_FROM = 0.5


class CpuClock:
    """It counts children that have ended, and those that stay for the next task, as a pool's do."""

    def __init__(self) -> None:
        self._read_at, self._own = -math.inf, 0.0
        self._of_children = self._of_live_ones = 0.0

    def begin(self, now: float) -> None:
        """`now` is from `perf_counter`, here and below."""
        if now - self._read_at > RESOLUTION:
            self._read_at, self._own = now, time.process_time()

    def take(self, began: float, seconds: float) -> float:
        own = time.process_time() - self._own - (began - self._read_at)
        return max(0.0, own) + self.take_children(may_look=seconds >= _LIVE_ONES_FROM)

    def take_children(self, *, may_look: bool) -> float:
        """Their seconds since the last call."""
        if may_look or self._of_live_ones:
            self._of_live_ones = _live_seconds(self._of_live_ones, may_look)
        ended, earlier = resource.getrusage(resource.RUSAGE_CHILDREN), self._of_children
        self._of_children = ended.ru_utime + ended.ru_stime + self._of_live_ones
        return max(0.0, self._of_children - earlier)


def _live_seconds(last: float, may_look: bool) -> float:
    if not has_children():
        return 0
    if not may_look:
        return last
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds
