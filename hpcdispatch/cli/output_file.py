"""Where a verb's data goes."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from hpcdispatch.errors import UsageError
from hpcdispatch.options import user_path


@contextmanager
def output_file(name: str) -> Iterator[BinaryIO]:
    """Standard output for -. A file that is there already stays until the new one is whole."""
    if name == "-":
        yield sys.stdout.buffer
        sys.stdout.flush()
        return
    path = user_path(name)
    is_plain = path.is_file() or not path.exists()
    path = path.resolve() if is_plain else path
    draft = path.with_name(f".{path.name}.{os.getpid()}") if is_plain else path
    try:
        file = draft.open("wb")
    except OSError as error:
        raise UsageError(
            f"{name} cannot be written: {error.strerror}. Name another file."
        ) from None
    try:
        with file:
            yield file
        if is_plain:
            draft.replace(path)
    finally:
        if is_plain:
            draft.unlink(missing_ok=True)
