"""Turning stored outcomes back into values, exceptions and rows."""

import functools
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import redirect_stdout, suppress
from typing import Any, TypeVar

from hpcdispatch import errors
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.columns import OUTCOME_COLUMNS, renamed
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.records import Verdict
from hpcdispatch.journal.task_table import DONE, Status, Task
from hpcdispatch.tasks.code.modules import SavedModules
from hpcdispatch.tasks.command import CommandResult
from hpcdispatch.tasks.function import name_arguments
from hpcdispatch.tasks.values import Sources, load, load_arguments

T = TypeVar("T")

_ERRORS: dict[Verdict, type[DispatchError]] = {
    Verdict.CRASHED: errors.TaskCrashedError,
    Verdict.JOB_DIED: errors.TaskCrashedError,
    Verdict.TIMED_OUT: errors.TaskTimeoutError,
    Verdict.OUTGREW_JOB: errors.WalltimeError,
    Verdict.CONTINUED: errors.WalltimeError,
    Verdict.DEPENDENCY_FAILED: errors.DependencyError,
    Verdict.UNFINISHED: errors.WalltimeError,
}


class RemoteTraceback(Exception):
    """The cause of a task's exception, so that Python prints where in the task it was raised."""


class Outcomes:
    """Loads tasks' arguments and results. `latency` is how long to wait for a file to show."""

    def __init__(self, connection: Connection, latency: float = 0) -> None:
        self._blobs, self._state, self._latency = connection.blobs, connection.state, latency
        unpickle = functools.partial(self._blobs.unpickle, latency=latency)
        self._sources = Sources(unpickle, lambda key: f"<task {key.hex()[:10]}>")

    def result(self, task: Task) -> Any:
        """The value of a settled task, or else its error is raised."""
        if task.status is not DONE:
            raise self.exception(task) if task.status is Status.FAILED else CancelledError
        try:
            return self._load_value(task)
        except Exception as error:
            raise DispatchError(
                f"The result of task {task.key.hex()} cannot be loaded here: {error!r}. Read it "
                "where its types are installed or, if it is damaged, redo it with a new `version`."
            ) from error

    def params(self, task: Task) -> dict[str, Any]:
        arguments = task.arguments
        assert arguments is not None
        args, kwargs = self._load(task, load_arguments, arguments)
        return name_arguments(self._state.submissions[task.submission].parameters, args, kwargs)

    def status(self, task: Task) -> str:
        """The status that a row shows. A replaced task has the one that it had before."""
        if task.is_replaced and task.outcome:
            return "done" if task.outcome.verdict is Verdict.DONE else "failed"
        return "running" if task.key in self._state.table.running else task.status.value

    def row(
        self, task: Task, traits: Mapping[str, Any] = {}, extra: Mapping[str, Any] = {}
    ) -> dict[str, Any]:
        """The task's row. An unreadable value becomes its error, so that it hides no other row."""
        outcome = None if task.status in (Status.OPEN, Status.CANCELLED) else task.outcome
        status = self.status(task)
        params, result, error = {}, None, outcome and outcome.error
        try:
            result = self._load_value(task) if status == "done" else None
        except Exception as unreadable:
            error = f"The task's result cannot be loaded here: {unreadable!r}"
        try:
            params = self.params(task)
            if task.details and task.details.node and "node" not in params:
                params = {"node": task.details.node, **params}
            params |= {name: value for name, value in traits.items() if name not in params}
        except Exception as unreadable:
            error = error or f"The task's arguments cannot be loaded here: {unreadable!r}"
        measures = (outcome.seconds, outcome.peak_memory) if outcome else (None, None)
        cells = result, status, error, *measures
        columns = dict(zip(OUTCOME_COLUMNS, cells, strict=True), **extra)
        names = renamed(params, "param_", columns)
        return {new: params[old] for old, new in names.items()} | columns

    def output(self, task: Task) -> str:
        """The end of what its last attempt printed."""
        attempt = task.outcome or (task.past_attempts[-1] if task.past_attempts else None)
        printed = (attempt and attempt.output) or ""
        with suppress(Exception):
            if isinstance(value := self._load_value(task), CommandResult | errors.CommandError):
                return f"{printed}{value.stdout}{value.stderr}"
        return printed

    def exception(self, task: Task) -> BaseException:
        outcome = task.outcome
        assert outcome
        error: BaseException = _ERRORS.get(outcome.verdict, DispatchError)(outcome.error)
        with suppress(Exception):  # If its class is known only to the worker, the text survives.
            if isinstance(original := self._load_value(task), BaseException):
                error = original
        if outcome.traceback:
            error.__cause__ = RemoteTraceback(f"in task {task.key.hex()}\n{outcome.traceback}")
        return error

    def _load_value(self, task: Task) -> Any:
        return (value := task.value) and self._load(task, load, value)

    def _load(self, task: Task, loader: Callable[[Any, Sources], T], stored: object) -> T:
        """Load a value, with saved copies of the user's modules if the originals are missing."""
        try:
            return loader(stored, self._sources)
        except ModuleNotFoundError:
            code = self._state.submissions[task.submission].code
            saved = SavedModules(self._blobs.fetch(code.modules, self._latency))
            sys.meta_path.append(saved)
            try:
                with redirect_stdout(sys.stderr):  # What a module prints is not data.
                    return loader(stored, self._sources)
            finally:
                sys.meta_path.remove(saved)
