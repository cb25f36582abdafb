import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from hpcdispatch.cli import flags
from hpcdispatch.client.location import Location
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.task_logs import TaskLogs
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.records import Job
from hpcdispatch.journal.stats import gist_of
from hpcdispatch.journal.task import Status, Task, Tasks
from hpcdispatch.journal.task_table import check_name
from hpcdispatch.schedulers import job_logs
from hpcdispatch.timers import Every
from hpcdispatch.units import count_of

_FOLLOW_PERIOD, _BYTES_AT_ONCE = 0.5, 2**22


@click.command("logs")
@flags.run_argument
@flags.selection_flags
@flags.failed_flag
@click.option("--all", "shows_all", is_flag=True, help="With --failed: show every failed task.")
@click.option("--job", "job_id", metavar="ID", help="One job's log.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
def command(
    run_dir: str,
    name: str | None,
    status: tuple[str, ...] | None,
    task: tuple[str, ...] | None,
    failed: bool,
    shows_all: bool,
    job_id: str | None,
    follow: bool,
) -> None:
    """Print what the jobs and their tasks printed, or why tasks failed.

    With --failed it shows the output and traceback of one task for each error.

    \b
    hpcdispatch logs run --failed
    hpcdispatch logs run --task T=2.2,L=16
    """
    selection = Selection(name, status, task, failed)
    is_failed_only = {*(selection.statuses or ())} == {"failed"} and not task
    if job_id and selection.is_narrow:
        raise UsageError("--job shows all the tasks of one job. Drop --failed, --status or --task.")
    if shows_all and "failed" not in (selection.statuses or ()):
        raise UsageError("--all is for --failed. Add that, or drop it.")
    logs = _Logs(flags.located(run_dir).check(), name)
    show: Callable[[], bool]
    if is_failed_only:
        show = logs.of_every_failure if shows_all else logs.of_each_error
    elif selection.is_narrow:
        show = logs.of_tasks(selection.tasks(logs.connection))
    else:
        show = logs.of_jobs(job_id)
    goes_on, check_run = follow, Every(2)
    while show() and goes_on:
        time.sleep(_FOLLOW_PERIOD)
        if check_run(time.monotonic()):
            goes_on = logs.location.status(name)["state"] == "running"
        logs.connection.refresh()
    if selection.is_narrow and not logs.tasks.printed:
        say("No task has failed." if is_failed_only else "No task has that status.")


def _jobs_of(tasks: Tasks) -> set[str | None]:
    unsettled = tasks.with_status(Status.OPEN, Status.CANCELLED).with_facts(lambda f: f.has_history)
    settled = {record.job for chunk in tasks.chunks() for _, record in chunk.endings()}
    return {*settled, *(task.job for task in unsettled)}


class _Logs:
    """Prints logs. Each `of_` view prints what is new, and returns whether more may come."""

    def __init__(self, location: Location, name: str | None) -> None:
        self.location, self.connection = location, location.connect(with_unaccepted=True)
        self._state, self._name = self.connection.state, name
        check_name(name, {each.name for each in self._state.submissions.values()})
        self.tasks = TaskLogs(
            self.connection, partial(click.echo, nl=False), partial(click.style, bold=True)
        )
        self._errors: set[tuple[str, str]] = set()
        self._offsets: dict[Path, int] = {}

    def _is_named(self, task: Task) -> bool:
        return self._name in (None, self._state.submissions[task.submission].name)

    def of_tasks(self, tasks: Tasks) -> Callable[[], bool]:
        self.location.check_private()

        def show() -> bool:
            nonlocal tasks
            is_open = tasks.with_status(Status.OPEN)
            for task in tasks:
                self.tasks.print(task)
            tasks = is_open
            return bool(tasks)

        return show

    def of_every_failure(self) -> bool:
        self.location.check_private()
        changes = self._state.table.take_changes().with_status(Status.FAILED)
        failed = changes if self.tasks.printed else self._state.table.select(Status.FAILED)
        for task in filter(self._is_named, failed):
            self.tasks.print(task)
        return True

    def of_each_error(self) -> bool:
        self.location.check_private()
        table, is_first = self._state.table, not self._errors
        for group in (groups := table.failures.largest(self._name)):
            if (error := (group.name, gist_of(group.error))) not in self._errors:
                self._errors.add(error)
                self.tasks.print(table[bytes.fromhex(group.task)])
                if group.count > 1:
                    click.echo(f"({count_of(group.count - 1, 'more task')} failed alike.)")
        kinds = table.failures.kinds.items()
        total = sum(kind.count for (name, _), kind in kinds if self._name in (None, name))
        if is_first and total > len(groups):
            say(f"That is {len(groups):,} of {total:,} failed tasks. Add --all for every one.")
        return True

    def of_jobs(self, job_id: str | None) -> Callable[[], bool]:
        def chosen() -> list[Job]:
            jobs = [job for job in self._state.jobs.values() if job.id]
            if job_id:
                return [job for job in jobs if job_id in (job.id, job.name, job.number)]
            return [j for j in jobs if self._name is None or j.name in used or not j.settled]

        def show() -> bool:
            self._print_jobs(chosen())
            return not job_id or not all(job.settled for job in chosen())

        used = _jobs_of(self._state.table.named(self._name)) if self._name and not job_id else ()
        if job_id and not chosen():
            raise UsageError(
                f"The run has no job {job_id}. `hpcdispatch status {self.location}` lists them."
            )
        return show

    def _print_jobs(self, jobs: list[Job]) -> None:
        directory, offsets = self.location.directory, self._offsets
        headings = {
            path: f"job {job.id}: {job.reason or job.state.value}"
            for job in jobs
            for path in job_logs(directory, job)
        }
        paths = [*headings]
        while paths:
            parts = self.location.call(_read_on, [(path, offsets.get(path, 0)) for path in paths])
            for path, data in zip(paths, parts, strict=False):
                if data or (path not in offsets and path.name == "log"):
                    self.tasks.print_heading(headings[path])
                    sys.stdout.buffer.write(data)
                    sys.stdout.buffer.flush()
                offsets[path] = offsets.get(path, 0) + len(data)
            paths = paths[len(parts) - (sum(map(len, parts)) == _BYTES_AT_ONCE) :]


def _read_on(places: list[tuple[Path, int]]) -> list[bytes]:
    """What each file has beyond its offset, until that is `_BYTES_AT_ONCE` in all."""
    parts, left = list[bytes](), _BYTES_AT_ONCE
    for path, offset in places:
        parts.append(b"")
        with suppress(FileNotFoundError), path.open("rb") as log:
            log.seek(offset)
            parts[-1] = log.read(left)
        if not (left := left - len(parts[-1])):
            break
    return parts
