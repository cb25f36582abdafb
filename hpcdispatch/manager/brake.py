"""The brake on restarts."""

from msgspec.structs import replace

from hpcdispatch.journal.records import Brake, Job
from hpcdispatch.settings import RunSettings

FIRST_DELAY = 5.0
LONGEST_DELAY = 300.0


def after_failure(brake: Brake, job: Job) -> Brake:
    if not brake.delay:
        return Brake(brake.asks, brake.pool, FIRST_DELAY, 0, job.name)
    if job.probe:
        delay = min(2 * brake.delay, LONGEST_DELAY)
        return Brake(brake.asks, brake.pool, delay, brake.failed_probes + 1, job.name)
    return brake  # It was sent before the first failure, and tells nothing new.


def after_progress(brake: Brake, *, of_probe: bool) -> Brake:
    """Only a probe shows that new jobs work. An older job shows that the run is worth going on."""
    return Brake(brake.asks, brake.pool) if of_probe else replace(brake, failed_probes=0)


def has_tripped(brake: Brake, settings: RunSettings) -> bool:
    return bool(brake.delay) and brake.failed_probes >= settings.max_failed_jobs
