"""The circuit breaker: when a pool's jobs keep failing, back off, probe, and in the end give up."""

from msgspec.structs import replace

from hpcdispatch.journal.records import Breaker, Job
from hpcdispatch.manager.core.recorder import Recorder

_FIRST_DELAY, _LONGEST_DELAY = 5.0, 300.0
#: If every task kills its job, finding that out task by task would cost two jobs a core.
_MAX_BISECTIONS = 100


def next_delay(delay: float) -> float:
    """The back-off after a failed job, and after a submission that did not go through."""
    return min(max(2 * delay, _FIRST_DELAY), _LONGEST_DELAY)


class CircuitBreaker:
    """The breakers of all pools. Their state is in the journal, so it outlives a manager."""

    def __init__(self, recorder: Recorder, now: float) -> None:
        self._recorder, self._state = recorder, recorder.state
        #: When each pool's last job failed. Of an earlier manager's, we know only our own start.
        self._failed_at: dict[str, float] = {}
        self._began = now

    def has_tripped(self, pool: str) -> bool:
        breaker = self._state.breaker(pool)
        return bool(breaker.delay) and breaker.failed_probes >= self._state.settings.max_failed_jobs

    def holds_back(self, pool: str, is_probing: bool, now: float) -> bool:
        """Whether a job must wait. After a failure, jobs go as probes: one at a time, delayed."""
        delay, failed_at = self._state.breaker(pool).delay, self._failed_at.get(pool, self._began)
        return bool(delay) and (is_probing or now - failed_at < delay)

    def note_failure(self, job: Job, now: float) -> None:
        self._failed_at[job.pool], old = now, self._state.breaker(job.pool)
        if job.probe or not old.delay:  # Any other was sent before the first failure.
            failed = old.failed_probes + 1 if old.delay else 0
            self._set(replace(old, delay=next_delay(old.delay), failed_probes=failed, job=job.name))

    def allow_bisection(self, pool: str) -> bool:
        """Count a job that only helped to find a task that kills jobs. False at the limit."""
        old = self._state.breaker(pool)
        if is_allowed := old.bisections < _MAX_BISECTIONS:
            self._set(replace(old, bisections=old.bisections + 1))
        return is_allowed

    def note_progress(self, pool: str, *, of_probe: bool) -> None:
        """Reset the breaker for a probe's progress. An older job's resets only its counts."""
        old = self._state.breaker(pool)
        reset = Breaker(old.config_count, pool)
        self._set(reset if of_probe else replace(old, failed_probes=0, bisections=0))

    def _set(self, new: Breaker) -> None:
        if new != self._state.breaker(new.pool):
            self._recorder.record(new)
