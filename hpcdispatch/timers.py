"""Helpers for loops: periodic work, pauses, and calls in the background."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
#: Ends a loop's sleep early.
WakeUp = Callable[[], None]
#: Between looks for a new client or manager. Listing a folder costs four times a look at a file.
LISTING_PERIOD = 3.0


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
    return min(max(quiet / 10, 0.005), max(0.2, quiet / 20), 0.75)


class _BackgroundCall(Future[T]):
    thread: threading.Thread

    def done(self) -> bool:
        # Out of memory, a thread may be unable even to store its error.
        if not (self.thread.is_alive() or super().done()):
            self.set_exception(RuntimeError("A thread has died without an answer"))
        return super().done()


def in_background(work: Callable[[], T], when_done: WakeUp = lambda: None) -> Future[T]:
    future = _BackgroundCall[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        when_done()

    future.thread = threading.Thread(target=run, daemon=True)
    future.thread.start()
    return future
