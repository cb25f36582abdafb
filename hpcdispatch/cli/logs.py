from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress

import click

from hpcdispatch.cli import flags
from hpcdispatch.client.console import say
from hpcdispatch.client.control import named_tasks
from hpcdispatch.client.outcomes import Outcomes
from hpcdispatch.client.run import read_state
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Job
from hpcdispatch.journal.state import RunState, Status, Task


@click.command("logs")
@flags.run_argument
@flags.name_flag
@click.option("--failed", is_flag=True, help="The error and traceback of each failed task.")
@click.option("--task", "task_id", metavar="ID", help="One task's attempts, and its job's log.")
@click.option("--job", "job_id", metavar="ID", help="One job's log.")
def command(
    run_dir: str, name: str | None, failed: bool, task_id: str | None, job_id: str | None
) -> None:
    """Print what the jobs and their tasks printed, or why tasks failed.

    \b
    hpcdispatch logs run --failed
    """
    if failed + bool(task_id) + bool(job_id) > 1:
        raise UsageError("Give only one of --failed, --task and --job.")
    directory = RunDirectory(run_dir).check()
    state = read_state(directory)
    tasks = named_tasks(state, name)
    jobs = [job for job in state.jobs.values() if job.id]
    if failed:
        failures = [task for task in tasks if task.status is Status.FAILED]
        _print_tasks(directory, state, failures)
        if not failures:
            say("No task has failed.")
        else:
            say("For what a task printed, give its id to --task.")
    elif task_id:
        found = [t for t in tasks if t.label == task_id or t.key.hex().startswith(task_id)]
        if len(found) != 1:
            raise UsageError(
                f"{len(found)} tasks match {task_id!r}. "
                "`logs --failed` shows ids, as does a future's key."
            )
        _print_tasks(directory, state, found)
        _print_jobs(directory, [job for job in jobs if job.name == found[0].job])
    elif job_id:
        chosen = [job for job in jobs if job_id in (job.id, job.name, job.number)]
        if not chosen:
            raise UsageError(
                f"The run has no job {job_id}. `hpcdispatch status {directory}` lists them."
            )
        _print_jobs(directory, chosen)
    else:
        used = {task.job for task in tasks}
        _print_jobs(directory, [job for job in jobs if name is None or job.name in used])


def _print_tasks(directory: RunDirectory, state: RunState, tasks: Iterable[Task]) -> None:
    directory.check_private()
    outcomes = Outcomes(directory, state)
    for task in tasks:
        params = "..."
        with suppress(Exception):
            params = ", ".join(
                f"{name}={value!r:.60}" for name, value in outcomes.params(task).items()
            )
        job = state.jobs.get(task.job or "")
        where = f" in job {job.id}" if job else ""
        call = f"{state.submissions[task.submission].name}({params})"
        click.secho(f"== task {task.key.hex()}: {call}, {task.status.value}{where}", bold=True)
        for setback in task.setbacks:
            click.echo(
                f"attempt {setback.attempt.number}: {setback.verdict.value} {setback.error or ''}"
            )
        if task.outcome and task.status is Status.FAILED:
            click.echo(task.outcome.traceback or f"{task.outcome.error}\n")


def _print_jobs(directory: RunDirectory, jobs: Iterable[Job]) -> None:
    output = sys.stdout.buffer
    for job in jobs:
        click.secho(f"== job {job.id}: {job.reason or job.state.value}", bold=True)
        for path in directory.job_logs(job):
            with suppress(FileNotFoundError), path.open("rb") as log:
                shutil.copyfileobj(log, output)
        output.flush()
