"""When a pool may be sent another job: the brake, the queue's refusals and `max_jobs`."""

from __future__ import annotations

from collections.abc import Callable

from hpcdispatch.journal.records import Job, Pool
from hpcdispatch.manager.core.jobs.breaker import holds_back
from hpcdispatch.manager.core.jobs.tracker import Roster, Watch
from hpcdispatch.manager.core.messages import Submit
from hpcdispatch.manager.core.recorder import Books
from hpcdispatch.schedulers import scheduler_of

#: From the end of a job's script until the queue no longer counts the job.
_EXIT_GRACE = 1.0


class Hiring:
    def __init__(self, books: Books, roster: Roster, new_name: Callable[[], str]) -> None:
        self._books, self._state, self._roster = books, books.state, roster
        self._new_name = new_name

    def can_submit(self, pool: Pool, now: float) -> bool:
        return self._roster.can_submit(pool.id, now) and not self._books.has_given_up_on(pool.id)

    def has_place(self, pool: Pool, jobs: list[Watch], now: float) -> bool:
        """Whether one more may join these jobs of the pool."""
        # A job that ended without progress may yet put the brake on.
        if any(not (w.is_live or w.job.settled or w.made_progress) for w in jobs):
            return False
        if holds_back(self._state.brake(pool.id), jobs, now - self._roster.failed_at[pool.id]):
            return False
        in_queue = [w for w in jobs if not w.job.gone and now < w.vacated_at + _EXIT_GRACE]
        return self.can_submit(pool, now) and len(in_queue) < scheduler_of(pool).max_jobs

    def submit(self, pool: Pool, now: float, after: str | None = None) -> Submit:
        is_probe = bool(self._state.brake(pool.id).delay)
        return self._roster.submit(Job(self._new_name(), pool.id, probe=is_probe, after=after), now)
