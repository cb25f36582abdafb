"""A run, seen from any process on any host."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from hpcdispatch.client import control, leaving, notebook
from hpcdispatch.client.columns import to_dataframe
from hpcdispatch.client.console import say
from hpcdispatch.client.outcomes import Outcomes
from hpcdispatch.client.session import Session
from hpcdispatch.client.status import is_managed, read_status
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Closed, Submission, SubmissionId
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.state import Status


class Run:
    """Reading never waits and needs no live process. `name` picks the tasks of one name."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self._directory = RunDirectory(run_dir).check()

    def status(self, name: str | None = None) -> dict[str, Any]:
        """What `hpcdispatch status --json` prints."""
        return read_status(self._directory, name)

    def results(self, name: str | None = None) -> list[dict[str, Any]]:
        """A row for each task in the order of submission, unfinished ones too."""
        return list(Rows(self._directory, name))

    def to_dataframe(self, name: str | None = None) -> Any:
        return to_dataframe(Rows(self._directory, name))

    def wait(self, name: str | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Wait for the tasks to settle, keeping a manager alive meanwhile. Returns the status."""
        session = open_session(self._directory)
        with session.lock:
            tasks = control.named_tasks(session.state, name)
            if any(task.status is Status.OPEN for task in tasks):
                session.write(Closed())  # A manager that only stands in stays while someone waits.
            session.follow(tasks)
        try:
            if not session.wait_until(lambda: not (session.awaited or session.failure), timeout):
                raise futures.TimeoutError
            session.tidy()
        finally:
            session.forget()
            session.depart()
        return self.status(name)

    def resume(self, name: str | None = None) -> None:
        """Retry failed tasks, undo a cancel, or go on after a stop. Returns once a job is in."""
        session = open_session(self._directory)
        try:
            control.resume(session, name)
            leaving.detach(session)
        finally:
            session.depart()
            session.forget()

    def cancel(self, name: str | None = None) -> None:
        """Withdraw the unfinished tasks, and the jobs if that leaves them nothing to do."""
        session = open_session(self._directory)
        try:
            control.cancel(session, name)
        finally:
            session.depart()

    def __repr__(self) -> str:
        return f"Run({str(self._directory.path)!r})"

    def _repr_html_(self) -> str:
        return notebook.status_html(repr(self), self.status())


def open_session(directory: RunDirectory) -> Session:
    directory.check().check_private()
    return Session(directory.create())


def read_replay(directory: RunDirectory) -> Replay:
    is_complete = is_managed(directory)
    replay = Replay(directory).refresh()
    if not is_complete:
        replay.read_unaccepted()
    for damage in replay.damage():
        say(damage)
    return replay


class Rows:
    """The rows as they stood when this was made. Each pass loads the values anew, one at a time.

    With `old`, also the results of code that was replaced, and a column that says which.
    """

    def __init__(self, directory: RunDirectory, name: str | None, *, old: bool = False) -> None:
        directory.check_private()
        state = read_replay(directory).state
        self._old, self._outcomes = old, Outcomes(directory, state)
        self._tasks = control.named_tasks(state, name, old=old)
        used = {task.submission for task in self._tasks}
        self._traits = _telling_traits([state.submissions[id_] for id_ in used])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for task in self._tasks:
            extra = {"replaced": task.is_replaced} if self._old else {}
            yield self._outcomes.row(task, self._traits[task.submission], extra)


def _telling_traits(submissions: list[Submission]) -> dict[SubmissionId, dict[str, Any]]:
    """For each submission, those of its traits in which tasks of the same name differ."""
    seen = defaultdict(set)
    for each in submissions:
        for trait, value in each.traits.items():
            seen[each.name, trait].add(repr(value))
    return {
        each.id: {
            trait: value for trait, value in each.traits.items() if len(seen[each.name, trait]) > 1
        }
        for each in submissions
    }
