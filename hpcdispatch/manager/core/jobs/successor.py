"""The job that a manager in a job queues behind its own, so that the run outlives that one."""

import math

from hpcdispatch.journal.records import Pool
from hpcdispatch.manager.core.jobs.lifecycle import TrackedJob
from hpcdispatch.manager.core.jobs.tracker import JobTracker
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.ready import ReadyQueues

#: For how long a manager outstays its own runner, to wait for a place in the queue.
_LONGEST_STAY = 60.0
#: So long before the manager must go, the job that is to give up its place is cancelled.
_LAST_CALL = 30.0
#: Schedulers kill a little after our deadline.
_OVERTIME = 8.0


class Successor:
    """Keeps one queued. It is submitted before any other job, and may take another's place."""

    def __init__(self, recorder: Recorder, tracker: JobTracker, ready: ReadyQueues) -> None:
        self._state, self._tracker, self._ready = recorder.state, tracker, ready
        self._giving_way: TrackedJob | None = None

    @property
    def pools(self) -> list[Pool]:
        """Those whose jobs can wait for the end of this manager's own, cheapest first."""
        own = self._tracker.own
        kind = own and self._state.pools[own.pool].scheduler
        pools = (pool for pool in self._state.current_pools if pool.scheduler == kind)
        return sorted(pools, key=self._ready.cost)

    def is_worth_waiting_for(self, now: float) -> bool:
        """Once our runner has left: whether there is none yet, and one may be queued in time."""
        own, throttle = self._tracker.own, self._tracker.throttle
        if not (own and own.is_live and self._state.has_work):
            return False
        if now > _must_go_at(own) + _OVERTIME or any(job.record.id for job in self._of(own)):
            return False
        return any(
            not throttle.is_backing_off(pool.id, now)
            or (pool.id in throttle.at_limit and self._other_queued_jobs(pool))
            for pool in self.pools
            if not throttle.has_given_up(pool.id)
        )

    def step(self, now: float) -> None:
        own, throttle = self._tracker.own, self._tracker.throttle
        if not (own and own.is_live and own.record.id) or self._of(own):
            return
        pools = [pool for pool in self.pools if not throttle.has_given_up(pool.id)]
        if pool := next((pool for pool in pools if throttle.can_submit(pool, now)), None):
            self._tracker.submit(pool, now, after=own.name)
        elif pools and all(pool.id in throttle.at_limit for pool in pools):
            self._make_room(own, self._other_queued_jobs(pools[0]), now)

    def _of(self, own: TrackedJob) -> list[TrackedJob]:
        return [job for job in self._tracker if job.is_wanted and job.record.after == own.name]

    def _other_queued_jobs(self, pool: Pool) -> list[TrackedJob]:
        """Our other jobs that have a place in the same scheduler's queue."""
        return [
            job
            for job in self._tracker
            if job is not self._tracker.own and job.record.id and not job.record.gone
            if self._state.pools[job.pool].scheduler == pool.scheduler
        ]

    def _make_room(self, own: TrackedJob, others: list[TrackedJob], now: float) -> None:
        """Drain another job. At most one that runs, since other runs may be filling the limit."""
        if self._giving_way and self._giving_way.is_active:
            if now > _must_go_at(own) - _LAST_CALL:
                self._giving_way.cancel()
        elif all(job.is_wanted for job in others):  # Or else a place is about to come free.
            has_drained = self._giving_way and self._giving_way.nodes
            spare = [job for job in others if not (has_drained and job.nodes)]
            if job := min(reversed(spare), key=cost_of_draining, default=None):
                job.drain(now, is_excused=True)
                self._giving_way = self._giving_way if has_drained else job


def _must_go_at(own: TrackedJob) -> float:
    """When the time of the manager's own job is up, or it has outstayed its runners long enough."""
    nodes = own.nodes.values()
    left_at = (node.ended_at + _LONGEST_STAY for node in nodes if node.ended_at)
    return min([*(node.deadline for node in nodes), *left_at], default=math.inf)


def cost_of_draining(job: TrackedJob) -> tuple[bool, int]:
    return bool(job.nodes), sum(len(node.held) for node in job.nodes.values())
