"""Measuring the CPU time of the processes that a slot's tasks start."""

import os
import resource
from contextlib import suppress

import psutil

#: Looking through all processes costs too much after a shorter task.
_LIVE_ONES_FROM = 0.5


class ChildrenClock:
    """Counts those that have ended, and those that stay for the next task, as a pool's do."""

    def __init__(self) -> None:
        self._taken = self._of_live_ones = 0.0

    def take(self, task_seconds: float) -> float:
        """The seconds since the last call."""
        if task_seconds >= _LIVE_ONES_FROM or self._of_live_ones:
            self._of_live_ones = _live_seconds(self._of_live_ones, task_seconds >= _LIVE_ONES_FROM)
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        earlier, self._taken = self._taken, ended.ru_utime + ended.ru_stime + self._of_live_ones
        return max(0.0, self._taken - earlier)


def _live_seconds(last: float, may_look: bool) -> float:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return 0
    if not may_look:
        return last
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds
