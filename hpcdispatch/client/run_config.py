"""A client's `Asked`: the pools and settings with which it wants the waiting work done."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

import hpcdispatch
from hpcdispatch.client.views.console import say
from hpcdispatch.engines import check_installed
from hpcdispatch.engines.addresses import interface_address
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import (
    Asked,
    Pool,
)
from hpcdispatch.options import changed, declared, restored, stored
from hpcdispatch.schedulers import BY_NAME, default_scheduler, merge_pools, scheduler_of
from hpcdispatch.schedulers.base import FOR_RUNNERS, Scheduler
from hpcdispatch.schedulers.existing import Existing
from hpcdispatch.schedulers.quotes import shell
from hpcdispatch.schedulers.ssh import join_hosts
from hpcdispatch.settings import RunSettings

#: Job options that a script does not show.
_OF_THE_POOL = {"max_jobs", "poll_interval"}
#: Job options that only the kind of scheduler for which they were written can read.
_OF_ONE_KIND = {"directives", "skip_directives", "template"}


def make_ask(directory: RunDirectory, schedulers: list[Scheduler], settings: RunSettings) -> Asked:
    check_settings(settings)
    pools = (pool for each in schedulers for pool in each._pools(directory, settings, Path.cwd()))
    return Asked(stored(settings), merge_pools(pools))


def check_settings(settings: RunSettings) -> None:
    check_installed(settings.backend)
    if settings.head_interface and settings.manager == "here":
        interface_address(settings.head_interface, "head_interface")


def ask_again(
    directory: RunDirectory,
    last: Asked,
    kind: str | None,
    job_options: Mapping[str, Any],
    new_settings: Mapping[str, Any],
) -> Asked:
    """The last ask with changes. Each pool takes those of the options that it knows."""
    settings = changed(restored(RunSettings, last.settings), **new_settings)
    check_settings(settings)
    olds = join_hosts(last.pools) if kind or job_options else last.pools
    olds = olds[:1] if kind else olds
    schedulers = [_scheduler_again(pool, kind) for pool in olds]
    known = {name for scheduler in schedulers for name in declared(type(scheduler))}
    is_reshaped = kind or job_options.keys() - _OF_THE_POOL or new_settings.keys() & FOR_RUNNERS
    pools = []
    for old, scheduler in zip(olds, schedulers, strict=True):
        own = declared(type(scheduler))
        scheduler = changed(
            scheduler, **{k: v for k, v in job_options.items() if k in own or k not in known}
        )
        scheduler._check_available()
        new = scheduler._pools(directory, settings, Path(old.directory))
        if not is_reshaped and _script_still_serves(old, directory):
            new = [replace(old, options=new[0].options)]
        elif old.is_edited:
            raise UsageError(
                "This run's jobs come from a script that was edited by hand, and a new one would "
                "lose those edits. Make the change in that script, or in a new one from "
                "`hpcdispatch script`, and submit it by hand."
            )
        pools += new
    return Asked(stored(settings), merge_pools(pools))


def _script_still_serves(pool: Pool, directory: RunDirectory) -> bool:
    """Not after an upgrade, after the run was moved, or once its allocation has ended."""
    is_current = pool.version == hpcdispatch.__version__ and shell(directory.jobs) in pool.script
    return is_current and pool.scheduler in BY_NAME


def _scheduler_again(pool: Pool, kind: str | None) -> Scheduler:
    if not kind and pool.scheduler in (*BY_NAME, Existing._kind):
        return scheduler_of(pool)
    new_kind, choice = (BY_NAME[kind], None) if kind else default_scheduler()
    if choice:  # The pool was an allocation, which ended with its job.
        say(choice)
    usable = declared(new_kind).keys() - (set() if kind == pool.scheduler else _OF_ONE_KIND)
    if left_out := sorted(pool.options.keys() - usable):
        say(f"These do not carry over to {new_kind.__name__}: {', '.join(left_out)}.")
    return restored(new_kind, {k: v for k, v in pool.options.items() if k in usable})
