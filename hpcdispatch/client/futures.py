"""Futures and sweeps: views of tasks in the journal."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from functools import cached_property
from typing import Any, overload

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views import notebook
from hpcdispatch.client.views.columns import Block, to_dataframe
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.client.watcher import Watcher
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.records import Key, Withdrawn
from hpcdispatch.journal.task import DONE, OPEN, Status, Task, Tasks
from hpcdispatch.options import checked, optional
from hpcdispatch.tasks.values import Promise
from hpcdispatch.units import Duration, parse_interval


def seconds_to_wait(timeout: Duration | None) -> float | None:
    """A time-out in seconds. As in the standard library, one below zero means no wait."""
    if isinstance(timeout, int | float):
        return timeout
    return checked("timeout", optional(parse_interval), timeout)


class Results:
    """Waits for tasks and hands over what became of them, as values or through futures."""

    def __init__(self, connection: Connection, watcher: Watcher, latency: float) -> None:
        self.connection, self.watcher = connection, watcher
        self.outcomes = Outcomes(connection, latency)
        #: The last failure of the run that the user has been shown.
        self.shown: BaseException | None = None
        self._pending: dict[Task, TaskFuture] = {}

    def follow(self, tasks: Tasks) -> None:
        """Await them again, in case a stop that has since been lifted ended the first wait."""
        with self.connection.lock:
            if not self.watcher.failure:
                self.watcher.follow(tasks)

    def settled(self, task: Task, deadline: float | None = None) -> Task:
        if task.status is OPEN:
            self.follow(Tasks.of(task.table, [task]))
            timeout = None if deadline is None else deadline - time.monotonic()
            self.wait_until(lambda: task.status is not OPEN, timeout)
        return task

    def wait_until(self, condition: Callable[[], object], timeout: float | None) -> None:
        try:
            if not self.watcher.wait_until(condition, timeout):
                raise futures.TimeoutError
        except DispatchError as failure:
            self.shown = failure
            raise

    def value(self, task: Task, deadline: float | None = None) -> Any:
        return self.outcomes.result(task if task.status is DONE else self.settled(task, deadline))

    def values(self, tasks: Tasks, deadline: float | None = None) -> Iterator[Any]:
        """The value of each in turn. Those that are done already are looked up many at a time."""
        for chunk in tasks.chunks(500):
            with self.connection.mutex:
                is_done = len(chunk.with_status(DONE)) == len(chunk)
                outcomes = [outcome for outcome, _ in chunk.endings()] if is_done else []
            if is_done:
                yield from map(self.outcomes.load_result, chunk, outcomes)
            else:
                yield from (self.value(task, deadline) for task in chunk)

    def future(self, task: Task) -> TaskFuture:
        """The task's future. The watcher must follow an open task, unless its wait has failed."""
        with self.connection.mutex:
            failure = None if task.number in self.watcher.awaited else self.watcher.failure
            if task.status is OPEN and not failure:
                if task not in self._pending:
                    self._pending[task] = TaskFuture(self, task)
                return self._pending[task]
        future = TaskFuture(self, task)
        future._settle(failure)
        return future

    def resolve(self, tasks: Tasks, failure: DispatchError | None) -> Callable[[], None]:
        ended = [*self._pending] if failure or not self._pending else tasks
        due = [self._pending.pop(task) for task in ended if task in self._pending]

        def deliver() -> None:
            if failure and notebook.is_in_kernel():  # There, nothing need be waiting to raise it.
                say(str(failure))
            for future in due:
                with suppress(BaseException):  # A callback's SystemExit must not end the thread.
                    future._settle(failure)

        return deliver


class TaskFuture(futures.Future[Any], Promise):
    """A task's future. To its base class it is pending until it settles, so it can be cancelled."""

    def __init__(self, results: Results, task: Task) -> None:
        futures.Future.__init__(self)
        Promise.__init__(
            self, task.key, results.connection.state.first_keys, results.connection.location.id
        )
        self._results, self._task = results, task
        self._progress: dict[str, Any] = {}

    @property
    def key(self) -> str:
        """The task's identity: the `key` that it was given, or else the computed one."""
        return self._task.label or self._task.key.hex()

    @cached_property
    def params(self) -> dict[str, Any]:
        """The task's arguments, by name."""
        return self._results.outcomes.params(self._task)

    @property
    def progress(self) -> dict[str, Any]:
        """The latest values that the task has reported: none until it has."""
        # For a moment after a cancel, the run has none.
        self._progress = self._results.outcomes.progress(self._task) or self._progress
        return dict(self._progress)

    def running(self) -> bool:
        return not self.done() and self._task.key in self._results.connection.state.table.running

    def cancel(self) -> bool:
        """Withdraw the task from the run, unless it is running or has finished."""
        connection = self._results.connection
        with connection.lock:
            if self.done() or self.running() or self._task.status is not Status.OPEN:
                return self.cancelled()
            withdrawn = [(self._task.key, self._task.round)]
            connection.append(Withdrawn(withdrawn, connection.state.submitted))
            self._results._pending.pop(self._task, None)
        self._settle_as_cancelled()
        return True

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if error and self._task.status is Status.OPEN:
            self._results.shown = error
        return error

    def result(self, timeout: float | None = None) -> Any:
        """The task's result. It is loaded only now, as many are needed only by other tasks."""
        self.exception(timeout)
        super().result()
        return self._value

    def __await__(self) -> Generator[Any, None, Any]:
        """The result, without blocking the event loop. Cancelling the wait leaves the task."""
        import asyncio

        loop, has_settled = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(has_settled.set)

        self.add_done_callback(wake)
        yield from has_settled.wait().__await__()
        return self.result()

    @cached_property
    def _value(self) -> Any:
        return self._results.outcomes.result(self._task)

    def __repr__(self) -> str:
        return f"<future of task {self.key[:10]}: {self._task.status.value}>"

    def _settle_as_cancelled(self) -> None:
        super().cancel()
        with suppress(RuntimeError):  # Another thread has told the waiters already.
            self.set_running_or_notify_cancel()

    def _settle(self, failure: DispatchError | None) -> None:
        if self._task.status is DONE:
            self.set_result(None)
        elif self._task.status is Status.OPEN:
            self.set_exception(failure)
        elif self._task.status is Status.FAILED:
            self.set_exception(self._results.outcomes.exception(self._task))
        else:
            self._settle_as_cancelled()


class Sweep(Sequence[Any], Promise):
    """The results of a parameter sweep in grid order. Reading one waits for it."""

    def __init__(self, results: Results, tasks: Tasks) -> None:
        self._results, self._tasks, self._run_dir = results, tasks, results.connection.location.id
        self._first_keys = results.connection.state.first_keys

    @cached_property
    def _promised(self) -> list[Key]:  # type: ignore[override]
        return self._tasks.keys()

    def __len__(self) -> int:
        return len(self._tasks)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return list(map(self._results.value, self._tasks[index]))
        return self._results.value(self._tasks[index])

    def __iter__(self) -> Iterator[Any]:
        # Sequence's own would take a task's IndexError for the end of the sweep.
        return self._results.values(self._tasks)

    @cached_property
    def futures(self) -> list[TaskFuture]:
        """A future for each point, in grid order."""
        self._results.follow(self._tasks)
        return list(map(self._results.future, self._tasks))

    def to_dataframe(self, *, wait: bool = True) -> Any:
        """A row for each point, failed ones too: once all have settled, or else as they stand."""
        tasks = map(self._results.settled, self._tasks) if wait else self._tasks
        return to_dataframe([Block(list(map(self._results.outcomes.row, tasks)), {})])

    def __repr__(self) -> str:
        return f"<sweep of {len(self)} tasks>"

    def _repr_html_(self) -> str:
        """The counts and the first rows, for a notebook. It never waits."""
        with self._results.connection.lock:
            tasks = self._tasks
            rows = [self._results.outcomes.row(task) for task in tasks[: notebook.ROWS_SHOWN]]
            return notebook.sweep_html(Counter(task.status.value for task in tasks), rows)


def task_of(future: TaskFuture) -> Task:
    return future._task


def tasks_of(sweep: Sweep) -> Tasks:
    return sweep._tasks
