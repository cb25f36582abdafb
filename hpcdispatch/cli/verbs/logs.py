import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.output import printable
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.client.views.status import read_status
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Job, Outcome, Verdict
from hpcdispatch.journal.task import Status, Task, Tasks
from hpcdispatch.schedulers import job_logs
from hpcdispatch.timers import Every

_FOLLOW_PERIOD = 0.5


@click.command("logs")
@flags.run_argument
@flags.name_flag
@click.option("--failed", is_flag=True, help="The output and error of each failed task.")
@click.option("--task", "task_id", metavar="ID", help="A task's: by id, name or NAME=VALUE,...")
@click.option("--job", "job_id", metavar="ID", help="One job's log.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing until there can be no more.")
def command(
    run_dir: str,
    name: str | None,
    failed: bool,
    task_id: str | None,
    job_id: str | None,
    follow: bool,
) -> None:
    """Print what the jobs and their tasks printed, or why tasks failed.

    \b
    hpcdispatch logs run --failed
    hpcdispatch logs run --task T=2.2,L=16
    """
    if failed + bool(task_id) + bool(job_id) > 1:
        raise UsageError("Give only one of --failed, --task and --job.")
    logs = _Logs(RunDirectory(run_dir).check(), name)
    if task_id:
        show = logs.of_tasks(logs.find_tasks(task_id))
    else:
        show = logs.of_failures if failed else logs.of_jobs(job_id)
    goes_on, check_run = follow, Every(2)
    while show() and goes_on:
        time.sleep(_FOLLOW_PERIOD)
        if check_run(time.monotonic()):
            goes_on = read_status(logs.directory, name)["state"] == "running"
        logs.connection.refresh()
    if failed and not logs.printed:
        say("No task has failed.")


def _describe_attempt(outcome: Outcome) -> str:
    where = f" on {outcome.host}" if outcome.host else ""
    return f"attempt {outcome.attempt.number}{where}: {outcome.verdict.value} {outcome.error or ''}"


class _Logs:
    """Prints logs. Each `of_` view prints what is new, and returns whether more may come."""

    def __init__(self, directory: RunDirectory, name: str | None) -> None:
        self.directory, self.connection = directory, Connection(directory, with_unaccepted=True)
        self.printed: set[tuple[bytes, int, Status]] = set()
        self._state = self.connection.state
        self._tasks = self._state.table.named(name)
        self._has_listed = False
        self._name = name
        self._outcomes = Outcomes(self.connection)
        self._offsets: dict[Path, int] = {}
        self._heading: str | None = None

    def find_tasks(self, wanted: str) -> Sequence[Task]:
        self.directory.check_private()
        table, submissions = self._state.table, self._state.submissions
        labelled = (t for t in table.select(where=lambda f: not f.is_plain) if t.label == wanted)
        by_id = table.index.starting_with(wanted) if re.fullmatch("[0-9a-f]+", wanted) else ()
        named = table.of_submissions(
            {id_ for id_, each in submissions.items() if each.name == wanted}
        )
        found = self._own(Tasks(table, sorted({*by_id, *(task.number for task in labelled)})))
        found = found or self._own(named)
        if not found and "=" in wanted:
            found = Tasks.of(table, self._with_params(wanted))
        if not found:
            raise UsageError(
                f"No task matches {wanted!r}. Give an id from `status` or a future's key, a "
                "name, or parameters as `results` shows them, like T=2.2,L=16."
            )
        return found

    def _own(self, tasks: Tasks) -> Tasks:
        current = (t for t in tasks if t.status not in (Status.REPLACED, Status.UNKNOWN))
        return Tasks.of(tasks.table, filter(self._is_named, current))

    def _is_named(self, task: Task) -> bool:
        return self._name in (None, self._state.submissions[task.submission].name)

    def _with_params(self, wanted: str) -> Iterator[Task]:
        pairs = {pair.strip() for pair in wanted.split(",")}
        for task in self._tasks:
            if (
                has := {f"{k}={v}" for k, v in self._params(task).items()}
            ) >= pairs or wanted in has:
                yield task

    def of_tasks(self, tasks: Sequence[Task]) -> Callable[[], bool]:
        def show() -> bool:
            for task in tasks:
                self._print_task(task)
                # It keeps its own output only if it comes to an orderly end.
                verdict = task.outcome and task.outcome.verdict
                kept_output = verdict in (Verdict.DONE, Verdict.RAISED)
                job = self._state.table.running.get(task.key) or task.job
                if job in self._state.jobs and (task.status is Status.OPEN or not kept_output):
                    self._print_job(self._state.jobs[job])
            return any(task.status is Status.OPEN for task in tasks)

        return show

    def of_failures(self) -> bool:
        self.directory.check_private()
        changes = self._state.table.take_changes()
        for task in changes if self._has_listed else self._state.table.select(Status.FAILED):
            if task.status is Status.FAILED and self._is_named(task):
                self._print_task(task)
        self._has_listed = True
        return True

    def of_jobs(self, job_id: str | None) -> Callable[[], bool]:
        def chosen() -> list[Job]:
            jobs = [job for job in self._state.jobs.values() if job.id]
            if job_id:
                return [job for job in jobs if job_id in (job.id, job.name, job.number)]
            return [j for j in jobs if self._name is None or j.name in used or not j.settled]

        def show() -> bool:
            for job in chosen():
                self._print_job(job)
            return not job_id or not all(job.settled for job in chosen())

        used = {task.job for task in self._tasks} if self._name and not job_id else set()
        if job_id and not chosen():
            raise UsageError(
                f"The run has no job {job_id}. `hpcdispatch status {self.directory}` lists them."
            )
        return show

    def _params(self, task: Task) -> dict[str, Any]:
        with suppress(Exception):
            return self._outcomes.params(task)
        return {}

    def _print_heading(self, heading: str) -> None:
        if heading != self._heading:
            self._heading = heading
            click.secho(printable(f"== {heading}"), bold=True)

    def _print_task(self, task: Task) -> None:
        if (task.key, task.round, task.status) in self.printed:
            return
        self.printed.add((task.key, task.round, task.status))
        params = ", ".join(f"{name}={value!r:.200}" for name, value in self._params(task).items())
        job = self._state.jobs.get(self._state.table.running.get(task.key) or task.job or "")
        status = self._outcomes.status(task)
        self._print_heading(
            f"task {task.key.hex()}: {self._state.submissions[task.submission].name}({params}), "
            + (f"{status} in job {job.id}" if job else status)
            + (f" on {task.host}" if task.host and task.status is not Status.OPEN else "")
        )
        past = task.past_attempts
        lines = list(map(_describe_attempt, past))
        lines.append(self._outcomes.output(task))
        if task.outcome and task.status is Status.FAILED:
            lines.append(task.outcome.traceback or task.outcome.error or "")
            if job and task.outcome.verdict is not Verdict.RAISED:
                lines.append(
                    f"For what it printed: hpcdispatch logs {self.directory} --job {job.id}"
                )
        for line in filter(None, lines):
            click.echo(printable(line.rstrip()))

    def _print_job(self, job: Job) -> None:
        for path in job_logs(self.directory, job):
            is_first = path not in self._offsets and path.name == "log"
            offset = self._offsets.setdefault(path, 0)
            if is_first:
                self._print_heading(f"job {job.id}: {job.reason or job.state.value}")
            with suppress(FileNotFoundError), path.open("rb") as log:
                if log.seek(0, 2) > offset:
                    self._print_heading(f"job {job.id}: {job.reason or job.state.value}")
                    log.seek(offset)
                    shutil.copyfileobj(log, sys.stdout.buffer)
                    self._offsets[path] = log.tell()
                    sys.stdout.buffer.flush()
