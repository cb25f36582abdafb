"""What a runner was told, and what it was really given."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from hpcdispatch.engines.addresses import head_hosts, interface_address, outward
from hpcdispatch.file_io import read_whole
from hpcdispatch.journal.directory import BY_HAND, RunDirectory
from hpcdispatch.journal.records import Hello
from hpcdispatch.processes import ProcessId
from hpcdispatch.resources import Size, visible_gpus
from hpcdispatch.runner.deadline import Deadline
from hpcdispatch.schedulers import BATCH_SYSTEMS
from hpcdispatch.schedulers.batch import Grant
from hpcdispatch.settings import RunSettings
from hpcdispatch.tasks.variables import INHERITED, with_marks
from hpcdispatch.units import read_clock

_DEFAULTS = RunSettings()


class RunnerSettings(msgspec.Struct, frozen=True):
    """The content of --serialized-runner-kwargs."""

    run_dir: str
    walltime: float | None
    warn_before: float | None
    #: Whether a batch system started the job. If not, other runs may be using the same CPUs.
    queued: bool = False
    #: Whether it is the batch job in which the client runs.
    in_allocation: bool = False
    interface: str | None = None
    #: MiB asked for on each node.
    memory: int | None = None
    gpus: int = 0
    #: Whether a task that asks for no GPU sees them all the same, as the run asked for none.
    shares_gpus: bool = False
    for_cluster: bool = False
    #: For a `Cluster`: its `processes`, and its client's import path.
    processes: int | None = None
    path: list[str] = []
    backend: str = _DEFAULTS.backend
    log_interval: float = _DEFAULTS.log_interval
    takeover_after: float = _DEFAULTS.takeover_after
    file_latency: float = _DEFAULTS.file_latency


@dataclass(frozen=True)
class Allocation:
    """This node's share of its job: its cores, memory, GPUs and time."""

    directory: RunDirectory
    settings: RunnerSettings
    job: str
    job_id: str
    #: Which of the job's nodes this is.
    index: str
    #: The scheduler's name for this host.
    host: str
    size: Size
    gpus: list[str]
    #: Where the job's other nodes can reach this one.
    address: str
    deadline: Deadline
    #: What the batch system says that it gave, which may be more than we use.
    grant: Grant

    @classmethod
    def from_environment(cls, environ: Mapping[str, str], settings: RunnerSettings) -> Allocation:
        """Read it from the variables that the job script exports just before the `setup` lines."""
        directory, job = RunDirectory(settings.run_dir), Path(environ["HPCDISPATCH_JOB"]).name
        script = read_whole(directory.job(job).script).decode(errors="replace")
        grants = (b.grant(environ, script, by_hand=job.startswith(BY_HAND)) for b in BATCH_SYSTEMS)
        grant = next(filter(any, grants), Grant())
        cores = grant.usable_cores or int(environ["HPCDISPATCH_CORES"])
        mebibytes = (
            int(environ.get("HPCDISPATCH_HOST_MEMORY", 0))
            or grant.memory
            or settings.memory
            or psutil.virtual_memory().total // 2**20
        )
        gpus = visible_gpus(environ, grant.gpus or settings.gpus, may_detect=settings.shares_gpus)
        own = interface_address(settings.interface, "interface") if settings.interface else None
        hosts = [own] if own else head_hosts(None)
        return cls(
            directory=directory,
            settings=settings,
            job=job,
            job_id=environ["HPCDISPATCH_JOB_ID"],
            index=environ.get("HPCDISPATCH_RANK", "0"),  # So named in stored job scripts.
            host=environ.get("HPCDISPATCH_HOSTNAME", ""),
            size=Size(cores, mebibytes, len(gpus)),
            gpus=gpus,
            address=outward(hosts),
            deadline=_read_deadline(environ, settings),
            grant=grant,
        )

    @property
    def node(self) -> str:
        return f"{self.job}/{self.index}"

    def hello(self, notice: tuple[float, float] | None = None) -> Hello:
        process = ProcessId.of(os.getpid())
        limit = self.deadline.limit
        granted = Size(
            self.grant.cores, self.grant.memory, walltime=limit if limit < math.inf else None
        )
        return Hello(process, self.job_id, self.size, time.time(), notice, self.host, granted)


def mark_inherited(allocation: Allocation) -> None:
    """Note what the job has inherited, where no manager's marks have come with it."""
    if INHERITED in os.environ:
        return
    found = (batch.inherited_variables(os.environ) for batch in BATCH_SYSTEMS)
    if restored := next(filter(None, found), None):
        os.environ[INHERITED] = with_marks(restored)[INHERITED]
    elif allocation.job.startswith(BY_HAND):
        with suppress(psutil.Error):  # Our parent is the script, as the batch system started it.
            os.environ[INHERITED] = with_marks(psutil.Process(os.getppid()).environ())[INHERITED]


def _read_deadline(environ: Mapping[str, str], settings: RunnerSettings) -> Deadline:
    """From the job's time left and its limit, whatever a site's wrapper prints around them."""
    started_at = time.monotonic() - (time.time() - int(environ["HPCDISPATCH_STARTED"]))
    reply, clock = environ.get("HPCDISPATCH_TIME_LEFT", ""), r"(?:\d+-)?\d+(?::\d\d){0,2}"
    used, limit = 0.0, math.inf if "UNLIMITED" in reply else settings.walltime or math.inf
    for left, whole in re.findall(rf"^\s*({clock})(?:/({clock}))?\s*$", reply, re.MULTILINE):
        limit = read_clock(whole or left)
        used = limit - read_clock(left)
    return Deadline(started_at, used, limit, settings.warn_before)
