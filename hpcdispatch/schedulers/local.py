"""Jobs with no batch system: the same script, run as a process of this machine."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import psutil

from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import JobState
from hpcdispatch.options import Option, at_least
from hpcdispatch.resources import Size, own_cpus, visible_gpus
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.queue import (
    KILL_WAIT,
    PROCESS_GONE,
    QueueError,
    Report,
    Submitted,
    is_overdue,
)


def _cores(value: object) -> int:
    if value is not None:
        return at_least(1)(value)
    return len(own_cpus()) or os.cpu_count() or 1


class Local(Scheduler):
    """Jobs on this machine: by default one at a time, on every core, with no walltime."""

    cores = Option(_cores, None, Scheduler.cores.help)
    walltime = Scheduler.walltime.with_default(None)
    max_jobs = Scheduler.max_jobs.with_default(1)
    poll_interval = Scheduler.poll_interval.with_default("0.5s")

    kind = "local"
    order: ClassVar[int | None] = 10
    base_template = "job.sh.j2"
    is_loopback = True

    def size(self) -> Size:
        """What was not given is what this machine has."""
        memory = self.memory or psutil.virtual_memory().total // 2**20
        gpus = len(visible_gpus({**os.environ, **self.env}, self.gpu_count, may_detect=True))
        return Size(self.cores, memory, gpus, 1, self.walltime)

    def extra_runner_kwargs(self) -> dict[str, Any]:
        return {"shares_gpus": not self.gpu_count}

    def open_queue(self, directory: RunDirectory, environ: Mapping[str, str]) -> LocalQueue:
        return LocalQueue(directory, self.walltime, environ)


class CurrentAllocation(Local):
    """The batch job that the client itself runs in, with the nodes, cores and time that it has."""

    order, is_loopback = None, False

    def extra_runner_kwargs(self) -> dict[str, Any]:
        return {**super().extra_runner_kwargs(), "in_allocation": True}


class LocalQueue:
    """A job's id is the process id of its script, which leads a session of its own."""

    def __init__(
        self, directory: RunDirectory, walltime: float | None, environ: Mapping[str, str]
    ) -> None:
        self._environment = {k: v for k, v in environ.items() if not k.startswith("HPCDISPATCH_")}
        self._directory = directory
        self._walltime = walltime
        self._started: list[subprocess.Popen[bytes]] = []
        self._terminated_at: dict[str, float] = {}

    def submit(
        self, name: str, script: str, after: str | None, avoid: Collection[str]
    ) -> Submitted:
        path = self._directory.job(name).path / "local.sh"
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.write_text(script)
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(
                ["bash", path, name],
                stdin=quiet,
                stdout=quiet,
                stderr=quiet,
                env=self._environment,
                start_new_session=True,
            )
        except OSError as error:
            raise QueueError(f"A local job could not be started: {error}") from None
        self._started.append(process)
        return Submitted(str(process.pid))

    def try_submit(self, script: str) -> None:
        pass

    def find(self, name: str) -> str | None:
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) == pid and self._job(str(pid)).cmdline()[2:] == [name]:
                    return str(pid)
        return None

    def poll(self, ids: Collection[str]) -> dict[str, Report]:
        self._started = [process for process in self._started if process.poll() is None]
        return {id_: self._report(id_) for id_ in ids}

    def cancel(self, ids: Collection[str]) -> None:
        for id_ in ids:
            with suppress(psutil.Error, ProcessLookupError):
                self._terminate(self._job(id_))

    def _report(self, id_: str) -> Report:
        try:
            job = self._job(id_)
            age = time.time() - job.create_time()
            if is_overdue(age, self._walltime) or id_ in self._terminated_at:
                self._terminate(job)
        except (psutil.Error, ProcessLookupError):
            self._terminated_at.pop(id_, None)
            return PROCESS_GONE
        return Report(JobState.RUNNING)

    def _terminate(self, job: psutil.Process) -> None:
        if str(job.pid) not in self._terminated_at:
            self._terminated_at[str(job.pid)] = time.monotonic()
            os.killpg(job.pid, signal.SIGTERM)
        elif time.monotonic() - self._terminated_at[str(job.pid)] > KILL_WAIT:
            os.killpg(job.pid, signal.SIGKILL)

    def _job(self, id_: str) -> psutil.Process:
        """The process, if that number still belongs to one of this run's jobs."""
        process = psutil.Process(int(id_))
        is_our_child = any(child.pid == process.pid for child in self._started)
        if is_our_child or "".join(process.cmdline()[1:2]).startswith(f"{self._directory.jobs}/"):
            return process
        raise psutil.NoSuchProcess(process.pid)
