"""The jobs of a `Cluster`: as many as were asked for, each replaced before its walltime."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from hpcdispatch.engines.base import Survey
from hpcdispatch.journal.records import Pool
from hpcdispatch.manager.core.jobs.throttle import Hiring
from hpcdispatch.manager.core.jobs.tracker import Roster, Watch
from hpcdispatch.manager.core.messages import Submit
from hpcdispatch.manager.core.recorder import Books
from hpcdispatch.manager.core.tasks.outcomes import TaskPolicy
from hpcdispatch.schedulers import scheduler_of

#: For a job to end by itself once its workers have retired.
_EXIT_PATIENCE = 10.0


@dataclass
class _Life:
    """Of one job, on the manager's clock."""

    #: When its replacement is due to be submitted, and when it is warned of its walltime.
    old_at: float = math.inf
    warned_at: float = math.inf
    #: Since when its runners have been there, and none of its workers.
    empty_since: float = math.inf


class ClusterCapacity:
    def __init__(self, books: Books, tasks: TaskPolicy, roster: Roster, hiring: Hiring) -> None:
        #: Jobs for the head to retire, each with the seconds that its running tasks may yet take.
        self.retirements: list[tuple[str, float]] = []
        self._books, self._state, self._tasks = books, books.state, tasks
        self._roster, self._hiring = roster, hiring
        self._survey, self._has_head = Survey(), False
        self._lives: defaultdict[Watch, _Life] = defaultdict(_Life)
        self._peak, self._peak_at = 0, -math.inf

    def observe(self, survey: Survey) -> None:
        self._survey, self._has_head = survey, True

    def needed_pools(self) -> set[str]:
        return {pool.id for pool in self._books.pools} if self._target else set()

    def keeps_jobs(self) -> bool:
        return False

    def step(self, now: float) -> Submit | None:
        self._follow_load(now)
        for watch in self._roster:
            if watch.is_live and not watch.is_cancelled:
                self._follow(watch, now)
        self._lives = defaultdict(_Life, {w: life for w, life in self._lives.items() if w.is_live})
        if not self._target:
            for watch in self._roster:
                self._cancel(watch)
            return None
        [pool] = self._books.pools
        young = [w for w in self._roster if w.is_wanted and now < self._lives[w].old_at]
        young.sort(key=lambda w: (not w.job.workers, w.job.name not in self._survey.busy))
        for watch in young[self._target :]:
            self._retire(watch, now)
        self._retire_old(pool, now)
        if len(young) < self._target and self._hiring.has_place(pool, list(self._roster), now):
            return self._hiring.submit(pool, now)
        return None

    @property
    def _target(self) -> int:
        scaled = self._state.scaled
        if not (scaled and self._has_head and self._state.has_work):
            return 0
        return min(max(scaled.minimum, math.ceil(self._peak / scaled.workers)), scaled.maximum)

    def _follow_load(self, now: float) -> None:
        """It grows at once, and shrinks after `idle_timeout`."""
        wanted = self._survey.wanted
        if wanted >= self._peak or now - self._peak_at > self._state.settings.idle_timeout:
            self._peak, self._peak_at = wanted, now

    def _follow(self, watch: Watch, now: float) -> None:
        life, workers = self._lives[watch], self._survey.workers.get(watch.job.name, 0)
        if workers > watch.job.workers:
            self._tasks.note_progress(watch.job.name)
        self._roster.update(watch, workers=workers)
        for node in watch.nodes.values():
            if node.hello and node.hello.notice and math.isinf(life.old_at):
                until_warning, warning = node.hello.notice
                # The replacement is likely to wait in the queue as long as this one did.
                lead = 2 * warning + now - watch.queued_since
                life.warned_at = now + until_warning
                life.old_at = life.warned_at - min(lead, until_warning / 2)
            if node.leaving:
                life.old_at, life.warned_at = min(life.old_at, now), min(life.warned_at, now)
        if now > life.warned_at - 1 and watch.job.name in self._survey.busy:
            self._books.tell(
                f"{watch.label} is at its walltime with a task running, which starts afresh "
                "elsewhere. One that is longer than a job never ends: raise the walltime.",
                topic=f"cut off {watch.job.name}",
            )
        life.empty_since = min(life.empty_since, now) if watch.nodes and not workers else math.inf
        patience = max(self._state.settings.takeover_after, 90)
        if now - life.empty_since > (patience if watch.is_wanted else _EXIT_PATIENCE):
            self._roster.cancel(watch)

    def _retire_old(self, pool: Pool, now: float) -> None:
        """The oldest goes when its replacement has come, needs its place, or can come no more."""
        serving = [watch for watch in self._roster if watch.is_wanted and watch.job.workers]
        serving.sort(key=lambda watch: self._lives[watch].warned_at)
        if len(serving) < 2 or now < self._lives[serving[0]].old_at:
            return
        live = [watch for watch in self._roster if watch.is_live]
        is_replaced = len(serving) > self._target
        is_in_the_way = len(serving) == len(live) >= scheduler_of(pool).max_jobs
        is_overdue = self._lives[serving[0]].warned_at <= now
        if is_replaced or is_in_the_way or is_overdue:
            self._retire(serving[0], now)

    def _retire(self, watch: Watch, now: float) -> None:
        watch.dismissed_at = now
        if watch.job.workers:
            self.retirements.append((watch.job.name, self._lives[watch].warned_at - now))
        else:
            self._cancel(watch)

    def _cancel(self, watch: Watch) -> None:
        if watch.is_live:
            watch.is_excused = True
            self._roster.cancel(watch)
