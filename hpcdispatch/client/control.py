"""Withdrawing tasks, and with the last of them the jobs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from hpcdispatch.client.run_config import ask_again
from hpcdispatch.client.selection import named_tasks
from hpcdispatch.client.session import Session
from hpcdispatch.client.submit.buffer import Additions
from hpcdispatch.client.submit.checks import check_fit
from hpcdispatch.client.submit.task_files import is_taken_over
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.records import (
    SubmissionId,
    Verdict,
    Withdrawn,
)
from hpcdispatch.journal.state import RunState, Status, Task
from hpcdispatch.options import changed, restored, stored
from hpcdispatch.schedulers import queue_of
from hpcdispatch.schedulers.queue import QueueError
from hpcdispatch.settings import TaskOptions
from hpcdispatch.units import count_of

_MANAGER_PATIENCE = 10


def cancel(session: Session, name: str | None) -> int:
    """Withdraw unfinished tasks and, if that leaves none, the jobs. Returns how many tasks."""
    with session.lock:
        state = session.replay.refresh().state
        tasks = [task for task in named_tasks(state, name) if task.status is Status.OPEN]
        jobs, everything = state.live_jobs(), len(tasks) == state.totals[Status.OPEN]
        if tasks or (everything and jobs) or state.serves_cluster:
            rounds = [(task.key, task.round) for task in tasks]
            session.write(Withdrawn(rounds, len(state.submissions), everything))
            session.sync()
    if everything:
        for job in jobs:
            session.directory.job(job.name).mark_cancelled()
        if not session.tidy(_MANAGER_PATIENCE):
            if session.keeper.watch.silence > 0.9 * _MANAGER_PATIENCE:
                _cancel_jobs(session)
            else:
                session.tidy()
    return len(tasks)


def cancel_failed(session: Session, name: str | None) -> int:
    """Give up on failed tasks, so that only submitting them again brings them back."""
    with session.lock:
        named = named_tasks(session.replay.refresh().state, name)
        if rounds := [(t.key, t.round_to_run) for t in named if t.status is Status.FAILED]:
            session.write(Withdrawn(rounds, submissions=0))
    return len(rounds)


def cancel_waiting(session: Session) -> None:
    """Withdraw the awaited tasks that have not started."""
    with session.lock:
        state = session.replay.refresh().state
        tasks = [state.tasks[key] for key in session.awaited if key not in state.running]
        if rounds := [(task.key, task.round) for task in tasks if task.status is Status.OPEN]:
            session.write(Withdrawn(rounds, len(state.submissions)))
    session.catch_up()


def _cancel_jobs(session: Session) -> None:
    """For when the manager neither answers nor can be replaced yet."""
    pools: defaultdict[str, list[str]] = defaultdict(list)
    for job in sorted(session.state.live_jobs(), key=lambda job: job.after is None):
        pools[job.pool] += [job.id] if job.id else []
    for pool, ids in pools.items():
        try:
            if ids:
                queue_of(session.state.pools[pool], session.directory).cancel(ids)
        except QueueError as error:
            raise DispatchError(
                f"The tasks are cancelled, but not their jobs: {' '.join(ids)}. Those leave as "
                f"soon as they run, or cancel them by hand. {error}"
            ) from None


def resume(
    session: Session,
    name: str | None = None,
    *,
    scheduler: str | None = None,
    job_options: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
    task_options: Mapping[str, Any] = {},
    failed_only: bool = False,
) -> list[Task]:
    """Retry failed tasks, undo a standing cancel, and follow all that is unfinished."""
    with session.lock:
        state = session.replay.refresh().state
        tasks = _unfinished(state, name)
        TaskOptions(**task_options)
        if not (tasks and state.asked):
            return []
        asked = ask_again(session.directory, state.asked, scheduler, job_options, settings)
        options = {
            id_: changed(restored(TaskOptions, state.submissions[id_].options), **task_options)
            for id_ in {task.submission for task in tasks}
        }
        if job_options or task_options or scheduler:
            for id_, each in options.items():
                check_fit(state.submissions[id_].name, each, asked.pools)
        session.ask(asked)
        altered = {
            task
            for task in tasks
            if task_options
            and name in (None, state.submissions[task.submission].name)
            and (_failed_by_itself(task) or not failed_only)
        }
        failed = sum(task.status is Status.FAILED for task in tasks)
        _add_again(session, tasks, altered, options)
        say(
            f"Resuming {count_of(len(tasks), 'task')}, of which {failed:,} had failed, with the "
            "code as it was submitted. To run edited code, submit again instead."
        )
        session.follow(tasks)
        return tasks


def _unfinished(state: RunState, name: str | None) -> list[Task]:
    """Those of that name, and of any name if they depend on one of these that failed."""
    named = named_tasks(state, name)
    if name is not None:
        failed_with = state.with_dependants(t.key for t in named if t.status is Status.FAILED)
        wanted = failed_with.union(task.key for task in named)
        named = [task for task in state.tasks_named(None) if task.key in wanted]
    cancelled = state.recently_cancelled()
    tasks = [t for t in named if t.status in (Status.OPEN, Status.FAILED) or t in cancelled]
    if superseded := {task for task in tasks if _would_overwrite(state, task)}:
        say(
            f"Passing over {count_of(len(superseded), 'task')} whose outputs later tasks have "
            "made. To run such a task all the same, submit it again."
        )
    return [task for task in tasks if task not in superseded]


def _would_overwrite(state: RunState, task: Task) -> bool:
    outputs = task.details.outputs if task.details and task.status is not Status.OPEN else []
    return any(is_taken_over(state, task, path) for path in outputs)


def _add_again(
    session: Session,
    tasks: list[Task],
    altered: set[Task],
    options: Mapping[SubmissionId, TaskOptions],
) -> None:
    """The altered ones move to copies of their submissions, which have the new options."""
    submissions = session.state.submissions
    copies = {
        id_: replace(submissions[id_], id=(session.number, number), options=stored(options[id_]))
        for number, id_ in enumerate(sorted({task.submission for task in altered}))
    }
    additions, records = Additions(), []
    for task in tasks:
        if task.status is not Status.OPEN or task in altered:
            id_ = copies[task.submission].id if task in altered else task.submission
            place = id_, task.round_to_run, task.origin.after
            if additions.add(*place, task.key, task.arguments or b"", task.details):
                records += additions.take()
    session.write(*copies.values(), *records, *additions.take())


def _failed_by_itself(task: Task) -> bool:
    verdict = task.outcome and task.outcome.verdict
    return task.status is Status.FAILED and verdict is not Verdict.DEPENDENCY_FAILED
