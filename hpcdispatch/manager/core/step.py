"""One round of decisions about jobs: judge those that ended, place tasks, then resize the pool."""

from __future__ import annotations

import math
from collections.abc import Callable

from hpcdispatch.journal.records import Job, JobState
from hpcdispatch.manager.core.jobs.autoscale import Capacity
from hpcdispatch.manager.core.jobs.cluster_autoscale import ClusterCapacity
from hpcdispatch.manager.core.jobs.exits import Endings
from hpcdispatch.manager.core.jobs.throttle import Hiring
from hpcdispatch.manager.core.jobs.tracker import Roster
from hpcdispatch.manager.core.messages import Errand
from hpcdispatch.manager.core.recorder import Books
from hpcdispatch.manager.core.tasks.outcomes import TaskPolicy
from hpcdispatch.manager.core.tasks.placement import Placement

_WIND_DOWN_PATIENCE = 90.0


class JobPolicy:
    def __init__(
        self,
        books: Books,
        tasks: TaskPolicy,
        now: float,
        *,
        new_name: Callable[[], str],
        log_tail: Callable[[Job], str],
        own_job: str | None = None,
    ) -> None:
        """`own_job` is the job in which this manager runs, if any."""
        self.roster = Roster(books, tasks, now, own_job)
        self._placement = Placement(books, tasks)
        hiring = Hiring(books, self.roster, new_name)
        self.cluster = (
            ClusterCapacity(books, tasks, self.roster, hiring) if books.state.scaled else None
        )
        self._capacity = self.cluster or Capacity(
            books, tasks, self._placement, self.roster, hiring
        )
        self.endings = Endings(
            books, tasks, self.roster, self._capacity.needed_pools, log_tail, now
        )
        self._books, self._state, self._tasks = books, books.state, tasks
        self._asks = self._state.asks
        self._winding_down_since: float | None = None
        self._inherited = [
            w for w in self.roster if w.job.id and w.job.state is not JobState.PENDING
        ]
        self._began = self._stepped_at = now

    def step(self, now: float) -> list[Errand]:
        if now - self._stepped_at > _WIND_DOWN_PATIENCE / 3:
            self._winding_down_since = None  # We were held up, so start the wait again.
        self._stepped_at = now
        if self._asks != self._state.asks:
            self._asks = self._state.asks
            self.roster.try_again()
        self.roster.adopt(now)
        self.roster.note_greetings(now)
        if self._may_overlook_assignments(now):
            return self.roster.errands(now, self._hurried_interval(now))
        self.endings.judge(now)
        self._tasks.step(now)
        self._placement.assign(now)
        submission = self._capacity.step(now)
        if self._state.has_work or self._capacity.keeps_jobs():
            self._winding_down_since = None
        elif self._winding_down_since is None:
            self._winding_down_since = now
        errands = self.roster.errands(now, self._hurried_interval(now))
        return [submission, *errands] if submission else errands

    def _may_overlook_assignments(self, now: float) -> bool:
        """What a node took from the last manager may not show in its journal yet."""
        self._inherited = [
            watch
            for watch in self._inherited
            if not (watch.job.settled or (watch.exit_status is not None and not watch.nodes))
            and not (watch.nodes and all(n.has_replied or n.has_left for n in watch.nodes.values()))
        ]
        return (
            bool(self._inherited and self._state.has_work)
            and now < self._began + self._books.file_latency
        )

    def is_over(self, now: float) -> bool:
        if self._winding_down_since is None:
            return False
        if self.roster.watches and now - self._winding_down_since > _WIND_DOWN_PATIENCE:
            ids = " ".join(watch.job.id or watch.job.name for watch in self.roster)
            self._books.tell(f"These jobs may still be in the queue; cancel them by hand: {ids}")
            return True
        return not self.roster.watches

    def _hurried_interval(self, now: float) -> float:
        """At the very end a few quick polls make sure that no job is left behind."""
        is_awaited = (
            w.is_live and not w.is_cancelled and not self.roster.is_own(w) for w in self.roster
        )
        if self._winding_down_since is None or any(is_awaited):
            return math.inf
        return max(0.5, (now - self._winding_down_since) / 2)
