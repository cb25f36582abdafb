"""Cancelling and resuming the tasks that a run already has."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from hpcdispatch.client.client import Client
from hpcdispatch.client.moves import Move, moved_details
from hpcdispatch.client.run_config import update_config
from hpcdispatch.client.submit.buffer import TaskBuffer
from hpcdispatch.client.submit.checks import check_fit
from hpcdispatch.client.submit.task_files import is_taken_over
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.file_io import is_absent
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Blob, Submission, Verdict, Withdrawn
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Status, Task, Tasks
from hpcdispatch.options import changed, restored, stored
from hpcdispatch.settings import TaskOptions
from hpcdispatch.units import count_of

_MANAGER_TIMEOUT = 10


def cancel(client: Client, name: str | None) -> int:
    """Withdraw unfinished tasks and, if that leaves none, the jobs. Returns how many tasks."""
    with client.connection.lock:
        state = client.connection.refresh()
        tasks = state.table.named(name, Status.OPEN)
        jobs, everything = state.live_jobs(), len(tasks) == state.table.totals[Status.OPEN]
        if tasks or (everything and jobs) or state.serves_cluster:
            _withdraw(client, tasks, len(state.submissions), everything)
            client.connection.sync()
    if everything:
        client.connection.manager.mark_cancelled(jobs)
        if not client.watcher.wait_for_shutdown(_MANAGER_TIMEOUT):
            if client.connection.manager.monitor.silence > 0.9 * _MANAGER_TIMEOUT:
                client.connection.manager.cancel_jobs()
            else:
                client.watcher.wait_for_shutdown()
    return len(tasks)


def cancel_failed(client: Client, name: str | None) -> int:
    """Give up on failed tasks, so that only submitting them again brings them back."""
    with client.connection.lock:
        failed = client.connection.refresh().table.named(name, Status.FAILED)
        _withdraw(client, failed, submissions=0)
    return len(failed)


def cancel_waiting(client: Client) -> None:
    """Withdraw the awaited tasks that have not started."""
    with client.connection.lock:
        state = client.connection.refresh()
        awaited = client.watcher.awaited_tasks().with_status(Status.OPEN)
        waiting = (task for task in awaited if task.key not in state.table.running)
        _withdraw(client, Tasks.of(state.table, waiting), len(state.submissions))
    client.watcher.catch_up()


def _withdraw(client: Client, tasks: Tasks, submissions: int, everything: bool = False) -> None:
    """The last go first, so that none fails because one that it needs was cancelled before it."""
    for chunk in tasks[::-1].chunks():
        rounds = [(task.key, task.round_to_run) for task in reversed(chunk)]
        client.connection.append(Withdrawn(rounds, submissions))
    if everything:
        client.connection.append(Withdrawn([], submissions, everything))


def resume(
    client: Client,
    name: str | None = None,
    *,
    scheduler: str | None = None,
    job_options: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
    task_options: Mapping[str, Any] = {},
    failed_only: bool = False,
) -> Tasks:
    """Retry failed tasks, undo a standing cancel, and follow all that is unfinished."""
    with client.connection.lock:
        state = client.connection.refresh()
        tasks = _unfinished(state, name)
        if TaskOptions(**task_options).unfilled:
            raise UsageError("`resume` fills no placeholders. Give a value, or submit again.")
        if not (tasks and state.config):
            return tasks[:0]
        directory = RunDirectory(client.connection.path)
        submissions = {id_: state.submissions[id_] for id_ in tasks.submissions()}
        _check_stored(directory, submissions.values())
        move = Move(directory, state.config.pools)
        submissions = {id_: move.submission(each) for id_, each in submissions.items()}
        config = update_config(directory, state.config, move, scheduler, job_options, settings)
        options = {
            id_: changed(restored(TaskOptions, each.options), **task_options)
            for id_, each in submissions.items()
        }
        if job_options or task_options or scheduler:
            for id_, each in options.items():
                check_fit(state.submissions[id_].name, each, config.pools)
        client.watcher.configure(config)
        altered = {id_: replace(submissions[id_], options=stored(options[id_])) for id_ in options}

        def submission_for(task: Task) -> Submission:
            is_named = name in (None, submissions[task.submission].name)
            is_altered = task_options and is_named and (_failed_by_itself(task) or not failed_only)
            return (altered if is_altered else submissions)[task.submission]

        failed = len(tasks.with_status(Status.FAILED))
        # Open tasks are added again only if they change, so a large run need not visit them.
        has_moved = any(each is not state.submissions[id_] for id_, each in submissions.items())
        _add_again(client, tasks if task_options or has_moved else _ended(tasks), submission_for)
        say(
            f"Resuming {count_of(len(tasks), 'task')}, of which {failed:,} had failed, with the "
            "code as it was submitted. To run edited code, submit again instead."
        )
        client.watcher.follow(tasks)
        return tasks


def _unfinished(state: RunState, name: str | None) -> Tasks:
    """The tasks to resume: those of that name, and those that depend on its failed ones."""
    table, unfinished = state.table, (Status.OPEN, Status.FAILED, Status.CANCELLED)
    tasks = table.named(name, *unfinished)
    if name is not None and table.links.with_dependencies:
        failed_with = table.links.with_dependants(tasks.with_status(Status.FAILED).keys())
        wanted = {*tasks, *table.with_keys(failed_with)}
        tasks = Tasks.of(table, filter(wanted.__contains__, table.select(*unfinished)))
    if table.totals[Status.CANCELLED]:
        tasks = Tasks.of(table, (task for task in tasks if not _is_given_up(state, task)))
    if superseded := {task for task in _ended(tasks) if _would_overwrite(state, task)}:
        say(
            f"Skipping {count_of(len(superseded), 'task')} whose outputs later tasks have "
            "made. To run such a task all the same, submit it again."
        )
        return Tasks.of(table, (task for task in tasks if task not in superseded))
    return tasks


def _ended(tasks: Tasks) -> Tasks:
    return tasks.with_status(Status.FAILED, Status.CANCELLED)


def _is_given_up(state: RunState, task: Task) -> bool:
    return task.status is Status.CANCELLED and not state.is_recent_cancel(task.facts.cancelled_at)


def _check_stored(directory: RunDirectory, submissions: Iterable[Submission]) -> None:
    """Their files may be purged, and variables are deleted once all their tasks are done."""
    for each in submissions:
        for value in (each.code.function, each.code.modules, each.code.environment):
            if isinstance(value, Blob) and is_absent(path := directory.file_of(value)):
                raise UsageError(
                    f"The tasks of {each.name} cannot be resumed, since {path} is gone. Submit "
                    "the same work again; its finished results are reused."
                )


def _would_overwrite(state: RunState, task: Task) -> bool:
    outputs = task.details.outputs if task.details else []
    return any(is_taken_over(state, task, path) for path in outputs)


def _add_again(client: Client, tasks: Tasks, submission_for: Callable[[Task], Submission]) -> None:
    """Add the tasks again. A submission that is not the stored one is journalled with a new id."""
    number, submissions = client.connection.register(), client.state.submissions
    copies: dict[int, Submission] = {}
    buffer = TaskBuffer()
    for task in tasks:
        old, new, details = submissions[task.submission], submission_for(task), task.details
        if new is not old:
            if id(new) not in copies:
                copies[id(new)] = replace(new, id=(number, len(copies)))
                client.connection.append(copies[id(new)])
            new = copies[id(new)]
            details = moved_details(details, old.code.directory, new.code.directory)
        if task.status is not Status.OPEN or new is not old:
            place = new.id, task.round_to_run, task.after
            if buffer.add(*place, task.key, task.arguments, details):
                client.connection.append(*buffer.take())
    client.connection.append(*buffer.take())


def _failed_by_itself(task: Task) -> bool:
    verdict = task.outcome and task.outcome.verdict
    return task.status is Status.FAILED and verdict is not Verdict.DEPENDENCY_FAILED
