"""Withdrawing tasks, and with the last of them the jobs."""

from __future__ import annotations

from collections import defaultdict

from hpcdispatch.client.selection import named_tasks
from hpcdispatch.client.session import Session
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.records import (
    Withdrawn,
)
from hpcdispatch.journal.state import Status
from hpcdispatch.schedulers import queue_of
from hpcdispatch.schedulers.queue import QueueError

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
