"""Work that may hang, each piece on a thread of its own so that it holds nothing up."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T], when_done: Callable[[], None]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        when_done()

    threading.Thread(target=run, daemon=True).start()
    return future
