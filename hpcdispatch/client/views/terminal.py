"""Drawing in a terminal, with rich. It is imported only once there is a terminal to draw in."""

from __future__ import annotations

import os
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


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
