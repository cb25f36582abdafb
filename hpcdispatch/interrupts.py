"""Keeping Ctrl-C out of changes that must not be left half made."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class _Deferral:
    """A handler that passes on only the second signal."""

    def __init__(self) -> None:
        self.is_due = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_due:
            self.is_due = False
            raise KeyboardInterrupt
        self.is_due = True


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """A first Ctrl-C takes effect after the block. A second does at once, in case that hangs."""
    handler = threading.current_thread() is threading.main_thread() and signal.getsignal(
        signal.SIGINT
    )
    if not callable(handler) or isinstance(handler, _Deferral):
        yield
        return
    signal.signal(signal.SIGINT, deferral := _Deferral())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferral.is_due:
            handler(signal.SIGINT, None)
