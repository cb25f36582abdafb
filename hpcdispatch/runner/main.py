"""The runner's start: its settings, and the checks that come before any work."""

import base64
import os
import pickle
import socket
import sys
import time
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from hpcdispatch.engines import check_installed
from hpcdispatch.errors import DispatchError, UsageError
from hpcdispatch.file_io import read_whole
from hpcdispatch.interpreter import allow_many_files
from hpcdispatch.journal.directory import BY_HAND, RunDirectory
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.records import Disconnected, Job, JobState
from hpcdispatch.journal.replay import Replay
from hpcdispatch.limits import limits_behind
from hpcdispatch.runner.allocation import Allocation, RunnerSettings, mark_inherited
from hpcdispatch.runner.cluster_node import ClusterNode
from hpcdispatch.runner.leftovers import removing_leftovers
from hpcdispatch.runner.runner import Runner
from hpcdispatch.schedulers import with_script
from hpcdispatch.version import __version__


@click.command()
@click.option("--serialized-runner-kwargs", required=True, help="Base64, or @ and a file of it.")
def main(serialized_runner_kwargs: str) -> None:
    """Run a node's share of the tasks. Job scripts call this."""
    allow_many_files()
    try:
        settings = _read_settings(serialized_runner_kwargs)
        directory = RunDirectory(settings.run_dir).check()
        directory.check_private()
        check_installed(settings.backend)
        allocation = Allocation.from_environment(os.environ, settings)
        mark_inherited(allocation)
        if allocation.job.startswith(BY_HAND) and allocation.index == "0":
            register_job(allocation)
        mark = str(directory.job(allocation.job).journal(allocation.index))
        with removing_leftovers(mark) as scratch:
            node = ClusterNode(allocation) if settings.for_cluster else Runner(allocation, scratch)
            sys.exit(node.run())
    except (DispatchError, OSError, MemoryError, RuntimeError) as error:
        limits = limits_behind(repr(error))
        if not (limits or isinstance(error, DispatchError | OSError)):
            raise
        sys.exit(f"hpcdispatch on {socket.gethostname()}: {error}{limits and '.'}{limits}")


def _read_settings(serialized: str) -> RunnerSettings:
    if serialized.startswith("@"):
        serialized = Path(serialized[1:]).read_text()
    kwargs = pickle.loads(base64.b64decode(serialized))
    if kwargs["version"] != __version__:
        raise UsageError(
            f"This job's Python, {sys.executable}, has hpcdispatch {__version__}, but "
            f"{kwargs['version']} wrote the job's script. Install the same version on both sides, "
            "then run `hpcdispatch resume`."
        )
    return msgspec.convert(kwargs, RunnerSettings)


def register_job(allocation: Allocation) -> None:
    """Act as the client that asks for the work, and make this job's text that of all later ones."""
    directory = allocation.directory
    replay = Replay(directory)
    deadline = time.monotonic() + allocation.settings.file_latency
    replay.read_clients()
    while not replay.state.config and time.monotonic() < deadline:
        time.sleep(0.5)
        replay.read_clients()
    if (config := replay.state.config) is None:
        raise UsageError(f"{directory} has no tasks. Store some with `hpcdispatch script`.")
    script = read_whole(directory.job(allocation.job).script).decode(errors="replace")
    pool = config.pools[0]
    if script.strip() != pool.script.strip():
        pool = with_script(pool, script)
    clients = replay.state.clients.items()
    owners = {n: [pool.id] for n, client in clients if config.pools[0].id in client.pool_ids}
    journal = JournalWriter(directory.clients[directory.clients.claim_next()] / "journal")
    job = Job(allocation.job, pool.id, allocation.job_id, JobState.RUNNING)
    journal.append(
        replay.state.numbered(replace(config, pools=[pool], reassigned=owners)), job, Disconnected()
    )
    journal.sync()
    journal.close()
