"""Text for a terminal, and output files."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

from hpcdispatch.client.location import check_own_file
from hpcdispatch.errors import UsageError
from hpcdispatch.file_io import replacing
from hpcdispatch.options import user_path

_UNITS = {86400: "d", 3600: "h", 60: "m", 1: "s"}


def ago(at: float) -> str:
    seconds = max(0, time.time() - at)
    unit = next(unit for unit in _UNITS if seconds >= 2 * unit or unit == 1)
    return f"{int(seconds // unit)}{_UNITS[unit]} ago"


@contextmanager
def output_file(name: str) -> Iterator[BinaryIO]:
    """Open a file, or standard output for -. An old file stays until the new one is complete."""
    if name == "-":
        yield sys.stdout.buffer
        sys.stdout.flush()
        return
    check_own_file("-o", name)
    path = user_path(name)
    with ExitStack() as stack:
        try:
            if path.is_file() or not path.exists():  # A device or a pipe cannot be replaced.
                path = stack.enter_context(replacing(path.resolve(), durable=False))
            file = stack.enter_context(path.open("wb"))
        except OSError as error:
            raise UsageError(
                f"{name} cannot be written: {error.strerror}. Name another file."
            ) from None
        yield file
