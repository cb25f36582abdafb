"""A run, seen from any process on any host."""

import io
from collections import Counter, defaultdict
from typing import Any

from hpcdispatch.client import control, disk
from hpcdispatch.client.client import open_client
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.debug import debug
from hpcdispatch.client.futures import seconds_to_wait
from hpcdispatch.client.location import Location, Name, locate, time_limit
from hpcdispatch.client.option_names import split_options
from hpcdispatch.client.resume import resume
from hpcdispatch.client.selection import Selection, StatusChoice, TaskChoice
from hpcdispatch.client.views import notebook
from hpcdispatch.client.views.columns import to_dataframe
from hpcdispatch.client.views.conditions import Where
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.client.views.provenance import describe_code
from hpcdispatch.client.views.rows import Names, Query, Rows
from hpcdispatch.client.views.status import Chosen, read_status
from hpcdispatch.client.views.task_logs import TaskLogs
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.summary import COUNTED, running_task
from hpcdispatch.journal.task import OPEN
from hpcdispatch.settings import FIXED_ON_RESUME
from hpcdispatch.units import Duration


class Run:
    """A run, from any process: a folder, or `host:path`. Reading never waits for tasks.

    `name`, `status` and `task` choose tasks. `task` is an id, parameters as text or as a dict, a
    future, or a list of such.
    """

    def __init__(self, run_dir: Name, *, remote_python: str | None = None) -> None:
        self._location = locate(run_dir, remote_python).check()

    def status(
        self, name: str | None = None, *, status: StatusChoice = None, task: TaskChoice = None
    ) -> dict[str, Any]:
        """What `hpcdispatch status --json` prints."""
        return status_of(self._location, Selection(name, status, task))

    def results(
        self,
        name: str | None = None,
        *,
        status: StatusChoice = None,
        task: TaskChoice = None,
        columns: Names = None,
        where: Where = None,
        sort: Names = None,
        limit: int | None = None,
    ) -> list[dict[str, Any]]:
        """A row for each task, unfinished ones too, by default in the order of submission."""
        query = Query(columns, where, sort, limit)
        return list(Rows(self._location, Selection(name, status, task), query))

    def to_dataframe(
        self,
        name: str | None = None,
        *,
        status: StatusChoice = None,
        task: TaskChoice = None,
        columns: Names = None,
        where: Where = None,
        sort: Names = None,
        limit: int | None = None,
    ) -> Any:
        query = Query(columns, where, sort, limit)
        return to_dataframe(Rows(self._location, Selection(name, status, task), query).blocks())

    def logs(
        self, name: str | None = None, *, status: StatusChoice = None, task: TaskChoice = None
    ) -> str:
        """The attempts, own output and errors of the chosen tasks, running ones too."""
        self._location.check_private()
        logs = TaskLogs(connection := self._read(), (text := io.StringIO()).write)
        for each in Selection(name, status, task).tasks(connection):
            logs.print(each)
        return text.getvalue()

    def code(self) -> dict[str, dict[str, Any]]:
        """For each id in the column `code`: its submit lines, git commits and package versions."""
        return describe_code(self._read())

    def checkpoint(
        self, task: TaskChoice = None, *, name: str | None = None, status: StatusChoice = None
    ) -> Any:
        """The state that one task has saved last, or None if it has saved none."""
        self._location.check_private()
        chosen = Selection(name, status, task).one(connection := self._read())
        return Outcomes(connection).checkpoint(chosen)

    def wait(
        self,
        name: str | None = None,
        timeout: Duration | None = None,
        *,
        status: StatusChoice = None,
        task: TaskChoice = None,
    ) -> dict[str, Any]:
        """Wait for the tasks to settle, keeping a manager alive meanwhile. Returns the status."""
        seconds, selection = seconds_to_wait(timeout), Selection(name, status, task)
        with time_limit(seconds):
            with open_client(self._location) as client:
                control.wait(client, selection, seconds)
            return self.status(name)

    def resume(
        self,
        name: str | None = None,
        *,
        status: StatusChoice = None,
        task: TaskChoice = None,
        force: bool = False,
        **options: Any,
    ) -> None:
        """Retry failed tasks, undo a cancel, or go on after a stop; with `force`, redo the chosen
        tasks. `options` are named as in a profile. Returns once a job is queued."""
        with open_client(self._location) as client:
            split = split_options(options, "resume", FIXED_ON_RESUME)
            resume(client, Selection(name, status, task), force=force, **split)
            client.detach()

    def cancel(
        self,
        name: str | None = None,
        *,
        failed: bool = False,
        status: StatusChoice = None,
        task: TaskChoice = None,
    ) -> None:
        """Cancel the unfinished tasks, and the jobs if that leaves them nothing to do.

        `resume` skips those that were chosen by `status` or `task`. `failed` is that status.
        """
        selection = Selection(name, status, task, failed)
        with open_client(self._location) as client:
            control.cancel_and_leave(client, selection)

    def pause(self) -> None:
        """Have running tasks save, and release the jobs. Returns when those have gone."""
        with open_client(self._location) as client:
            control.pause(client)

    def debug(
        self, task: TaskChoice = None, *, name: str | None = None, status: StatusChoice = None
    ) -> bool:
        """Run one task in this terminal, by default the first that failed, and open the debugger
        where it raises. Returns whether it has succeeded."""
        return debug(self._location, Selection(name, status, task)) == 0

    def clean(self, *, dry_run: bool = False) -> int:
        """Remove the files that no result needs. Returns how many bytes that frees."""
        with open_client(self._location) as client:
            return _told(disk.clean(client, dry_run=dry_run))

    def forget(
        self, name: str | None = None, *, status: StatusChoice = None, task: TaskChoice = None
    ) -> int:
        """Remove the chosen tasks with their values, without asking. Returns how many they were."""
        with open_client(self._location) as client:
            tasks, freed = disk.forget(client, Selection(name, status, task))
        _told(freed)
        return len(tasks)

    def _read(self) -> Connection:
        return self._location.connect(with_unaccepted=True)

    def __repr__(self) -> str:
        return f"Run({str(self._location.id)!r})"

    def _repr_html_(self) -> str:
        return notebook.status_html(repr(self), self.status())


def _told(freed: disk.Freed) -> int:
    if freed.held_back:
        say(freed.held_back)
    return freed.size


def status_of(location: Location, selection: Selection) -> dict[str, Any]:
    if selection.is_narrow:
        return location.call(_narrow_status, location.directory, selection)
    return location.status(selection.name)


def _narrow_status(directory: RunDirectory, selection: Selection) -> dict[str, Any]:
    chosen = _summarize(Location(directory).connect(with_unaccepted=True), selection)
    return read_status(directory, selection.name, chosen)


def _summarize(connection: Connection, selection: Selection) -> Chosen:
    state, tasks = connection.state, selection.tasks(connection)
    counts: defaultdict[str, Counter[str]] = defaultdict(lambda: Counter(dict.fromkeys(COUNTED, 0)))
    for group in tasks.groups():
        if (word := group[0].status.value) in COUNTED:
            counts[state.submissions[group[0].submission].name][word] += len(group)
    keys = (key for chunk in tasks.with_status(OPEN).chunks() for key in chunk.keys())  # noqa: SIM118
    running = [running_task(state, state.table[key]) for key in keys if key in state.table.running]
    for each in running:
        counts[each.name].update(running=1, waiting=-1)
    by_name = {name: dict(count) for name, count in counts.items()}
    return Chosen(by_name, sorted(running, key=lambda each: each.since))
