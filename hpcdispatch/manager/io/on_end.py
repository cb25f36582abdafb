"""Running the user's `on_end` command."""

import os
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.manager.core.messages import RunOnEnd
from hpcdispatch.units import describe_exit, format_duration

_LONGEST_WAIT = 600


def run_on_end(directory: RunDirectory, request: RunOnEnd) -> str | None:
    """Returns what went wrong, if anything. It outlives a manager that does not wait for it."""
    log: IO[bytes] | int = subprocess.DEVNULL
    with ExitStack() as stack:
        with suppress(OSError):  # A full disk is among the things that it is to tell of.
            log = stack.enter_context(directory.on_end_log.open("ab"))
        try:
            status = subprocess.Popen(
                ["bash", "-c", request.line],
                cwd=request.directory if Path(request.directory).is_dir() else directory.path,
                env={
                    **os.environ,
                    "HPCDISPATCH_RUN": str(directory.path),
                    "HPCDISPATCH_STATE": request.state,
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ).wait(_LONGEST_WAIT)
            problem = f"ended with {describe_exit(status)}" if status else None
        except subprocess.TimeoutExpired:
            problem = f"still runs after {format_duration(_LONGEST_WAIT)}, and is left running"
        except OSError as error:
            problem = f"cannot be started: {error.strerror}"
    if problem:
        with suppress(OSError), directory.on_end_log.open("a") as file:
            print(f"hpcdispatch: the command {problem}.", file=file)
    return problem and f"The `on_end` command {problem}. See {directory.on_end_log}."
