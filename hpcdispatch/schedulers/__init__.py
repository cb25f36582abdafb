"""Schedulers: what a pool of jobs is like, and how to talk to the queue that runs them.

A scheduler is a public set of options that renders a job script. Its queue is private, and only
translates: it builds command lines and reads the replies.

To add a batch system, follow slurm.py: write a `BatchScheduler`, its `Queue` and its template in
job_templates/. Then list it in `BY_NAME`, and export it from the package.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Pool
from hpcdispatch.options import restored
from hpcdispatch.schedulers.allocation import PbsAllocation, SlurmAllocation
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.batch import BatchScheduler
from hpcdispatch.schedulers.existing import Existing
from hpcdispatch.schedulers.local import Local
from hpcdispatch.schedulers.pbs import PBS
from hpcdispatch.schedulers.queue import Queue
from hpcdispatch.schedulers.slurm import SLURM
from hpcdispatch.schedulers.ssh import SSH

#: The schedulers that a user can name.
BY_NAME: dict[str, type[Scheduler]] = {kind._kind: kind for kind in (SLURM, PBS, Local, SSH)}
_ALLOCATIONS: dict[str, type[Scheduler]] = {
    "SLURM_JOB_ID": SlurmAllocation,
    "PBS_JOBID": PbsAllocation,
}
_KINDS = {**BY_NAME, Existing._kind: Existing, **{k._kind: k for k in _ALLOCATIONS.values()}}


def default_scheduler() -> tuple[type[Scheduler], str]:
    """What to use when the user names nothing, and a sentence that says so."""
    for variable, allocation in _ALLOCATIONS.items():
        if job := os.environ.get(variable):
            return allocation, f"Using the allocation that this runs in, job {job}."
    commands = {k._submit_command: k for k in BY_NAME.values() if issubclass(k, BatchScheduler)}
    for command, batch in commands.items():
        if shutil.which(command):
            return batch, f"Using {batch.__name__}, since {command} is on PATH."
    missing = " nor ".join(commands)
    return Local, f"Using Local, this machine's cores, since neither {missing} is on PATH."


def scheduler_of(pool: Pool) -> Scheduler:
    return restored(_KINDS[pool.scheduler], pool.options)


def merge_pools(pools: Iterable[Pool]) -> list[Pool]:
    """Pools of like jobs are one, with the places of all."""
    merged: dict[str, Pool] = {}
    for pool in pools:
        if twin := merged.get(pool.id):
            max_jobs = scheduler_of(twin).max_jobs + scheduler_of(pool).max_jobs
            pool = replace(pool, options={**pool.options, "max_jobs": max_jobs})
        merged[pool.id] = pool
    return list(merged.values())


def queue_of(pool: Pool, directory: RunDirectory, environ: Mapping[str, str] = os.environ) -> Queue:
    return scheduler_of(pool)._queue(directory, environ)
