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
from hpcdispatch.files import is_absent
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Blob, Submission, Verdict, Withdrawn
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task_table import Status, Task
from hpcdispatch.options import changed, restored, stored
from hpcdispatch.settings import TaskOptions
from hpcdispatch.units import count_of

_MANAGER_TIMEOUT = 10


def cancel(client: Client, name: str | None) -> int:
    """Withdraw unfinished tasks and, if that leaves none, the jobs. Returns how many tasks."""
    with client.connection.lock:
        state = client.connection.refresh()
        tasks = [task for task in state.table.named(name) if task.status is Status.OPEN]
        jobs, everything = state.live_jobs(), len(tasks) == state.table.totals[Status.OPEN]
        if tasks or (everything and jobs) or state.serves_cluster:
            rounds = [(task.key, task.round) for task in tasks]
            client.connection.append(Withdrawn(rounds, len(state.submissions), everything))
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
        named = client.connection.refresh().table.named(name)
        if rounds := [(t.key, t.round_to_run) for t in named if t.status is Status.FAILED]:
            client.connection.append(Withdrawn(rounds, submissions=0))
    return len(rounds)


def cancel_waiting(client: Client) -> None:
    """Withdraw the awaited tasks that have not started."""
    with client.connection.lock:
        state = client.connection.refresh()
        tasks = [state.table[key] for key in client.watcher.awaited - state.table.running.keys()]
        if rounds := [(task.key, task.round) for task in tasks if task.status is Status.OPEN]:
            client.connection.append(Withdrawn(rounds, len(state.submissions)))
    client.watcher.catch_up()


def resume(
    client: Client,
    name: str | None = None,
    *,
    scheduler: str | None = None,
    job_options: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
    task_options: Mapping[str, Any] = {},
    failed_only: bool = False,
) -> list[Task]:
    """Retry failed tasks, undo a standing cancel, and follow all that is unfinished."""
    with client.connection.lock:
        state = client.connection.refresh()
        tasks = _unfinished(state, name)
        TaskOptions(**task_options)
        if not (tasks and state.config):
            return []
        directory = RunDirectory(client.connection.path)
        submissions = {id_: state.submissions[id_] for id_ in {task.submission for task in tasks}}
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

        failed = sum(task.status is Status.FAILED for task in tasks)
        _add_again(client, tasks, submission_for)
        say(
            f"Resuming {count_of(len(tasks), 'task')}, of which {failed:,} had failed, with the "
            "code as it was submitted. To run edited code, submit again instead."
        )
        client.watcher.follow(tasks)
        return tasks


def _unfinished(state: RunState, name: str | None) -> list[Task]:
    """The tasks to resume: those of that name, and those that depend on its failed ones."""
    named = state.table.named(name)
    if name is not None:
        failed_with = state.table.with_dependants(t.key for t in named if t.status is Status.FAILED)
        wanted = failed_with.union(task.key for task in named)
        named = [task for task in state.table.named(None) if task.key in wanted]
    cancelled = state.recently_cancelled()
    tasks = [t for t in named if t.status in (Status.OPEN, Status.FAILED) or t in cancelled]
    if superseded := {task for task in tasks if _would_overwrite(state, task)}:
        say(
            f"Skipping {count_of(len(superseded), 'task')} whose outputs later tasks have "
            "made. To run such a task all the same, submit it again."
        )
    return [task for task in tasks if task not in superseded]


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
    outputs = task.details.outputs if task.details and task.status is not Status.OPEN else []
    return any(is_taken_over(state, task, path) for path in outputs)


def _add_again(
    client: Client, tasks: list[Task], submission_for: Callable[[Task], Submission]
) -> None:
    """Add the tasks again. A submission that is not the stored one is journalled with a new id."""
    number, submissions = client.connection.register(), client.state.submissions
    copies: dict[int, Submission] = {}
    buffer, records = TaskBuffer(), []
    for task in tasks:
        old, new, details = submissions[task.submission], submission_for(task), task.details
        if new is not old:
            if id(new) not in copies:
                copies[id(new)] = replace(new, id=(number, len(copies)))
            new = copies[id(new)]
            details = moved_details(details, old.code.directory, new.code.directory)
        if task.status is not Status.OPEN or new is not old:
            place = new.id, task.round_to_run, task.origin.after
            if buffer.add(*place, task.key, task.arguments or b"", details):
                records += buffer.take()
    client.connection.append(*copies.values(), *records, *buffer.take())


def _failed_by_itself(task: Task) -> bool:
    verdict = task.outcome and task.outcome.verdict
    return task.status is Status.FAILED and verdict is not Verdict.DEPENDENCY_FAILED
