"""`doctor`: a real run of one task, whose traces show how far a job gets."""

import math
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdispatch.client import control
from hpcdispatch.client.client import Client
from hpcdispatch.client.location import Location, locate, remote_name
from hpcdispatch.client.remote.protocol import Greeting
from hpcdispatch.client.run_config import make_config
from hpcdispatch.client.selection import Selection
from hpcdispatch.errors import DispatchError, UsageError
from hpcdispatch.file_io import has_appeared, is_absent
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Job, JobState, Pool
from hpcdispatch.schedulers import job_log_tail, queue_of
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.queue import SUBMIT_TIMEOUT, LimitError, QueueError
from hpcdispatch.settings import RunSettings, TaskOptions
from hpcdispatch.units import format_duration, format_memory
from hpcdispatch.version import __version__

#: "ok", "note" or "FAIL", and the words.
Finding = tuple[str, str]
_WARNING = "hpcdispatch: "


def probe(pool: Pool, run_dir: Path) -> dict[str, Any]:
    """The one task: it finds out where it runs, and whether it may submit."""
    refusal, is_limit = None, False
    try:
        queue_of(pool, RunDirectory(run_dir)).try_submit(pool.script)
    except QueueError as error:
        refusal, is_limit = str(error), isinstance(error, LimitError)
    place = {"host": socket.gethostname(), "python": sys.executable}
    return {**place, "refusal": refusal, "is_limit": is_limit}


def _memory(mebibytes: int | None, otherwise: str) -> str:
    return format_memory(mebibytes * 2**20) if mebibytes else otherwise


def _time(seconds: float) -> str:
    return format_duration(seconds) if math.isfinite(seconds) else "no limit"


def scratch_run(folder: str, remote_python: str | None, profile: str | None) -> Location:
    """A place in that folder for a run of one task."""
    name, remote = f"hpcdispatch-doctor-{os.urandom(4).hex()}", remote_name(folder)
    scratch = f"{remote.host}:{Path(remote.path, name)}" if remote else Path(folder, name)
    if not (remote or "/" in folder or Path(folder).exists()):
        raise UsageError(f"There is no folder {folder}. Make it or, for a host, write {folder}:")
    location = locate(scratch, remote_python, profile)
    location.call(_check_writable, location.directory.path.parent)
    return location


def _check_writable(folder: Path) -> None:
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(
            f"{folder} is not a folder that you can write to. Make it, or name another."
        )


def check_connection(location: Location) -> Iterator[Finding]:
    """Making the location has already logged in, and compared the versions."""
    if remote := location.directory.remote:
        began = time.monotonic()
        host, milliseconds = location.call(socket.gethostname), 1000 * (time.monotonic() - began)
        yield (
            "ok",
            f"ssh reaches {remote.host}, at {host}. A round trip takes {milliseconds:.0f} ms.",
        )
        version, python, executable = location.call(Greeting.own)
        yield "ok", f"It has hpcdispatch {version} on Python {python}, as here, in {executable}."


class _CheckFailed(Exception):
    pass


class Doctor:
    """Sends one job, and checks step by step how far it gets."""

    def __init__(self, scheduler: Scheduler, settings: RunSettings) -> None:
        self._scheduler = scheduler
        self._needs_to_submit = settings.manager == "job"
        self._settings = settings

    def run(self, location: Location, timeout: float) -> Iterator[Finding]:
        """`location` is where it may make a run."""
        self._call, self._directory = call, directory = location.call, location.directory
        try:
            call(self._scheduler.check_available)
        except UsageError as error:
            yield "FAIL", str(error)
            return
        self._deadline, self._timeout = time.monotonic() + timeout, timeout
        self._client, has_passed = Client(location, progress=False), True
        try:
            config = make_config(location, [self._scheduler], self._settings)
            calls = self._client.calls(config, TaskOptions())
            self._future = calls.submit(probe, (config.pools[0], directory.path), {})
            self._client.connection.close()
            for finding in self._examine():
                has_passed &= finding[0] != "FAIL"
                yield finding
        except _CheckFailed as failure:
            has_passed = False
            yield "FAIL", str(failure)
        finally:
            control.cancel(self._client, Selection())
            self._client.disconnect()
            if has_passed:
                call(shutil.rmtree, directory.path, ignore_errors=True)
        if not has_passed:
            yield "note", f"The job's script and logs are in {directory}, which you may delete."

    @property
    def _job(self) -> Job:
        return next((job for job in self._client.state.jobs.values() if job.id), Job("", ""))

    def _comes_true(self, condition: Callable[[], object], within: float = math.inf) -> bool:
        """Wait for the condition, at most until the task or the run has ended."""
        with suppress(DispatchError):
            timeout = min(within, self._deadline - time.monotonic())
            self._client.watcher.wait_until(lambda: condition() or self._future.done(), timeout)
        return bool(condition())

    def _examine(self) -> Iterator[Finding]:
        """The findings of each step. Raises _CheckFailed at the first that does not work."""
        directory, future, call = self._directory, self._future, self._call
        if not self._comes_true(lambda: self._job.id, within=SUBMIT_TIMEOUT):
            why = self._client.watcher.failure or "See above."
            raise _CheckFailed(f"The scheduler does not accept the job. {why}")
        yield "ok", f"The scheduler accepts the header, as job {self._job.id}."

        folder = directory.job(self._job.name)
        self._comes_true(
            lambda: call(has_appeared, folder.log) or "will not start" in self._job.reason
        )
        if self._job.state is JobState.PENDING and not call(has_appeared, folder.log):
            raise _CheckFailed(
                f"The job does not start: {self._job.reason or 'it waits in the queue'}. Ask for "
                "less, or another queue; or, if the queue is only busy, give a longer --timeout."
            )
        if call(is_absent, folder.log):
            raise _CheckFailed(
                f"The job wrote nothing into {directory.path.parent} ({self._job.reason}), so "
                "its node most likely does not see that folder. Keep runs on a file system "
                "that the nodes share, and name it in the header where the site wants that."
            )
        yield "ok", "The job starts, and its node sees the run directory."

        if not self._comes_true(lambda: call(folder.listing).nodes) or (
            self._comes_true(future.done) and "cannot be loaded" in self._log()
        ):
            raise _CheckFailed(
                "The job fails in its setup, or lacks the Python and hpcdispatch that are here. "
                f"Fix --setup, or give --python a Python that the nodes see. {self._log()}"
            )
        yield "ok", f"The node's Python has hpcdispatch {__version__}, as here."

        if not future.done() or future.exception():
            raise _CheckFailed(
                "No task came through from the manager. Name a network that both are on with "
                f"--head-interface and --interface, or use --manager job. {self._log()}"
            )
        found = future.result()
        place = f"on {found['host']}, in {found['python']}"
        yield "ok", f"The node reaches the manager: a task ran {place}."
        for line in self._call(job_log_tail, self._directory, self._job).splitlines():
            if line.startswith(_WARNING):
                yield "note", f"The job's log says: {line.removeprefix(_WARNING)}"
        if self._scheduler.is_batch:
            yield self._check_size(self._job)
            yield self._check_submitting(found["refusal"], found["is_limit"])

    def _check_size(self, job: Job) -> Finding:
        asked, got = self._client.state.pools[job.pool].size, job.granted
        assert got
        usable = job.cores // got.nodes
        limit = got.walltime or math.inf
        rows = [
            ("cores", asked.cores, got.cores or usable),
            ("memory", _memory(asked.memory, "none"), _memory(got.memory, "no stated limit")),
            ("time", _time(asked.walltime or math.inf), _time(limit)),
        ]
        lines = [f"{name}: asked for {wanted}, got {given}" for name, wanted, given in rows]
        if usable < got.cores:
            lines[0] += f"; tasks use {usable}, since the node was not given whole"
        has_less = (
            usable < asked.cores
            or 0 < (got.memory or 0) < (asked.memory or 0)
            or limit < (asked.walltime or 0)
        )
        heading = "less than was asked for" if has_less else "what was asked for, or more"
        return "note" if has_less else "ok", "\n".join([f"The node has {heading}:", *lines])

    def _check_submitting(self, refusal: str | None, is_limit: bool) -> Finding:
        if not refusal:
            return "ok", "The node may submit jobs, so a run can outlive this host's processes."
        mark = "FAIL" if self._needs_to_submit else "note"
        if is_limit:
            return mark, (
                "The node may submit, but the queue takes no further job of yours now. If it never "
                "takes two, a manager in a job can queue no successor: keep the manager on a login "
                f"node. {refusal}"
            )
        return mark, (
            "The node may not submit jobs. Keep the manager on a login node, and if it is killed "
            "there, run `hpcdispatch resume`; or try --command-prefix 'ssh LOGIN_NODE'. "
            f"{refusal}"
        )

    def _log(self) -> str:
        tail = self._call(job_log_tail, self._directory, self._job)
        waited = "" if self._future.done() else f"Waited {format_duration(self._timeout)}. "
        return waited + (f"The job's log ends:\n{tail}" if tail else "The job's log is empty.")
