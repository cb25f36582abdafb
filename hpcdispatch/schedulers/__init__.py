"""Schedulers: what a pool of jobs is like, and how to talk to the queue that runs them.

A scheduler only translates: it renders a job script, builds command lines and reads the replies.
To add a batch system, write one module here and one template in job_templates/, as slurm.py and
slurm.sh.j2 do. The module has a `BatchScheduler` and its `Queue`, and is found by itself.
"""

import os
import pkgutil
import shutil
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path

from msgspec.structs import replace

from hpcdispatch.file_io import read_tail
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Job, JobEnd, Pool
from hpcdispatch.options import restored
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.batch import BatchScheduler
from hpcdispatch.schedulers.local import Local
from hpcdispatch.schedulers.queue import PoolLimits, Queue, Report

_KINDS = {
    each.kind: each
    for module in pkgutil.iter_modules(__path__)
    for each in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(each, type) and "kind" in vars(each) and issubclass(each, Scheduler)
}
#: The schedulers that a user can name.
BY_NAME = {k.kind: k for k in sorted(_KINDS.values(), key=lambda k: k.order or 0) if k.order}
BATCH_SYSTEMS = [kind for kind in BY_NAME.values() if issubclass(kind, BatchScheduler)]


def default_scheduler() -> tuple[type[Scheduler], str]:
    """What to use when the user names nothing, and a sentence that says so."""
    for batch in BATCH_SYSTEMS:
        if batch.allocation and (job := os.environ.get(batch.job_id_variable)):
            return batch.allocation, f"Using the allocation that this runs in, job {job}."
    for batch in BATCH_SYSTEMS:
        if shutil.which(batch.submit_command):
            return batch, f"Using {batch.__name__}, since {batch.submit_command} is on PATH."
    missing = " nor ".join(batch.submit_command for batch in BATCH_SYSTEMS)
    return Local, f"Using Local, this machine's cores, since neither {missing} is on PATH."


def scheduler_of(pool: Pool) -> Scheduler:
    return restored(_KINDS[pool.scheduler], pool.options)


def limits_of(pool: Pool) -> PoolLimits:
    found = scheduler_of(pool)
    return PoolLimits(found.max_jobs, found.poll_interval, found.is_batch, found.is_loopback)


def merge_pools(pools: Iterable[Pool]) -> list[Pool]:
    """Merge pools of identical jobs into one, with the sum of their `max_jobs`."""
    merged: dict[str, Pool] = {}
    for pool in pools:
        if twin := merged.get(pool.id):
            max_jobs = scheduler_of(twin).max_jobs + scheduler_of(pool).max_jobs
            pool = replace(pool, options={**pool.options, "max_jobs": max_jobs})
        merged[pool.id] = pool
    return list(merged.values())


def queue_of(pool: Pool, directory: RunDirectory, environ: Mapping[str, str] = os.environ) -> Queue:
    return scheduler_of(pool).open_queue(directory, environ)


def job_logs(directory: RunDirectory, job: Job) -> list[Path]:
    """What the job printed, then what the batch system said of it."""
    names = dict.fromkeys(each for batch in BATCH_SYSTEMS for each in batch.log_names(job))
    return [directory.job(job.name).log, *(directory.scheduler_logs / each for each in names)]


def job_log_tail(directory: RunDirectory, job: Job) -> str:
    return "\n".join(filter(None, map(read_tail, job_logs(directory, job))))


def explained(report: Report, directory: RunDirectory, job: Job) -> Report:
    """The report, with the cause of an end that the batch system has told only in its log."""
    if report.end not in (JobEnd.OTHER, JobEnd.OUTSIDE, JobEnd.FORGOTTEN):
        return report
    log = job_log_tail(directory, job)
    found = next(filter(None, (batch.end_in_log(log) for batch in BATCH_SYSTEMS)), None)
    return report._replace(reason=found.reason, end=found.end) if found else report


def with_script(pool: Pool, script: str) -> Pool:
    """The pool of a script that was edited by hand."""
    kind, size = _KINDS[pool.scheduler], pool.size
    if issubclass(kind, BatchScheduler):
        size = replace(size, **kind.size_in(kind.header_of(script)))
    return replace(pool, id=Pool.id_of(script), script=script, size=size, is_edited=True)
