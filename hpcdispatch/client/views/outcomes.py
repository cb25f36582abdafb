"""Turning stored outcomes back into values, exceptions and rows."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import redirect_stdout, suppress
from typing import Any, TypeVar

from hpcdispatch import errors
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.columns import Row, renamed
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.pages import Addition
from hpcdispatch.journal.records import Arguments, Outcome, SubmissionId, Verdict
from hpcdispatch.journal.task import DONE, Status, Task, Tasks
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
        self._mutex = connection.mutex
        unpickle = functools.partial(self._blobs.unpickle, latency=latency)
        self._sources = Sources(unpickle, lambda key: f"<task {key.hex()[:10]}>")

    def result(self, task: Task) -> Any:
        """The value of a settled task, or else its error is raised."""
        if task.status is not DONE:
            raise self.exception(task) if task.status is Status.FAILED else CancelledError
        return self.load_result(task, task.outcome)

    def load_result(self, task: Task, outcome: Outcome | None) -> Any:
        try:
            return outcome and outcome.value and self._load(task, load, outcome.value)
        except Exception as error:
            raise DispatchError(
                f"The result of task {task.key.hex()} cannot be loaded here: {error!r}. Read it "
                "where its types are installed or, if it is damaged, redo it with a new `version`."
            ) from error

    def params(self, task: Task) -> dict[str, Any]:
        return self._params(task, task.arguments, task.submission)

    def _params(self, task: Task, arguments: Arguments, submission: SubmissionId) -> dict[str, Any]:
        args, kwargs = self._load(task, load_arguments, arguments)
        return name_arguments(self._state.submissions[submission].parameters, args, kwargs)

    def status(self, task: Task) -> str:
        """The status that a row shows. A replaced task has the one that it had before."""
        if task.is_replaced and task.outcome:
            return "done" if task.outcome.verdict is Verdict.DONE else "failed"
        is_running = task.status is Status.OPEN and task.key in self._state.table.running
        return "running" if is_running else task.status.value

    def row(self, task: Task) -> Row:
        return next(self.rows(Tasks.of(task.table, [task])))

    def rows(
        self, group: Tasks, traits: Mapping[str, Any] = {}, extra: Mapping[str, Any] = {}
    ) -> Iterator[Row]:
        """For tasks that have the same status and facts."""
        make = functools.partial(self._row, traits, extra)
        with self._mutex:
            if group[0].status is DONE:
                outcomes = [outcome for outcome, _ in group.endings()]
                return map(make, group, itertools.repeat("done"), outcomes, group.additions())
            has_ended = group[0].status not in (Status.OPEN, Status.CANCELLED)
            ends = [task.outcome if has_ended else None for task in group]
            return map(make, group, list(map(self.status, group)), ends, group.additions())

    def _row(
        self,
        traits: Mapping[str, Any],
        extra: Mapping[str, Any],
        task: Task,
        status: str,
        outcome: Outcome | None,
        addition: Addition,
    ) -> Row:
        """An unreadable value becomes the row's error, so that it hides no other row."""
        _, arguments, details, record = addition
        params, result, error = {}, None, outcome and outcome.error
        try:
            if outcome and outcome.value and status == "done":
                result = self._load(task, load, outcome.value)
        except Exception as unreadable:
            error = f"The task's result cannot be loaded here: {unreadable!r}"
        try:
            params = self._params(task, arguments, record.submission)
            if details and details.node and "node" not in params:
                params = {"node": details.node, **params}
            if traits:
                params |= {name: value for name, value in traits.items() if name not in params}
        except Exception as unreadable:
            error = error or f"The task's arguments cannot be loaded here: {unreadable!r}"
        columns = {
            "result": result,
            "status": status,
            "error": error,
            "seconds": outcome and outcome.seconds,
            "peak_memory": outcome and outcome.peak_memory,
            **extra,
        }
        if len(row := params | columns) == len(params) + len(columns):
            return row
        return {
            new: params[old] for old, new in renamed(params, "param_", columns).items()
        } | columns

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
