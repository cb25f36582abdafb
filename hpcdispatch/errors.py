"""Every error that hpcdispatch raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class DispatchError(Exception):
    """The base of all errors of hpcdispatch."""


def _message_alone(error: Exception) -> list[str]:
    """What IPython shows in place of a traceback, for an error whose message says all."""
    return [f"{type(error).__name__}: {error}"]


class UsageError(DispatchError, ValueError):
    """Bad input, refused before anything was submitted."""

    _render_traceback_ = _message_alone


class UsageTypeError(UsageError, TypeError):
    """Bad input of the kind that Python itself answers with a TypeError."""


class TooDeepError(DispatchError, RecursionError):
    """Tasks that submit tasks have reached the limit of their nesting."""


class SubmitError(DispatchError):
    """The batch system refused a job."""


class MaxRestartsReachedError(DispatchError):
    """Jobs or managers kept ending without progress, so the run stopped."""


class TooManyFailuresError(DispatchError):
    """So many tasks of one name failed that its other tasks were not started."""


class CodeChangedError(DispatchError):
    """Stored results depend on code, data, files or variables that have changed."""

    _render_traceback_ = _message_alone


class CommandError(DispatchError):
    """A command could not start, or ended with a status that is not in its `ok_codes`."""

    returncode: int
    stdout: str
    stderr: str


class TaskCrashedError(DispatchError):
    """A task ended the process or the job that ran it."""


class TaskTimeoutError(DispatchError):
    """A task ran past its `time_limit`."""


class DependencyError(DispatchError):
    """A task did not run, since another one failed or was cancelled."""


class WalltimeError(DispatchError):
    """A task does not fit into the jobs that it was given."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = sorted(known)
    if nearest := get_close_matches(wrong, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."
