"""A client's `RunConfig`: the pools and settings with which it wants the waiting work done."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hpcdispatch.client.location import Location
from hpcdispatch.client.moves import Move
from hpcdispatch.client.views.console import say
from hpcdispatch.engines import check_installed
from hpcdispatch.engines.addresses import interface_address
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Pool, RunConfig
from hpcdispatch.journal.state import RunState
from hpcdispatch.options import changed, declared, restored, stored
from hpcdispatch.schedulers import BY_NAME, default_scheduler, merge_pools, scheduler_of
from hpcdispatch.schedulers.base import FOR_RUNNERS, Scheduler
from hpcdispatch.schedulers.existing_cluster import Existing
from hpcdispatch.schedulers.ssh import join_hosts
from hpcdispatch.settings import RunSettings
from hpcdispatch.tasks import reads
from hpcdispatch.tasks.inputs.named_files import NamedFiles
from hpcdispatch.tasks.variables import holds_credential, is_compared
from hpcdispatch.units import count_of
from hpcdispatch.version import __version__

#: Job options that a script does not show.
_OF_THE_POOL = {"max_jobs", "poll_interval"}
#: Job options that only the kind of scheduler for which they were written can read.
_OF_ONE_KIND = {"directives", "skip_directives", "template"}
#: Job options that can change a task's result, and so stay as its own client gave them.
_OF_THE_SETUP = ("setup", "env", "python")
#: Activating an environment sets these again, whatever the submitter had.
_OF_AN_ACTIVATION = re.compile("CONDA_.*|VIRTUAL_ENV|EBROOT.*")


def make_config(
    location: Location, schedulers: list[Scheduler], settings: RunSettings, *, is_used: bool = True
) -> RunConfig:
    """Unless it `is_used` at once, the schedulers need not be available."""
    cwd = Path(location.site().cwd)
    return location.call(_make_config, location.directory, schedulers, settings, cwd, is_used)


def _make_config(
    directory: RunDirectory,
    schedulers: list[Scheduler],
    settings: RunSettings,
    cwd: Path,
    is_used: bool,
) -> RunConfig:
    directory.check_usable()
    schedulers = [each.on_this_machine() for each in schedulers] if directory.remote else schedulers
    for each in schedulers if is_used else ():
        each.check_available()
    check_settings(settings)
    pools = (p for each in schedulers for p in make_pools(each, directory, settings, cwd))
    return RunConfig(stored(settings), merge_pools(pools))


def make_pools(
    scheduler: Scheduler,
    directory: RunDirectory,
    settings: RunSettings,
    cwd: Path,
    for_runners: Mapping[str, Any] = {},
) -> list[Pool]:
    """The scheduler's pools. A pool's id covers its script, and what its `setup` reads."""
    setup_id = _setup_id(stored(scheduler))
    files, variables = _read_by_setup(scheduler.setup, scheduler.env, str(cwd))
    pools = scheduler.pools(directory, settings, cwd, for_runners)
    for pool in pools:
        pool.id = Pool.id_of(pool.script, *files.values(), *variables.values())
        pool.setup_files, pool.setup_variables, pool.setup_id = files, variables, setup_id
    return pools


def _setup_id(options: Mapping[str, Any]) -> str:
    return Pool.id_of(repr([options.get(name) or None for name in _OF_THE_SETUP]))


def with_other_setups(
    location: Location, state: RunState, config: RunConfig, job_options: Mapping[str, Any] = {}
) -> RunConfig:
    """Add pools for the tasks of earlier clients that had another `setup`, `env` or `python`.
    Those of the `job_options` take the place of theirs."""
    changes = {name: job_options[name] for name in _OF_THE_SETUP if name in job_options}
    clients: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for client in sorted({each.origin_client for each in state.submissions.values()}):
        is_served = any(state.has_setup_of(client, pool) for pool in config.pools)
        if state.pools_of(client) and (changes or not is_served):
            clients[state.clients[client].pool_ids].append(client)
    pools, reassigned = dict[str, Pool](), dict[int, list[str]]()
    for ids, owners in clients.items():
        old = state.pools_of(owners[0])
        new = location.call(_with_setup_of, location.directory, config, old, changes)
        pools |= {pool.id: pool for pool in new}
        if (new_ids := [pool.id for pool in new]) != [*ids]:
            reassigned |= dict.fromkeys(owners, new_ids)
    for pool in config.pools:
        pools.pop(pool.id, None)
    return replace(config, other_pools=[*pools.values()], reassigned=reassigned)


def _with_setup_of(
    directory: RunDirectory, config: RunConfig, old: list[Pool], changes: Mapping[str, Any]
) -> list[Pool]:
    """The new jobs with the old ones' setup. Jobs that differ among themselves stay as they are,
    since each setup may be for its own kind of node."""
    if any(pool.is_edited for pool in old) and not changes:
        return old
    is_mixed = len({pool.setup_id for pool in old}) > 1
    pairs = zip(old, old, strict=True) if is_mixed else itertools.product(config.pools, old[:1])
    settings, pools = restored(RunSettings, config.settings), []
    for jobs, own in pairs:
        if jobs.scheduler in BY_NAME:  # Other kinds start no jobs, and so run no setup.
            options = {k: v for k, v in jobs.options.items() if k not in _OF_THE_SETUP}
            options |= {k: v for k, v in own.options.items() if k in _OF_THE_SETUP}
            scheduler = changed(restored(BY_NAME[jobs.scheduler], options), **changes)
            folder = (
                own.directory if own.run_dir == str(directory.path) else config.pools[0].directory
            )
            pools += make_pools(scheduler, directory, settings, Path(folder))
    return pools or old


def check_settings(settings: RunSettings) -> None:
    check_installed(settings.backend)
    if settings.on_end and holds_credential(os.fsencode(settings.on_end)):
        raise UsageError(
            "on_end holds the value of a variable that is named like a credential, and would be "
            "stored with it. Put the line in 'single quotes', so that it has the variable's name."
        )
    if settings.head_interface and settings.manager == "here":
        interface_address(settings.head_interface, "head_interface")


def check_live_jobs(run: str, state: RunState, config: RunConfig) -> None:
    """Refuse a change that the run's live jobs, and their manager, cannot follow."""
    if not (jobs := state.live_jobs()):
        return
    live = f"{run} has {count_of(len(jobs), 'live job')}"
    ours, theirs = restored(RunSettings, config.settings).backend, state.settings.backend
    if ours != theirs:
        raise UsageError(
            f"{live} on the backend {theirs!r}, so it cannot change to {ours!r} now. Wait, or "
            "cancel the run."
        )
    for old, new in itertools.product({job.pool for job in jobs}, config.pools):
        for name, value in state.pools[old].setup_variables.items():
            if new.setup_variables.get(name, value) != value:
                raise UsageError(
                    f"{live} whose `setup` read another value of ${name} than yours, and later "
                    "jobs would inherit that. Give yours in the jobs' `env`, or wait for the run "
                    "to end."
                )


def tell_of_other_options(state: RunState, config: RunConfig) -> None:
    """A line's job options also hold for the tasks that were there, which is easily missed."""
    if state.live_jobs() and len(state.current_pools) == len(config.pools) == 1:
        old, new = state.current_pools[0].options, config.pools[0].options
        names = sorted({*old, *new}.difference(_OF_THE_SETUP))
        if differing := [name for name in names if old.get(name) != new.get(name)]:
            say(
                f"The run's jobs now change in {', '.join(differing)}, to this submission's values "
                "or the defaults. To keep the earlier values, give them again."
            )


def update_config(
    location: Location,
    last: RunConfig,
    move: Move,
    kind: str | None,
    job_options: Mapping[str, Any],
    new_settings: Mapping[str, Any],
) -> RunConfig:
    """The last configuration with changes. Each pool takes those of the options that it knows."""
    folders = {pool.directory: move.folder(pool.directory) for pool in last.pools}
    changes = kind, job_options, new_settings
    return location.call(_update_config, location.directory, last, folders, *changes)


def _update_config(
    directory: RunDirectory,
    last: RunConfig,
    folders: Mapping[str, str],
    kind: str | None,
    job_options: Mapping[str, Any],
    new_settings: Mapping[str, Any],
) -> RunConfig:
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
        options = {k: v for k, v in job_options.items() if k in own or k not in known}
        scheduler = changed(scheduler, **options)
        scheduler.check_available()
        folder = folders[old.directory]
        new = make_pools(scheduler, directory, settings, Path(folder))
        if not is_reshaped and folder == old.directory and _script_still_serves(old, directory):
            new = [replace(old, options=new[0].options, is_loopback=new[0].is_loopback)]
        elif old.is_edited:
            raise UsageError(
                "This run's jobs come from a script that was edited by hand, and a new one would "
                "lose those edits. Make the change in that script, or in a new one from "
                "`hpcdispatch script`, and submit it by hand."
            )
        pools += new
    return RunConfig(stored(settings), merge_pools(pools))


def _script_still_serves(pool: Pool, directory: RunDirectory) -> bool:
    """Whether the script is still valid: not after an upgrade, a move, or its allocation's end."""
    is_current = pool.version == __version__ and pool.run_dir == str(directory.path)
    return is_current and pool.scheduler in BY_NAME


def _scheduler_again(pool: Pool, kind: str | None) -> Scheduler:
    if not kind and pool.scheduler in (*BY_NAME, Existing.kind):
        return scheduler_of(pool)
    new_kind, choice = (BY_NAME[kind], None) if kind else default_scheduler()
    if choice:  # The pool was an allocation, which ended with its job.
        say(choice)
    usable = declared(new_kind).keys() - (set() if kind == pool.scheduler else _OF_ONE_KIND)
    if left_out := sorted(pool.options.keys() - usable):
        say(f"These do not carry over to {new_kind.__name__}: {', '.join(left_out)}.")
    return restored(new_kind, {k: v for k, v in pool.options.items() if k in usable})


def _read_by_setup(
    setup: Sequence[str], env: Mapping[str, str], directory: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Digests of the scripts that it sources or runs, and of the variables that its lines name."""
    text = "\n".join(setup)
    named = NamedFiles({**os.environ, **env}, directory).line(text)
    files = {}
    for path in sorted(named.code):
        with suppress(OSError):
            if status := reads.status_of(path):
                name = ascii(os.path.relpath(path, directory))[1:-1]
                files[name] = reads.content(reads.Kind.CODE, path, status).hex()
    variables = {
        name: reads.variable_value(os.environ.get(name)).hex()
        for name in sorted(named.variables - env.keys())
        if re.search(rf"\$\{{?{name}\b", text) and not re.search(rf"\b{name}=", text)
        if is_compared(name) and not _OF_AN_ACTIVATION.fullmatch(name)
    }
    return files, variables
