"""How many jobs there should be: no more than the waiting work can fill."""

from __future__ import annotations

import math
from collections.abc import Callable

from hpcdispatch.journal.records import Job
from hpcdispatch.manager import brake
from hpcdispatch.manager.books import Books
from hpcdispatch.manager.errands import Submit
from hpcdispatch.manager.roster import Roster, Watch
from hpcdispatch.manager.task_policy import TaskPolicy

#: How long a job is kept for tasks that other nodes may yet give back.
_SPARE_GRACE = 5.0
_PENDING_GRACE = 30.0
#: From the end of a job's script until the queue no longer counts the job.
_EXIT_GRACE = 1.0
_DISMISSAL_PATIENCE = 30.0


class Capacity:
    def __init__(
        self, books: Books, tasks: TaskPolicy, roster: Roster, new_name: Callable[[], str]
    ) -> None:
        self._books, self._state, self._tasks, self._roster = books, books.state, tasks, roster
        self._new_name = new_name

    def submit(self, now: float, failed_at: float) -> Submit | None:
        """One job at a time, so that a refusal is met only once."""
        braking = self._state.brake
        if not (self._state.has_work and self._roster.can_submit(now)):
            return None
        if brake.has_tripped(braking, self._state.settings):
            return None
        after = self._roster.own_job if self._lacks_successor() else None
        if not after and not (self._has_room(now, failed_at) and self._jobs_lacking() > 0):
            return None
        job = Job(self._new_name(), self._books.pool.id, probe=bool(braking.delay), after=after)
        return self._roster.submit(job, now)

    def _lacks_successor(self) -> bool:
        own = self._roster.own
        successors = (
            w for w in self._roster if w.is_wanted and w.job.after == self._roster.own_job
        )
        return bool(own and own.is_live and own.job.id) and not any(successors)

    def _has_room(self, now: float, failed_at: float) -> bool:
        unchained = [watch for watch in self._roster if not self._roster.is_chained(watch)]
        # A job that ended without progress may yet put the brake on.
        if any(not (w.is_live or w.job.settled or w.made_progress) for w in unchained):
            return False
        delay = self._state.brake.delay
        if delay and (
            now < failed_at + delay or any(w.is_live and w.is_probing for w in unchained)
        ):
            return False
        in_queue = [w for w in unchained if not w.job.gone and now < w.vacated_at + _EXIT_GRACE]
        return len(in_queue) < self._books.scheduler.max_jobs

    def _coming(self) -> list[Watch]:
        """The jobs that are yet to ask for their first tasks, oldest first."""
        return [
            watch
            for watch in self._roster
            if watch.is_wanted
            and not self._roster.is_chained(watch)
            and all(
                node.is_open and not (node.has_taken or node.has_replied)
                for node in watch.nodes.values()
            )
        ]

    def _jobs_lacking(self) -> int:
        """Below zero if more are coming than the waiting work can fill."""
        coming, pool = self._coming(), self._books.pool
        names = {watch.job.name for watch in coming}
        late_slots = sum(
            max(0, node.slots - len(node.held))
            for node in self._tasks.all_nodes()
            if node.is_open and not node.has_replied and node.job not in names
        )
        backlog = max(0, self._tasks.backlog - late_slots) if self._state.has_work else 0
        # Sites that hand out whole nodes, and scripts edited by hand, give more than was asked for.
        given = (
            sum(n.slots for n in w.nodes.values()) for w in self._roster if w.job.pool == pool.id
        )
        return math.ceil(backlog / max([pool.slots, *given])) - len(coming)

    def keeps_jobs(self) -> bool:
        """Whether any job is being kept for work that may yet come."""
        return self._state.may_get_work and any(watch.is_wanted for watch in self._roster)

    def give_back(self, now: float) -> None:
        if not self._roster.watches:
            return
        grace = self._state.settings.idle_timeout
        if not self._state.may_get_work:
            grace = min(grace, _SPARE_GRACE) if self._state.has_work else 0
        coming, backlog = self._coming(), self._tasks.backlog
        surplus = {watch.job.name for watch in coming[len(coming) + min(0, self._jobs_lacking()) :]}
        for watch in self._roster:
            if not watch.is_live or watch.is_cancelled:
                continue
            patience = self._patience(watch, grace, backlog, watch.job.name in surplus)
            if patience is None:
                watch.spare_since = math.inf
            else:
                watch.spare_since = min(watch.spare_since, now)
                if now - watch.spare_since >= patience:
                    self._dismiss(watch, now)

    def _patience(self, watch: Watch, grace: float, backlog: int, is_surplus: bool) -> float | None:
        """For how long a job that is of no use now is kept, or None if it is of use."""
        has_work, is_own = self._state.has_work, self._roster.is_own(watch)
        if is_own and not has_work and len(self._roster.watches) > 1:
            return None  # It goes last, since this manager goes with it.
        if self._state.stopped or not watch.is_wanted or watch.job.pool != self._books.pool.id:
            return 0
        if self._roster.is_chained(watch):
            return None if has_work and watch.job.after == self._roster.own_job else 0
        if has_work and any(node.held for node in watch.nodes.values()):
            return None
        if not any(node.has_replied for node in watch.nodes.values()):
            is_spare = is_surplus or not has_work
            return min(grace, _PENDING_GRACE) if is_spare else None
        if self._tasks.unplaced:
            # If it asks for tasks and none of those that wait fit, they may need its place.
            return 1.0 if any(node.idle_slots > 0 for node in watch.nodes.values()) else None
        return None if backlog or (is_own and has_work) else grace

    def _dismiss(self, watch: Watch, now: float) -> None:
        """Runners that can hear it leave by themselves, once their running tasks have ended."""
        nodes = watch.nodes.values()
        if watch.dismissed_at is None:
            watch.dismissed_at = now
            could_not_help = self._tasks.unplaced and any(node.has_replied for node in nodes)
            watch.is_excused |= not could_not_help or watch.job.pool != self._books.pool.id
        for node in nodes:
            node.is_dismissed = True
        is_busy = any(node.held for node in nodes)
        if is_busy and self._state.has_work:
            watch.dismissed_at = now
        elif (
            (is_busy and self._state.stopped)
            or not (any(node.has_replied for node in nodes) or self._roster.is_own(watch))
            or now - watch.dismissed_at > _DISMISSAL_PATIENCE
        ):
            self._roster.cancel(watch)
