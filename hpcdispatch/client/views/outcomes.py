"""Turning stored outcomes back into values, exceptions and rows."""

import functools
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import redirect_stdout, suppress
from typing import Any, TypeVar

from hpcdispatch import errors
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.columns import ByColumn, Row, joined
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.pages import Addition
from hpcdispatch.journal.records import Outcome, SubmissionId, Verdict
from hpcdispatch.journal.task import DONE, Status, Task, Tasks
from hpcdispatch.tasks.code.modules import SavedModules
from hpcdispatch.tasks.command import CommandResult
from hpcdispatch.tasks.function import name_arguments
from hpcdispatch.tasks.values import Sources, load, load_all, load_arguments

T = TypeVar("T")

_UNENDED = Status.OPEN, Status.CANCELLED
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
        args, kwargs = self._load(task, load_arguments, task.arguments)
        return name_arguments(self._state.submissions[task.submission].parameters, args, kwargs)

    def status(self, task: Task) -> str:
        """The status that a row shows. A replaced task has the one that it had before."""
        if task.is_replaced and task.outcome:
            return "done" if task.outcome.verdict is Verdict.DONE else "failed"
        is_running = task.status is Status.OPEN and task.key in self._state.table.running
        return "running" if is_running else task.status.value

    def row(self, task: Task) -> Row:
        return joined(*self.cells(Tasks.of(task.table, [task])))[0]

    def cells(
        self, tasks: Tasks, traits: Mapping[SubmissionId, Row] = {}, *, with_replaced: bool = False
    ) -> tuple[list[Row], ByColumn]:
        """The parameters of each task, and how the tasks ended."""
        outcomes: list[Outcome | None]
        with self._mutex:
            if len(tasks.with_status(DONE)) == len(tasks):
                statuses, outcomes = ["done"] * len(tasks), [each for each, _ in tasks.endings()]
            else:
                statuses = list(map(self.status, tasks))
                outcomes = [None if t.status in _UNENDED else t.outcome for t in tasks]
            additions = tasks.additions()
        messages = [each.error if each else None for each in outcomes]
        values = [
            each.value if each and status == "done" else None
            for each, status in zip(outcomes, statuses, strict=True)
        ]
        columns: ByColumn = {
            "result": self._load_all(tasks, load, values, messages, "result"),
            "status": statuses,
            "error": messages,
            "seconds": [each and each.seconds for each in outcomes],
            "peak_memory": [each and each.peak_memory for each in outcomes],
        }
        if with_replaced:
            columns["replaced"] = [task.is_replaced for task in tasks]
        arguments = [each[1] for each in additions]
        calls = self._load_all(tasks, load_arguments, arguments, messages, "arguments")
        return self._named(calls, additions, traits), columns

    def _named(
        self, calls: list[Any], additions: list[Addition], traits: Mapping[SubmissionId, Row]
    ) -> list[Row]:
        rows, last = [], None
        for call, (_, _, details, record) in zip(calls, additions, strict=True):
            if record is not last:
                last, parameters = record, self._state.submissions[record.submission].parameters
                shared = traits.get(record.submission)
            row = name_arguments(parameters, *call) if call else {}
            if details and details.node and "node" not in row:
                row = {"node": details.node, **row}
            if shared:
                row |= {name: value for name, value in shared.items() if name not in row}
            rows.append(row)
        return rows

    def _load_all(
        self,
        tasks: Tasks,
        loader: Callable[[Any, Sources], object],
        stored: list[Any],
        messages: list[str | None],
        what: str,
    ) -> list[Any]:
        """An unreadable value is None, and sets its row's message, so that it hides no other."""
        with suppress(Exception):
            return load_all(stored, loader, self._sources)
        loaded: list[Any] = [None] * len(tasks)
        for place, (task, each) in enumerate(zip(tasks, stored, strict=True)):
            try:
                loaded[place] = self._load(task, loader, each) if each else None
            except Exception as unreadable:
                message = f"The task's {what} cannot be loaded here: {unreadable!r}"
                messages[place] = messages[place] or message
        return loaded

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
