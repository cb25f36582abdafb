"""Keeping Ctrl-C out of changes that must not be left half made."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class _Deferral:
    """A handler that keeps a signal back until a second one comes."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler
        self._frames: list[FrameType | None] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._frames.append(frame)
        if len(self._frames) > 1:
            self.pass_on()

    def pass_on(self) -> None:
        frames, self._frames = self._frames, []
        for frame in frames:
            self._handler(signal.SIGINT, frame)


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """A first Ctrl-C takes effect after the block. A second does at once, in case that hangs."""
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if not callable(handler) or isinstance(handler, _Deferral):
        yield
        return
    signal.signal(signal.SIGINT, deferral := _Deferral(handler))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        deferral.pass_on()
