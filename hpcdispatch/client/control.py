"""Resuming and cancelling: what a client can do to tasks that are already in the journal."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

import hpcdispatch
from hpcdispatch.client.additions import Additions
from hpcdispatch.client.checks import check_fit
from hpcdispatch.client.console import say
from hpcdispatch.client.session import Session
from hpcdispatch.engines import check_installed
from hpcdispatch.engines.addresses import interface_address
from hpcdispatch.errors import DispatchError, UsageError, suggest
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import (
    Asked,
    Pool,
    Submission,
    SubmissionId,
    Verdict,
    Withdrawn,
)
from hpcdispatch.journal.state import RunState, Status, Task
from hpcdispatch.options import changed, declared, restored, stored
from hpcdispatch.schedulers import BY_NAME, default_scheduler, merge_pools, queue_of, scheduler_of
from hpcdispatch.schedulers.base import FOR_RUNNERS, Scheduler
from hpcdispatch.schedulers.existing import Existing
from hpcdispatch.schedulers.queue import QueueError
from hpcdispatch.schedulers.quoting import shell
from hpcdispatch.settings import RunSettings, TaskOptions
from hpcdispatch.units import count_of

_MANAGER_PATIENCE = 10


def make_ask(directory: RunDirectory, schedulers: list[Scheduler], settings: RunSettings) -> Asked:
    check_settings(settings)
    pools = (pool for each in schedulers for pool in each._pools(directory, settings, Path.cwd()))
    return Asked(stored(settings), merge_pools(pools))


def check_settings(settings: RunSettings) -> None:
    check_installed(settings.backend)
    if settings.head_interface and settings.manager == "here":
        interface_address(settings.head_interface, "head_interface")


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
        if tasks or (everything and jobs) or state.serves_cluster:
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
        if name is not None:
            failed_with = state.with_dependants(t.key for t in named if t.status is Status.FAILED)
            wanted = failed_with.union(task.key for task in named)
            named = [task for task in state.tasks_named(None) if task.key in wanted]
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
        for id_, each in options.items():
            if job_options or task_options or scheduler:
                check_fit(state.submissions[id_].name, each, asked.pools)
        session.ask(asked)
        altered = {
            task
            for task in tasks
            if task_options
            and name in (None, state.submissions[task.submission].name)
            and (_failed_by_itself(task) or not failed_only)
        }
        numbers = itertools.count()
        copies: dict[SubmissionId, Submission] = {}
        for id_ in sorted({task.submission for task in altered}):
            new_id = session.number, next(numbers)
            copies[id_] = replace(state.submissions[id_], id=new_id, options=stored(options[id_]))
        again = [task for task in tasks if task.status is not Status.OPEN or task in altered]
        failed = sum(task.status is Status.FAILED for task in tasks)
        additions, records = Additions(), []
        for task in again:
            id_ = copies[task.submission].id if task in altered else task.submission
            place = id_, task.round_to_run, task.origin.after
            if additions.add(*place, task.key, task.arguments or b"", task.details):
                records += additions.take()
        session.write(*copies.values(), *records, *additions.take())
        say(
            f"Resuming {count_of(len(tasks), 'task')}, of which {failed:,} had failed, with the "
            "code as it was submitted. To run edited code, submit again instead."
        )
        session.follow(tasks)
        return tasks


def _failed_by_itself(task: Task) -> bool:
    verdict = task.outcome and task.outcome.verdict
    return task.status is Status.FAILED and verdict is not Verdict.DEPENDENCY_FAILED


def _ask_again(
    directory: RunDirectory,
    last: Asked,
    kind: str | None,
    job_options: Mapping[str, Any],
    new_settings: Mapping[str, Any],
) -> Asked:
    """Each pool takes those of the options that it knows."""
    settings = changed(restored(RunSettings, last.settings), **new_settings)
    check_settings(settings)
    olds = last.pools[:1] if kind or "hosts" in job_options else last.pools
    schedulers = [_scheduler_again(pool, kind) for pool in olds]
    known = {name for scheduler in schedulers for name in declared(type(scheduler))}
    reshaped = (
        kind or {*job_options} - {"max_jobs", "poll_interval"} or {*new_settings} & {*FOR_RUNNERS}
    )
    pools = []
    for old, scheduler in zip(olds, schedulers, strict=True):
        own = declared(type(scheduler))
        scheduler = changed(
            scheduler, **{k: v for k, v in job_options.items() if k in own or k not in known}
        )
        scheduler._check_available()
        new = scheduler._pools(directory, settings, Path(old.directory))
        is_valid = old.version == hpcdispatch.__version__ and shell(directory.jobs) in old.script
        if is_valid and not reshaped and old.scheduler in BY_NAME:
            new = [replace(old, options=new[0].options)]
        elif old.is_edited:
            raise UsageError(
                "This run's jobs come from a script that was edited by hand, and a new one would "
                "lose those edits. Make the change in that script, or in a new one from "
                "`hpcdispatch script`, and submit it by hand."
            )
        pools += new
    return Asked(stored(settings), merge_pools(pools))


def _scheduler_again(pool: Pool, kind: str | None) -> Scheduler:
    if not kind and pool.scheduler in (*BY_NAME, Existing._kind):
        return scheduler_of(pool)
    new_kind, choice = (BY_NAME[kind], None) if kind else default_scheduler()
    if choice:  # The pool was an allocation, which ended with its job.
        say(choice)
    kept = {k: v for k, v in pool.options.items() if k in declared(new_kind)}
    return restored(new_kind, kept)
