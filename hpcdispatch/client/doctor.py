"""`doctor`: a real run of one task, whose traces show how far a job gets."""

from __future__ import annotations

import math
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import hpcdispatch
from hpcdispatch.client import control
from hpcdispatch.client.futures import Results
from hpcdispatch.client.run_config import make_ask
from hpcdispatch.client.session import Session
from hpcdispatch.client.submit.calls import Calls
from hpcdispatch.client.submit.submitter import Submitter
from hpcdispatch.errors import DispatchError, UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Job, JobState, Pool
from hpcdispatch.schedulers import queue_of
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.queue import SUBMIT_TIMEOUT, QueueError
from hpcdispatch.settings import RunSettings, TaskOptions
from hpcdispatch.units import format_duration

#: "ok", "note" or "FAIL", and the words.
Finding = tuple[str, str]


def probe(pool: Pool, run_dir: Path) -> dict[str, str | None]:
    """The task."""
    refusal = None
    try:
        queue_of(pool, RunDirectory(run_dir)).try_submit(pool.script)
    except QueueError as error:
        refusal = str(error)
    return {"host": socket.gethostname(), "python": sys.executable, "refusal": refusal}


class Doctor:
    def __init__(self, scheduler: Scheduler, settings: RunSettings) -> None:
        self._scheduler = scheduler
        self._needs_to_submit = settings.manager == "job"
        self._settings = settings

    def run(self, folder: str, patience: float) -> Iterator[Finding]:
        try:
            self._scheduler._check_available()
        except UsageError as error:
            yield "FAIL", str(error)
            return
        directory = RunDirectory(tempfile.mkdtemp(prefix="hpcdispatch-doctor-", dir=folder))
        self._deadline, self._patience = time.monotonic() + patience, patience
        self._session, is_sound = Session(directory.create(), progress=False), True
        try:
            asked = make_ask(directory, [self._scheduler], self._settings)
            calls = Calls(Submitter(self._session, asked), Results(self._session, 0), TaskOptions())
            self._future = calls.submit(probe, asked.pools[0], directory.path)
            self._session.close()
            for finding in self._examine():
                is_sound &= finding[0] != "FAIL"
                yield finding
        finally:
            control.cancel(self._session, None)
            self._session.depart()
            if is_sound:
                shutil.rmtree(directory.path, ignore_errors=True)
        if not is_sound:
            yield "note", f"The job's script and logs are in {directory}, which you may delete."

    @property
    def _job(self) -> Job:
        return next((job for job in self._session.state.jobs.values() if job.id), Job("", ""))

    def _comes_true(self, condition: Callable[[], object], within: float = math.inf) -> bool:
        """It is given until the task or the run has ended."""
        with suppress(DispatchError):
            self._session.wait_until(
                lambda: condition() or self._future.done(),
                min(within, self._deadline - time.monotonic()),
            )
        return bool(condition())

    def _examine(self) -> Iterator[Finding]:
        directory, future = self._session.directory, self._future
        if not self._comes_true(lambda: self._job.id, within=SUBMIT_TIMEOUT):
            yield (
                "FAIL",
                f"The scheduler does not accept the job. {self._session.failure or 'See above.'}",
            )
            return
        yield "ok", f"The scheduler accepts the header, as job {self._job.id}."

        folder = directory.job(self._job.name)
        self._comes_true(lambda: folder.log.exists() or "will not start" in self._job.reason)
        if self._job.state is JobState.PENDING and not folder.log.exists():
            yield (
                "FAIL",
                (
                    f"The job does not start: {self._job.reason or 'it waits in the queue'}. Ask "
                    f"for less, or another queue; or, if the queue is only busy, give a longer "
                    f"--timeout."
                ),
            )
            return
        if not folder.log.exists():
            yield (
                "FAIL",
                (
                    f"The job wrote nothing into {directory.path.parent} ({self._job.reason}), so "
                    f"its node most likely does not see that folder. Keep runs on a file system "
                    f"that the nodes share, and name it in the header where the site wants that."
                ),
            )
            return
        yield "ok", "The job starts, and its node sees the run directory."

        if not self._comes_true(lambda: folder.look().nodes) or (
            self._comes_true(future.done) and "cannot be loaded" in self._log()
        ):
            yield (
                "FAIL",
                (
                    "The job fails in its setup, or lacks the Python and hpcdispatch that are "
                    f"here. Mend --setup, or give --python a Python that the nodes see. "
                    f"{self._log()}"
                ),
            )
            return
        yield "ok", f"The node's Python has hpcdispatch {hpcdispatch.__version__}, as here."

        if not future.done() or future.exception():
            yield (
                "FAIL",
                (
                    "No task came through from the manager. Name a network that both are on with "
                    f"--head-interface and --interface, or use --manager job. {self._log()}"
                ),
            )
            return
        found = future.result()
        yield (
            "ok",
            f"The node reaches the head: a task ran on {found['host']}, in {found['python']}.",
        )
        if self._scheduler._is_batch:
            yield self._judge_submitting(found["refusal"])

    def _judge_submitting(self, refusal: str | None) -> Finding:
        if not refusal:
            return "ok", "The node may submit jobs, so a run can outlive this host's processes."
        return "FAIL" if self._needs_to_submit else "note", (
            "The node may not submit jobs. Keep the manager on a login node, and if it is killed "
            "there, run `hpcdispatch resume`; or try --command-prefix 'ssh LOGIN_NODE'. "
            f"{refusal}"
        )

    def _log(self) -> str:
        tail = self._session.directory.job_log_tail(self._job)
        waited = "" if self._future.done() else f"Waited {format_duration(self._patience)}. "
        return (
            f"{waited}The job's log ends:\n{tail}" if tail else f"{waited}The job's log is empty."
        )
