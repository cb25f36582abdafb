"""Text and tables for a terminal."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any, BinaryIO

from tabulate import tabulate

from hpcdispatch.errors import UsageError
from hpcdispatch.file_io import replacing
from hpcdispatch.options import user_path

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters escaped, so that a task cannot control the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def table(columns: Mapping[str, Sequence[Any]], max_cell: int = 80) -> str:
    """The columns as a table. Text that looks like a number is not reformatted."""
    cells = [[_cell(value, max_cell) for value in values] for values in columns.values()]
    numeric = (all(v is None or isinstance(v, Real) for v in values) for values in columns.values())
    aligns = ["right" if is_numeric else "left" for is_numeric in numeric]
    return tabulate(
        zip(*cells, strict=True),
        headers=[_cell(name, max_cell) for name in columns],
        disable_numparse=True,
        colalign=aligns if any(cells) else None,
    )


def _cell(value: object, longest: int) -> str:
    text = "" if value is None else " ".join(str(value).split())
    return printable(text if len(text) <= longest else text[: longest - 3] + "...")


@contextmanager
def output_file(name: str) -> Iterator[BinaryIO]:
    """Open a file, or standard output for -. An old file stays until the new one is complete."""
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
