"""The brake on restarts."""

from msgspec.structs import replace

from hpcdispatch.journal.records import Brake, Job
from hpcdispatch.settings import RunSettings

FIRST_DELAY = 5.0
LONGEST_DELAY = 300.0
#: If every task takes its job down, convicting them one by one would cost two jobs a core.
MAX_TRIALS = 100


def after_failure(brake: Brake, job: Job) -> Brake:
    if not brake.delay:
        return replace(brake, delay=FIRST_DELAY, failed_probes=0, job=job.name)
    if job.probe:
        delay = min(2 * brake.delay, LONGEST_DELAY)
        return replace(brake, delay=delay, failed_probes=brake.failed_probes + 1, job=job.name)
    return brake  # It was sent before the first failure, and tells nothing new.


def after_trial(brake: Brake) -> Brake:
    return replace(brake, trials=brake.trials + 1)


def after_progress(brake: Brake, *, of_probe: bool) -> Brake:
    """Only a probe shows that new jobs work. An older job shows that the run is worth going on."""
    return Brake(brake.asks, brake.pool) if of_probe else replace(brake, failed_probes=0, trials=0)


def has_tripped(brake: Brake, settings: RunSettings) -> bool:
    return bool(brake.delay) and brake.failed_probes >= settings.max_failed_jobs
