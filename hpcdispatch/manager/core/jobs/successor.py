"""The job that a manager in a job queues behind its own, so that the run outlives that one."""

from hpcdispatch.journal.records import Pool
from hpcdispatch.manager.core.jobs.lifecycle import TrackedJob
from hpcdispatch.manager.core.jobs.tracker import JobTracker
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.ready import ReadyQueues

#: So long before our own job ends, the one that is to give up its place is cancelled.
_LAST_CALL = 20.0


class Successor:
    """Keeps one queued. Under a limit on the user's jobs, it comes before all others."""

    def __init__(self, recorder: Recorder, tracker: JobTracker, ready: ReadyQueues) -> None:
        self._state, self._tracker, self._ready = recorder.state, tracker, ready
        self._giving_way: TrackedJob | None = None

    @property
    def pool(self) -> Pool | None:
        """The cheapest that can wait for the end of the job in which this manager runs."""
        own = self._tracker.own
        kind = own and self._state.pools[own.pool].scheduler
        pools = (pool for pool in self._state.current_pools if pool.scheduler == kind)
        return min(pools, key=self._ready.cost, default=None)

    def step(self, now: float) -> str | None:
        """Returns the scheduler that must be sent no other job for now, if any."""
        own, throttle = self._tracker.own, self._tracker.throttle
        if not (own and own.is_live and own.record.id):
            return None
        if any(job.is_wanted and job.record.after == own.name for job in self._tracker):
            return None
        if not (pool := self.pool) or throttle.has_given_up(pool.id):
            return None
        if throttle.can_submit(pool, now):
            self._tracker.submit(pool, now, after=own.name)
        elif pool.id in throttle.at_limit:
            self._make_room(own, pool.scheduler, now)
        return pool.scheduler

    def _make_room(self, own: TrackedJob, scheduler: str, now: float) -> None:
        """Drain another job. At most one that runs, since other runs may be filling the limit."""
        others = [
            job
            for job in self._tracker
            if job is not own and job.record.id and not job.record.gone
            if self._state.pools[job.pool].scheduler == scheduler
        ]
        if self._giving_way and self._giving_way.is_active:
            if any(n.cause or n.deadline - now < _LAST_CALL for n in own.nodes.values()):
                self._giving_way.cancel()
        elif all(job.is_wanted for job in others):  # Or else a place is about to come free.
            spare = [job for job in others if not (self._giving_way and job.nodes)]
            if job := min(reversed(spare), key=_cost_of_draining, default=None):
                job.drain(now, is_excused=True)
                self._giving_way = job if job.nodes else self._giving_way


def _cost_of_draining(job: TrackedJob) -> tuple[bool, int]:
    return bool(job.nodes), sum(len(node.held) for node in job.nodes.values())
