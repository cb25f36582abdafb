"""Text for a terminal. rich, which draws there, is imported only once there is one."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters escaped, so that a task cannot control the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def short_text(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={rounded(value, digits=4)}" for name, value in values.items())


def rounded(value: object, digits: int = 6) -> object:
    if isinstance(value, float) and value == value and abs(value) < 10**digits:
        return float(f"{value:.{digits}g}")
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return short_text(value) if isinstance(value, dict) and len(value) < 100 else value


def has_colour() -> bool:
    return not os.environ.get("NO_COLOR")


def open_console(file: IO[str]) -> Console:
    """Text is shown as it is, and never read as markup."""
    from rich.console import Console

    return Console(
        file=file,
        force_terminal=True,
        force_jupyter=False,
        color_system="auto" if has_colour() else None,
        markup=False,
        emoji=False,
        highlight=False,
    )
