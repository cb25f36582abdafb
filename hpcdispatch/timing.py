"""Doing things now and then inside a loop."""

import math


class Every:
    """Called with the time, it says yes at first and then once each period."""

    def __init__(self, period: float) -> None:
        self.period = period
        self._last = -math.inf

    def __call__(self, now: float) -> bool:
        if now - self._last < self.period:
            return False
        self._last = now
        return True


def pause_after(quiet: float) -> float:
    """How long to sleep before looking at files again, when nothing has happened for so long."""
    return min(max(quiet / 10, 0.005), 0.2)
