"""Resuming and cancelling: what a client can do to tasks that are already in the journal."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

import hpcdispatch
from hpcdispatch.client.checks import check_fit
from hpcdispatch.client.console import say
from hpcdispatch.client.session import Session
from hpcdispatch.client.submitter import CHUNK
from hpcdispatch.engines import check_installed
from hpcdispatch.engines.addresses import interface_address
from hpcdispatch.errors import DispatchError, UsageError, suggest
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Added, Asked, Submission, SubmissionId, Withdrawn
from hpcdispatch.journal.state import RunState, Status, Task
from hpcdispatch.options import changed, declared, restored, stored
from hpcdispatch.schedulers import BY_NAME, default_scheduler, queue_of, scheduler_of
from hpcdispatch.schedulers.base import FOR_RUNNERS, Scheduler
from hpcdispatch.schedulers.queue import QueueError
from hpcdispatch.schedulers.quoting import shell
from hpcdispatch.settings import RunSettings, TaskOptions
from hpcdispatch.units import count_of

_MANAGER_PATIENCE = 10


def make_ask(
    directory: RunDirectory, scheduler: Scheduler, settings: RunSettings, cwd: Path
) -> Asked:
    check_installed(settings.backend)
    if settings.head_interface and settings.manager == "here":
        interface_address(settings.head_interface, "head_interface")
    return Asked(stored(settings), scheduler._pool(directory, settings, cwd))


def check_name(name: str | None, known: set[str]) -> None:
    if name is not None and name not in known:
        raise UsageError(f"The run has no tasks named {name!r}. {suggest(name, known)}")


def named_tasks(state: RunState, name: str | None, *, old: bool = False) -> list[Task]:
    check_name(name, {submission.name for submission in state.submissions.values()})
    return state.tasks_named(name, old=old)


def cancel(session: Session, name: str | None) -> int:
    """Withdraw unfinished tasks and, if that leaves none, the jobs. Returns how many tasks."""
    with session.lock:
        state = session.replay.refresh().state
        tasks = [task for task in named_tasks(state, name) if task.status is Status.OPEN]
        jobs, everything = state.live_jobs(), len(tasks) == state.totals[Status.OPEN]
        if tasks or (everything and jobs):
            rounds = [(task.key, task.round) for task in tasks]
            session.write(Withdrawn(rounds, len(state.submissions), everything))
            session.sync()
    if everything:
        for job in jobs:
            session.directory.job(job.name).mark_cancelled()
        if not session.tidy(_MANAGER_PATIENCE):
            if session.steward.watch.silence > _MANAGER_PATIENCE / 2:
                _cancel_jobs(session)
            else:
                session.tidy()
    return len(tasks)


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
        named = named_tasks(state, name)
        changed(TaskOptions(), **task_options)
        cancelled = state.recently_cancelled()
        tasks = [t for t in named if t.status in (Status.OPEN, Status.FAILED) or t in cancelled]
        if not (tasks and state.asked):
            return []
        asked = _ask_again(session.directory, state.asked, scheduler, job_options, settings)
        options = {
            id_: changed(restored(TaskOptions, state.submissions[id_].options), **task_options)
            for id_ in {task.submission for task in tasks}
        }
        for each in options.values():
            check_fit(each, scheduler_of(asked.pool))
        session.ask(asked)
        altered = {
            t for t in tasks if task_options and (t.status is Status.FAILED or not failed_only)
        }
        numbers = itertools.count()
        copies: dict[SubmissionId, Submission] = {}
        for id_ in sorted({task.submission for task in altered}):
            new_id = session.number, next(numbers)
            copies[id_] = replace(state.submissions[id_], id=new_id, options=stored(options[id_]))
        again = [task for task in tasks if task.status is not Status.OPEN or task in altered]
        failed = sum(task.status is Status.FAILED for task in tasks)
        records = _added_again(
            again, lambda t: copies[t.submission].id if t in altered else t.submission
        )
        session.write(*copies.values(), *records)
        say(
            f"Resuming {count_of(len(tasks), 'task')}, of which {failed:,} had failed, with the "
            "code as it was submitted. To run edited code, submit again instead."
        )
        session.follow(tasks)
        return tasks


def _added_again(
    tasks: Iterable[Task], submission_of: Callable[[Task], SubmissionId]
) -> list[Added]:
    """Records that open these tasks again if they have settled, under the given submissions."""
    groups: defaultdict[tuple[SubmissionId, int, str | None], list[Task]] = defaultdict(list)
    for task in tasks:
        groups[submission_of(task), task.round_to_run, task.label].append(task)
    return [
        Added(
            submission, round_, [t.key for t in chunk], [t.arguments or b"" for t in chunk], label
        )
        for (submission, round_, label), group in groups.items()
        for chunk in (group[start : start + CHUNK] for start in range(0, len(group), CHUNK))
    ]


def _ask_again(
    directory: RunDirectory,
    last: Asked,
    kind: str | None,
    job_options: Mapping[str, Any],
    new_settings: Mapping[str, Any],
) -> Asked:
    settings = changed(restored(RunSettings, last.settings), **new_settings)
    scheduler = scheduler_of(last.pool)
    if kind or last.pool.scheduler not in BY_NAME:  # An allocation ends with its job.
        new_kind, choice = (BY_NAME[kind], None) if kind else default_scheduler()
        if choice:
            say(choice)
        kept = {k: v for k, v in stored(scheduler).items() if k in declared(new_kind)}
        scheduler = restored(new_kind, kept)
    scheduler = changed(scheduler, **job_options)
    scheduler._check_available()
    asked = make_ask(directory, scheduler, settings, Path(last.pool.directory))
    is_valid = (
        last.pool.version == hpcdispatch.__version__ and shell(directory.jobs) in last.pool.script
    )
    reshaped = (
        kind or {*job_options} - {"max_jobs", "poll_interval"} or {*new_settings} & {*FOR_RUNNERS}
    )
    if is_valid and not reshaped and last.pool.scheduler in BY_NAME:
        return replace(asked, pool=replace(last.pool, options=asked.pool.options))
    if last.pool.is_edited:
        raise UsageError(
            "This run's jobs come from a script that was edited by hand, and a new one would "
            "lose those edits. Make the change in that script, or in a new one from "
            "`hpcdispatch script`, and submit it by hand."
        )
    return asked
