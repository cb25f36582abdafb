"""When a pool may be sent another job: its breaker, the queue's refusals, and `max_jobs`."""

from collections.abc import Mapping

from hpcdispatch.journal.records import Pool
from hpcdispatch.manager.core.jobs.breaker import CircuitBreaker, next_delay
from hpcdispatch.manager.core.jobs.lifecycle import Phase, TrackedJob
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.schedulers.queue import QueueError, RefusedError

#: From the end of a job's script until the queue no longer counts the job.
_EXIT_GRACE = 1.0


class SubmitThrottle:
    """Decides when to submit. One submission is out at a time, so that a refusal is met once."""

    def __init__(self, recorder: Recorder, jobs: Mapping[str, TrackedJob], now: float) -> None:
        self.breaker = CircuitBreaker(recorder, now)
        #: For each pool, the words of a refusal that stands.
        self.refusals: dict[str, str] = {}
        self._recorder, self._jobs = recorder, jobs
        self._in_flight: str | None = None
        self._delays: dict[str, float] = {}
        self._retry_at: dict[str, float] = {}

    def is_closed(self, pool: str, now: float) -> bool:
        """Whether the pool takes no jobs for now."""
        return (
            pool in self.refusals
            or now < self._retry_at.get(pool, 0)
            or self.breaker.has_tripped(pool)
            or any(job.submit_error and job.pool == pool for job in self._jobs.values())
        )

    def can_submit(self, pool: Pool, now: float) -> bool:
        return not (self._in_flight or self.is_closed(pool.id, now))

    def has_place(self, pool: Pool, jobs: list[TrackedJob], now: float) -> bool:
        """Whether one more may join these jobs of the pool."""
        if any(job.phase is Phase.ENDED and not job.made_progress for job in jobs):
            return False  # It may yet count as a failure.
        if self.breaker.holds_back(pool.id, any(j.is_live and j.is_probing for j in jobs), now):
            return False
        queued = sum(not job.record.gone and now < job.vacated_at + _EXIT_GRACE for job in jobs)
        return self.can_submit(pool, now) and queued < self._recorder.limits_of(pool).max_jobs

    def begin_submission(self, name: str) -> None:
        self._in_flight = name

    def end_submission(self, name: str) -> None:
        if self._in_flight == name:
            self._in_flight = None

    def note_accepted(self, pool: str) -> None:
        self._delays.pop(pool, None)

    def note_not_queued(self, pool: str, error: QueueError, now: float) -> None:
        if isinstance(error, RefusedError):
            self.refusals[pool] = str(error)
            return
        message = f"A job was not queued, and will be tried again. {error}"
        self._recorder.tell(message, topic="submit")
        self._delays[pool] = next_delay(self._delays.get(pool, 0))
        self._retry_at[pool] = now + self._delays[pool]

    def reset(self) -> None:
        """Forget refusals and delays, since something has changed that may let a job through."""
        self.refusals, self._delays, self._retry_at = {}, {}, {}
