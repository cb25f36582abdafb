"""Turning stored outcomes back into values, exceptions and rows."""

import functools
import pickle
import sys
from collections.abc import Callable, Container, Mapping
from concurrent.futures import CancelledError
from contextlib import redirect_stdout, suppress
from typing import Any, TypeVar

from hpcdispatch import errors
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.columns import ByColumn, Row, joined
from hpcdispatch.client.views.entries import Entries
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.pages import Addition
from hpcdispatch.journal.records import Arguments, Outcome, Stored, SubmissionId, Verdict
from hpcdispatch.journal.task import DONE, Status, Task, Tasks
from hpcdispatch.tasks.checkpoints import found_in, load_newest, read_checkpoint
from hpcdispatch.tasks.code.modules import SavedModules
from hpcdispatch.tasks.command import CommandResult
from hpcdispatch.tasks.function import name_arguments
from hpcdispatch.tasks.outline import Outline
from hpcdispatch.tasks.values import Sources, load, load_all, load_arguments

T = TypeVar("T")

_NONE = pickle.dumps(None)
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
        self._mutex, self._live, self._location = (
            connection.mutex,
            connection.live,
            connection.location,
        )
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
                "where its types are installed or, if it is damaged, redo it with "
                f"`resume --force --task {task.key.hex()[:10]}`."
            ) from error

    def arguments(self, task: Task) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._load(task, load_arguments, task.arguments)

    def params(self, task: Task) -> dict[str, Any]:
        args, kwargs = self.arguments(task)
        return name_arguments(self._state.submissions[task.submission].parameters, args, kwargs)

    def row(self, task: Task) -> Row:
        return joined(*self.cells(self.entries(Tasks.of(task.table, [task]))))[0]

    def entries(self, tasks: Tasks) -> Entries:
        return Entries(tasks, self._mutex)

    def cells(
        self, entries: Entries, traits: Mapping[SubmissionId, Row] = {}
    ) -> tuple[list[Row], ByColumn]:
        """The parameters of each task, and how the tasks ended."""
        outcomes = entries.outcomes
        messages = [each.error if each else None for each in outcomes]
        columns: ByColumn = {
            "result": self.results(entries.tasks, entries.values, messages),
            "status": entries.statuses,
            "error": messages,
            "seconds": [each and each.seconds for each in outcomes],
            "peak_memory": [each and each.peak_memory for each in outcomes],
        }
        return self.all_params(entries, traits, messages), columns

    def results(
        self, tasks: Tasks, values: list[Stored | None], messages: list[str | None]
    ) -> list[Any]:
        return self._load_all(tasks, load, values, messages, "result")

    def all_params(
        self,
        entries: Entries,
        traits: Mapping[SubmissionId, Row],
        messages: list[str | None],
        only: Container[str] | None = None,
    ) -> list[Row]:
        """With `only`, any other parameter that is stored by itself is left unread, as None."""
        arguments = [each[1] for each in entries.additions]
        if only is not None and tuple in map(type, arguments):
            arguments = [self._only(addition, only) for addition in entries.additions]
        calls = self._load_all(entries.tasks, load_arguments, arguments, messages, "arguments")
        return self._named(calls, entries.additions, traits)

    def _only(self, addition: Addition, wanted: Container[str]) -> Arguments:
        if isinstance(arguments := addition[1], bytes):
            return arguments
        parameters = self._state.submissions[addition[3].submission].parameters
        parts = name_arguments(parameters, tuple(arguments[0]), arguments[1])
        return [], {name: part if name in wanted else _NONE for name, part in parts.items()}

    def progress(self, task: Task) -> dict[str, Any] | None:
        """The latest values that it has reported, in this attempt or else in the last that did."""
        with self._mutex:
            last, job = task.last_attempt, self._state.table.running.get(task.key)
            is_final = task.has_result or (task.status is Status.FAILED and last and last.progress)
            earlier = [] if is_final else [outcome for _, outcome in reversed(task.history)]
            # An attempt that ended with its job has no values but those in the node's file.
            job = job or (None if is_final or (last and last.started) else task.job)
        live = self._live.progress(job, task.key) if job else None
        found = live or next(
            (each.progress for each in (last, *earlier) if each and each.progress), None
        )
        return found and dict(found)

    def checkpoint(self, task: Task) -> Any:
        def load_state(data: bytes) -> Any:
            return self._load(task, lambda data, _: pickle.loads(data), data)

        call = self._location.call
        paths = call(found_in, self._location.directory.task(task.key))
        return load_newest(paths, None, load_state, lambda path: call(read_checkpoint, path))[1]

    def member(self, task: Task, outline: Outline, path: str) -> Any:
        return self._load(task, lambda *_: outline.member_at(path), None)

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
        attempt, submission = task.last_attempt, self._state.submissions[task.submission]
        printed = (attempt and attempt.output) or ""
        is_large = task.number in task.table.result_files and "command" not in submission.traits
        with suppress(Exception):
            value = self._load_value(task) if attempt and attempt.value and not is_large else None
            if isinstance(value, CommandResult | errors.CommandError):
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
