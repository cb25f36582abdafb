"""Where a verb's data goes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

from hpcdispatch.errors import UsageError
from hpcdispatch.files import replacing
from hpcdispatch.options import user_path


@contextmanager
def output_file(name: str) -> Iterator[BinaryIO]:
    """Standard output for -. A file that is there already stays until the new one is whole."""
    if name == "-":
        yield sys.stdout.buffer
        sys.stdout.flush()
        return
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
