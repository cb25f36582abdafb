"""Event logs: JSON lines in the run directory. The user's logging set-up is left alone."""

from contextlib import suppress
from pathlib import Path
from typing import cast

import structlog
from structlog.typing import FilteringBoundLogger

EventLog = FilteringBoundLogger

_MAX_BYTES = 20 * 2**20


class _CappedFile:
    """Keeps the newest lines: a full file becomes the one older file."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def info(self, line: str) -> None:
        # A full disk is reported by whoever writes the journal; a log must not stop the run.
        with suppress(OSError):
            with self._path.open("a") as file:
                print(line, file=file)
                full = file.tell() > _MAX_BYTES
            if full:
                self._path.replace(self._path.with_suffix(".old.jsonl"))


def event_log(path: Path, **context: object) -> EventLog:
    log = structlog.wrap_logger(
        _CappedFile(path),
        processors=[
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.JSONRenderer(default=str),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(0),
        context_class=dict,
    )
    return cast(EventLog, log.bind(**context))
