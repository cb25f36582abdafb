"""The manager's shell: it observes, lets the policies decide, journals, and only then acts."""

from __future__ import annotations

import errno
import math
import os
import signal
import threading
import time
from contextlib import suppress

import msgspec

from hpcdispatch.engines.base import ClusterHead, Head
from hpcdispatch.engines.messages import exchange_interval
from hpcdispatch.errors import DispatchError, UsageError
from hpcdispatch.events import event_log
from hpcdispatch.interpreter import allow_many_files
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.environments import EnvironmentCleaner
from hpcdispatch.journal.lease import HeldLease, LeaseWatch
from hpcdispatch.journal.log import JournalWriter, shed
from hpcdispatch.journal.records import Accepted, Job, JobState, Running, SetBack, Stopped
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.summary import write_summary
from hpcdispatch.manager.core.messages import Cancel
from hpcdispatch.manager.core.recorder import Books
from hpcdispatch.manager.core.step import JobPolicy
from hpcdispatch.manager.core.tasks.outcomes import TaskPolicy
from hpcdispatch.manager.io.channels import Links
from hpcdispatch.manager.io.head import Hosting
from hpcdispatch.manager.io.scheduler_client import Courier
from hpcdispatch.schedulers import scheduler_of
from hpcdispatch.timers import Every, pause_after


class _JournalFullError(Exception):
    """Any other error just ends this manager, and the next one adopts its jobs."""


def rest_after_step(nodes: int, new_tasks: int) -> float:
    """A step costs much the same for one reply or task as for many, so let them gather."""
    return 0.0002 * max(nodes - 2, min(new_tasks, 100))


class JobManager:
    """Manages a run in this process, in the foreground. Runs otherwise start their own manager."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self._directory = RunDirectory(run_dir).check()
        self._directory.check_private()

    def run(self) -> None:
        """Return when no work is left, or raise the error that stopped the run."""
        watch = LeaseWatch(self._directory)
        watch.look()
        first_seen = watch.lease, watch.holder
        while not watch.is_vacant(60):
            if watch.holder and (watch.lease, watch.holder) != first_seen:
                process = watch.holder.process
                raise UsageError(
                    f"{self._directory} already has a manager: process {process.pid} on "
                    f"{process.host}. Follow it with `hpcdispatch resume {self._directory}`."
                )
            time.sleep(0.2)
            watch.look()
        if not (held_lease := HeldLease.claim(self._directory, watch.lease.number + 1, starts=1)):
            return self.run()
        loop = ManagerLoop(held_lease, inside=None, may_stand_in=False)
        loop.serve()
        if stopped := loop.state.stopped:
            raise stopped.to_error()
        return None


class ManagerLoop:
    """One manager's time in charge."""

    def __init__(
        self, held_lease: HeldLease, inside: str | None, *, may_stand_in: bool = True
    ) -> None:
        """`inside` is `job/rank` if this process runs in one of the run's batch jobs."""
        self._held_lease, self._lease, self._directory = (
            held_lease,
            held_lease.lease,
            held_lease.lease.directory,
        )
        self._own_node = inside.split("/") if inside else None
        self._may_stand_in = may_stand_in and not inside
        self._events = event_log(self._lease.events, lease=self._lease.number)
        self._journal = JournalWriter(self._lease.journal)
        self._journal_length = 0
        self._replay = Replay(self._directory).refresh()
        self.state = self._replay.state
        self._environments = EnvironmentCleaner(self._replay)
        self._books = Books(self.state, time.time)
        self._tasks = TaskPolicy(self._books)
        self._jobs = JobPolicy(
            self._books,
            self._tasks,
            time.monotonic(),
            new_name=lambda: f"hd{len(self.state.jobs) + 1}-{os.urandom(3).hex()}",
            log_tail=self._directory.job_log_tail,
            own_job=self._own_node[0] if self._own_node else None,
        )
        self._alarm = threading.Event()
        self._links = Links(
            self._directory,
            self._lease.number,
            self._books,
            self._tasks,
            self._jobs.roster,
            self._alarm.set,
        )
        self._courier = Courier(self._directory, self.state.pools, self._alarm.set)
        self._hosting = Hosting(
            held_lease, self._books, self._events, self._alarm.set, is_in_job=bool(inside)
        )
        self._is_terminated = False
        self._active_at = time.monotonic()
        self._is_summary_stale = True
        self._summarize, self._note_running = Every(0.5), Every(0.2)

    def serve(self) -> None:
        allow_many_files()
        self._events.info("manager started", pid=os.getpid(), inside=self._own_node)
        on_main_thread = threading.current_thread() is threading.main_thread()
        previous = on_main_thread and signal.signal(signal.SIGTERM, self._terminate)
        try:
            for record in self._replay.unaccepted() if self._replay.damage() else ():
                self._books.record(record)
            self._links.read_files(time.monotonic(), everything=True)
            known = len(self.state.tasks)
            while self._step(now := time.monotonic()):
                # Engines and errands raise the alarm, but a client's tasks must be looked for.
                is_idle = self.state.may_get_work and self._tasks.has_idle_core
                quiet = now - self._active_at if is_idle else math.inf
                time.sleep(rest_after_step(len(self._links), len(self.state.tasks) - known))
                known = len(self.state.tasks)
                self._alarm.wait(pause_after(quiet))
                self._alarm.clear()
            if not self._lease.is_superseded():
                self._commit()
                self._write_summary()
            self._held_lease.announce(starts=0)
        except _JournalFullError as error:
            self._abandon(error)
        finally:
            if on_main_thread:
                signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
            self._hosting.close()
            self._events.info("manager ended")
            self._held_lease.announce(released=True)

    def _write_summary(self) -> None:
        with suppress(OSError):  # Readers can do without it.
            write_summary(self._replay, self._lease)
        self._is_summary_stale = False
        self._environments.remove_unneeded()

    def _terminate(self, *_: object) -> None:
        self._is_terminated = True

    def _step(self, now: float) -> bool:
        """Returns whether to go on."""
        head = self._observe(now)
        if self._must_leave(now):
            return False
        errands = self._jobs.step(now)
        if self._note_running(now):
            self._tasks.note_running()
        self._commit()
        # A successor seals our journal only after it has its lease. So if there is none now, it
        # will see all that we are about to do.
        if self._lease.is_superseded():
            return False
        for errand in errands:
            self._courier.send(errand)
        if isinstance(head, ClusterHead):
            while self._jobs.cluster and self._jobs.cluster.retirements:
                head.retire(*self._jobs.cluster.retirements.pop())
        elif head:
            self._links.send(head, now)
        if self._jobs.endings.saw_progress:
            self._held_lease.announce(starts=0)
        self._summarize.period = max(0.5, exchange_interval(len(self._links)))
        if self._is_summary_stale and self._summarize(now):
            self._write_summary()
        return not self._jobs.is_over(now)

    def _observe(self, now: float) -> Head | ClusterHead | None:
        self._held_lease.announce(
            takeover_after=self.state.settings.takeover_after, stand_in=self._stands_in
        )
        for errand, answer in self._courier.answers():
            self._jobs.roster.answered(errand, answer, now)
        head = None if self._stands_in else self._hosting.head()
        if isinstance(head, ClusterHead) and self._jobs.cluster:
            self._jobs.cluster.observe(head.survey())
        self._links.receive(None if isinstance(head, ClusterHead) else head, now)
        self._links.read_files(now)
        # Last, so that what was submitted or cancelled before a core came free counts for it.
        lengths = self._replay.client_lengths()
        self._replay.read_clients()
        self._replay.read_managers(own=self._lease.number)
        if lengths != self._replay.client_lengths():
            self._active_at, self._is_summary_stale = now, True
        return head

    @property
    def _stands_in(self) -> bool:
        are_batch = all(scheduler_of(pool)._is_batch for pool in self._books.pools)
        return self.state.settings.manager == "job" and are_batch and self._may_stand_in

    def _must_leave(self, now: float) -> bool:
        own = self._own_node and self._tasks.nodes[self._own_node[0]].get(self._own_node[1])
        if own and own.has_left:
            self._jobs.endings.judge_own_job(now)
            return True
        if self._is_terminated or self._hosting.is_outdated:
            return True
        return self._stands_in and (self._hosting.has_head or self._has_handed_over())

    def _has_handed_over(self) -> bool:
        """Whether a job is on its way to manage the run, and nobody waits to hear of it."""
        is_queued = any(job.state is JobState.PENDING for job in self.state.live_jobs())
        is_unwatched = all(client.departed for client in self.state.clients.values())
        return self.state.has_work and is_queued and is_unwatched and self._courier.is_idle

    def _commit(self) -> None:
        if not (records := self._books.take_unwritten()):
            return
        try:
            written = self._journal.append(*records)
            self._journal.sync()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise _JournalFullError(error) from None
            raise
        shed(records, self._journal.path, written, self._journal_length)
        self._journal_length += len(written)
        self._active_at, self._is_summary_stale = time.monotonic(), True
        for record in records:
            if not isinstance(record, Accepted | SetBack | Running):
                self._events.info(
                    type(record).__name__.lower(),
                    **msgspec.to_builtins(msgspec.structs.asdict(record)),
                )
            if isinstance(record, Job) and record.settled:
                folder = self._directory.job(record.name)
                if folder.look().exit_status is None:
                    folder.mark_cancelled()  # In case it lives on, or turns up after all.

    def _abandon(self, error: _JournalFullError) -> None:
        """Nothing more can be recorded, so no job should go on burning its allocation."""
        message = (
            f"The run stopped, since its directory cannot be written: {error}. Free some space or "
            "quota, then run `hpcdispatch resume`. No stored result is lost."
        )
        if self._lease.is_superseded():
            return
        for job in self.state.live_jobs():
            self._courier.run(Cancel([job]))
        with suppress(OSError):
            self._journal.append(Stopped.by(DispatchError(message), self.state.asks))
