"""When a pool may be sent another job: its breaker, the queue's refusals, and `max_jobs`."""

import re
from collections.abc import Mapping

from hpcdispatch.journal.records import Pool, Refusal
from hpcdispatch.manager.core.jobs.breaker import CircuitBreaker, next_delay
from hpcdispatch.manager.core.jobs.lifecycle import Phase, TrackedJob
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.schedulers.queue import LimitError, QueueError, RefusedError, UnusableError
from hpcdispatch.units import format_duration

#: From the end of a job's script until the queue no longer counts the job.
_EXIT_GRACE = 1.0
#: For how long a run with no job waits for the queue to take one.
_LONGEST_OUTAGE = 12 * 3600.0
#: A refusal that is not met again within this time no longer stands.
_REFUSAL_LIFETIME = 900.0


class SubmitThrottle:
    """Decides when to submit. One submission is out at a time, so that a refusal is met once."""

    def __init__(self, recorder: Recorder, jobs: Mapping[str, TrackedJob], now: float) -> None:
        self.breaker = CircuitBreaker(recorder, now)
        #: For each pool, the words of a refusal that is not waited out.
        self.final_refusals: dict[str, str] = {}
        #: The pools whose last job met a limit on the user's jobs.
        self.at_limit: set[str] = set()
        self._recorder, self._state, self._jobs = recorder, recorder.state, jobs
        self._refused_at: dict[str, float] = dict.fromkeys(self._state.refusals, now)
        self._in_flight: str | None = None
        #: The pools that have submitted since a job last left the queue.
        self._submitted: set[str] = set()
        self._delays: dict[str, float] = {}
        self._retry_at: dict[str, float] = {}

    def has_given_up(self, pool: str) -> bool:
        return pool in self.final_refusals or self.breaker.has_tripped(pool)

    def is_backing_off(self, pool: str, now: float) -> bool:
        return now < self._retry_at.get(pool, 0)

    def is_closed(self, pool: str, now: float) -> bool:
        """Whether the pool takes no jobs for now."""
        return (
            self.has_given_up(pool)
            or self.is_backing_off(pool, now)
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
        self._submitted.add(self._jobs[name].pool)

    def end_submission(self, name: str) -> None:
        if self._in_flight == name:
            self._in_flight = None

    def note_accepted(self, pool: str) -> None:
        self._delays.pop(pool, None)
        self.at_limit.discard(pool)
        self._lift_refusal(pool)

    def note_free_place(self) -> None:
        self._submitted.clear()
        if self.at_limit:
            self.reset()

    def note_not_queued(self, pool: str, error: QueueError, now: float) -> None:
        """Back off. Options that the queue has once accepted are not at fault, whatever it says."""
        was_accepted = any(job.id and job.pool == pool for job in self._state.jobs.values())
        if isinstance(error, UnusableError if was_accepted else RefusedError):
            self.final_refusals[pool] = str(error)
            return
        if isinstance(error, LimitError):
            if pool not in self._submitted:
                return  # A place has come free since it was refused.
            self.at_limit.add(pool)
        message = f"A job was not queued, and will be tried again. {error}"
        self._recorder.tell(message, topic=re.sub(r"`.*`|\d", "", message))
        self.note_outage(pool, error, now)
        self._delays[pool] = next_delay(self._delays.get(pool, 0))
        self._retry_at[pool] = now + self._delays[pool]

    def note_outage(self, pool: str, error: QueueError, now: float) -> None:
        """Keep the queue's words for `status`, and count for how long the run has had no job."""
        seconds, earlier = 0.0, self._state.refusals.get(pool)
        if earlier and not any(job.record.id and job.is_live for job in self._jobs.values()):
            seconds = earlier.seconds + now - self._refused_at.get(pool, now)
        self._refused_at[pool] = now
        self._recorder.record(Refusal(self._state.config_count, pool, str(error), seconds))
        if seconds > _LONGEST_OUTAGE:
            self.final_refusals[pool] = f"That has lasted for {format_duration(seconds)}. {error}"

    def forget_old_refusals(self, now: float) -> None:
        for pool in [p for p, when in self._refused_at.items() if now - when > _REFUSAL_LIFETIME]:
            self._lift_refusal(pool)

    def _lift_refusal(self, pool: str) -> None:
        self._refused_at.pop(pool, None)
        if pool in self._state.refusals:
            self._recorder.record(Refusal(self._state.config_count, pool))

    def reset(self) -> None:
        """Forget refusals and delays, since something has changed that may let a job through."""
        self.final_refusals, self.at_limit, self._delays, self._retry_at = {}, set(), {}, {}
