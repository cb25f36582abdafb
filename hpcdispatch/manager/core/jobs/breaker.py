"""When jobs are replaced: which ends count as failures, the back-off, probes, and giving up."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpcdispatch.journal.records import Brake, End, Job
from hpcdispatch.settings import RunSettings

if TYPE_CHECKING:
    from hpcdispatch.manager.core.jobs.tracker import Watch

_FIRST_DELAY, _LONGEST_DELAY = 5.0, 300.0
#: If every task takes its job down, convicting them one by one would cost two jobs a core.
_MAX_TRIALS = 100


def next_delay(delay: float) -> float:
    """After a failed job, and after a submission that did not go through."""
    return min(max(2 * delay, _FIRST_DELAY), _LONGEST_DELAY)


def is_failure(watch: Watch) -> bool:
    """Of a job that has ended while work waited for it."""
    return not (watch.made_progress or watch.is_excused or watch.job.end is End.PREEMPTED)


def is_forgiven_as_trial(brake: Brake, watch: Watch) -> bool:
    return watch.was_trial and brake.trials < _MAX_TRIALS


def holds_back(brake: Brake, jobs: Iterable[Watch], since_failure: float) -> bool:
    """While it is on, jobs go as probes: one at a time, each after the delay."""
    is_probing = any(watch.is_live and watch.is_probing for watch in jobs)
    return bool(brake.delay) and (is_probing or since_failure < brake.delay)


def after_failure(brake: Brake, job: Job) -> Brake:
    delay = next_delay(brake.delay)
    if not brake.delay:
        return replace(brake, delay=delay, failed_probes=0, job=job.name)
    if job.probe:
        return replace(brake, delay=delay, failed_probes=brake.failed_probes + 1, job=job.name)
    return brake  # It was sent before the first failure, and tells nothing new.


def after_trial(brake: Brake) -> Brake:
    return replace(brake, trials=brake.trials + 1)


def after_progress(brake: Brake, *, of_probe: bool) -> Brake:
    """Only a probe shows that new jobs work. An older job shows that the run is worth going on."""
    return Brake(brake.asks, brake.pool) if of_probe else replace(brake, failed_probes=0, trials=0)


def has_tripped(brake: Brake, settings: RunSettings) -> bool:
    return bool(brake.delay) and brake.failed_probes >= settings.max_failed_jobs
