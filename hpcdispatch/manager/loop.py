"""The manager's loop: it observes, lets the core decide, journals, and only then acts."""

import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress

import msgspec

from hpcdispatch.engines.base import ClusterHead, Head
from hpcdispatch.engines.messages import exchange_interval
from hpcdispatch.errors import DispatchError, UsageError
from hpcdispatch.events import event_log
from hpcdispatch.file_io import NO_SPACE, length_of, write_whole
from hpcdispatch.interpreter import allow_many_files
from hpcdispatch.journal import records as r
from hpcdispatch.journal.environments import EnvironmentCleaner
from hpcdispatch.journal.lease import HeldLease
from hpcdispatch.journal.log import FrameReader, JournalWriter
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.stop_note import leave_stop_note
from hpcdispatch.journal.summary import write_summary
from hpcdispatch.limits import limits_behind
from hpcdispatch.manager.core import messages as m
from hpcdispatch.manager.core.on_end import announcement
from hpcdispatch.manager.core.step import ManagerCore
from hpcdispatch.manager.io.channels import NodeChannels
from hpcdispatch.manager.io.head import HeadServer
from hpcdispatch.manager.io.on_end import run_on_end
from hpcdispatch.manager.io.scheduler_client import SchedulerClient
from hpcdispatch.processes import ProcessId
from hpcdispatch.schedulers import job_log_tail, limits_of
from hpcdispatch.timers import LISTING_PERIOD, Every, in_background, pause_after

_PROBE_BYTES = 2**16
#: The least time between two snapshots, apart from the last.
_SNAPSHOT_PERIOD = 3.0
#: While no core is idle, it pauses as if it had been quiet for so much longer.
_EXTRA_QUIET_SECONDS = 2.0


class _JournalFullError(Exception):
    """The disk is full. Any other error just ends this manager, and the next adopts its jobs."""


def rest_after_step(busy_nodes: int, new_tasks: int) -> float:
    """Seconds to pause so that replies and tasks gather: a step costs the same for one or many."""
    nodes = busy_nodes - 2
    # Each step visits every node, so past 500 of them the pause grows again.
    return max(0.002 * min(nodes, 50), 0.0002 * nodes, 0.0002 * min(new_tasks, 100))


class ManagerLoop:
    """One manager, from its claim of a lease until it releases that."""

    def __init__(self, held: HeldLease, inside: str | None, *, may_stand_in: bool = True) -> None:
        """`inside` is `job/index` if this process runs on a node of one of the run's batch jobs."""
        self._held_lease, self._lease, self._directory = held, held.lease, held.lease.directory
        job, _, index = (inside or "").partition("/")
        self._own_node = (job, index) if inside else None
        self._may_stand_in = may_stand_in and not inside
        self._events = event_log(self._lease.events, lease=self._lease.number)
        self._journal = JournalWriter(self._lease.journal)
        self._written = FrameReader(self._lease.journal, r.ManagerRecord)
        self._replay = Replay(self._directory)
        self._replay.read_clients()
        held.take_over(self._replay.state.file_latency)
        if self._replay.has_passed_a_seal():
            self._replay = Replay(self._directory)
        self.state = state = self._replay.state
        self._replay.refresh().find_losses()
        self._environments = EnvironmentCleaner(self._replay)
        self._core = ManagerCore(
            state,
            time.monotonic(),
            limits_of=limits_of,
            token=os.urandom(3).hex(),
            own_node=self._own_node,
            scope=ProcessId.of(os.getpid()).scope,
        )
        self._alarm = threading.Event()
        wake = self._alarm.set
        self._channels = NodeChannels(self._lease, state, self._core.jobs, wake)
        self._queues = SchedulerClient(self._directory, state.pools, wake)
        self._head_server = HeadServer(held, state, self._events, wake, is_in_job=bool(inside))
        self._head: Head | ClusterHead | None = None
        self._logs_to_read: list[m.ReadLog] = []
        self._on_end: tuple[m.RunOnEnd, Future[str | None]] | None = None
        #: Whether to look in the nodes' journals for results that a damaged one has lost.
        self._needs_recovery = self._replay.is_damaged or self._replay.has_unknown_jobs()
        self._checked_config = 0
        self._is_terminated, self._is_summary_stale = False, True
        self._active_at, self._summarize = time.monotonic(), Every(1)
        self._save, self._check_lease = Every(_SNAPSHOT_PERIOD), Every(LISTING_PERIOD)
        self._list_clients, self._list_after_news = Every(LISTING_PERIOD), Every(1)
        self._look_at_clients = Every(0)
        self._save(self._active_at)

    def serve(self) -> None:
        allow_many_files()
        self._events.info("manager started", pid=os.getpid(), inside=self._own_node)
        on_main_thread = threading.current_thread() is threading.main_thread()
        previous = on_main_thread and signal.signal(signal.SIGTERM, self._terminate)
        try:
            known = len(self.state.table)
            while self.step(now := time.monotonic()):
                time.sleep(rest_after_step(self._core.busy_nodes, len(self.state.table) - known))
                known = len(self.state.table)
                self._alarm.wait(self._pause(now))
                self._alarm.clear()
            if not self._lease.is_superseded():
                self._replay.save_snapshot()
                self._replay.find_losses()
                self._write_summary()
            self._held_lease.announce(starts=0)
        except _JournalFullError as error:
            self._abandon(error)
        finally:
            if on_main_thread:
                signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
            self._head_server.close()
            self._events.info("manager ended")
            self._journal.close()
            own = {self._written.name: self._written.offset}
            self._held_lease.announce(released=True, lengths=self._replay.lengths() | own)

    def _terminate(self, *_: object) -> None:
        self._is_terminated = True

    def step(self, now: float) -> bool:
        """Returns whether to go on."""
        decisions = self._core.step(self._observe(now), now, time.time())
        self._commit(decisions.records)
        # A successor seals our journal only after it has its lease. So if there is none now, it
        # will see all that we are about to do.
        if (self._check_lease(now) or decisions.changes_anything) and self._lease.is_superseded():
            return False
        self._act(decisions.requests, now)
        if self._core.has_made_progress:
            self._held_lease.announce(starts=0)
        self._summarize.period = max(1, exchange_interval(len(self._channels)))
        if self._is_summary_stale and self._summarize(now):
            self._write_summary()
        if self._replay.is_snapshot_due and self._save(now):
            self._replay.save_snapshot()
        return not decisions.is_over

    def _observe(self, now: float) -> Iterator[m.Observation]:
        settings = self.state.settings
        self._held_lease.announce(
            takeover_after=settings.takeover_after,
            file_latency=settings.file_latency,
            stand_in=self._stands_in,
        )
        if self._channels.has_reached_a_node or self._has_cluster_workers:
            self._held_lease.announce(is_reached=True)
        if self._needs_recovery:
            self._needs_recovery = False
            yield from self._replay.unaccepted()
        while self._logs_to_read:
            request = self._logs_to_read.pop()
            yield m.Answer(request, job_log_tail(self._directory, request.job))
        yield from self._queues.answers()
        if self._on_end and self._on_end[1].done():
            (command, ended), self._on_end = self._on_end, None
            yield m.Answer(command, ended.result())
        try:
            self._head = head = None if self._stands_in else self._head_server.head()
        except UsageError as error:  # Any other ends this manager, and the next may do better.
            self._head = head = None
            yield r.Stopped.by(error, self.state.config_count)
        if isinstance(head, ClusterHead):
            yield head.load()
        received = self._channels.bytes_received
        yield from self._channels.receive(None if isinstance(head, ClusterHead) else head)
        yield from self._channels.read_files(now)
        # Last, so that what was submitted or cancelled before a core came free counts for it.
        self._read_clients(now, has_news=self._channels.bytes_received > received)
        if self._checked_config != self.state.config_count:
            self._checked_config = self.state.config_count
            yield from self._check_place()
        if self._must_leave():
            yield m.Shutdown()

    def _read_clients(self, now: float, *, has_news: bool) -> None:
        """Without work it looks at every step, since it may be about to end the run."""
        is_due = self._list_clients(now) or (has_news and self._list_after_news(now))
        is_due |= has_news and self._core.has_idle_lender  # Its children may be a new client's.
        lists_folder = is_due or not self.state.has_work
        self._look_at_clients.period = 0.9 * self._pause(now)
        if self._look_at_clients(now) or has_news or lists_folder:
            lengths = self._replay.client_lengths()
            self._replay.read_clients(lists_folder=lists_folder)
            self._replay.read_managers(own=self._lease.number)
            if lengths != self._replay.client_lengths():
                self._active_at, self._is_summary_stale = now, True

    def _pause(self, now: float) -> float:
        """Nodes and queues raise the alarm, but a client's tasks must be looked for."""
        is_idle = self._core.has_idle_lender or (
            self.state.may_get_work and self._core.has_idle_core
        )
        return pause_after(now - self._active_at + (0 if is_idle else _EXTRA_QUIET_SECONDS))

    def _check_place(self) -> Iterator[r.Stopped]:
        """Stop a run that was moved or copied, since its jobs would write to the old place."""
        pools = self.state.current_pools
        places = [pool.run_dir for pool in pools if not self._directory.is_at(pool.run_dir)]
        if places and self.state.has_work:
            error = DispatchError(
                f"The run was moved or copied from {min(places)}. To continue it here, submit "
                "again or run `hpcdispatch resume`."
            )
            yield r.Stopped.by(error, self.state.config_count)

    def _act(self, requests: list[m.Request], now: float) -> None:
        head = self._head
        for request in requests:
            match request:
                case m.Exchange() | m.Wake():
                    self._channels.put(request)
                case m.ReadLog():
                    self._logs_to_read.append(request)
                    self._alarm.set()
                case m.RunOnEnd():
                    self._write_summary()  # The command may ask for it.
                    run = functools.partial(run_on_end, self._directory, request)
                    self._on_end = request, in_background(run, self._alarm.set)
                case m.Retire(job, timeout):
                    if isinstance(head, ClusterHead):
                        head.retire(job, timeout)
                case _:
                    self._queues.send(request)
        if head and not isinstance(head, ClusterHead):
            self._channels.send(head, now)

    @property
    def _stands_in(self) -> bool:
        """Whether it only submits jobs, until the first of them starts a manager of its own."""
        are_batch = all(limits_of(pool).is_batch for pool in self.state.current_pools)
        return self.state.settings.manager == "job" and are_batch and self._may_stand_in

    @property
    def _has_cluster_workers(self) -> bool:
        return any(job.record.workers for job in self._core.jobs.values())

    def _must_leave(self) -> bool:
        if self._is_terminated or self._head_server.is_outdated:
            return True
        return self._stands_in and (self._head_server.has_head or self._has_handed_over())

    def _has_handed_over(self) -> bool:
        """Whether a job is on its way to manage the run, and nobody waits to hear of it."""
        is_queued = any(job.state is r.JobState.PENDING for job in self.state.live_jobs())
        has_client = any(not (c.disconnected or c.job) for c in self.state.clients.values())
        return self.state.has_work and is_queued and not has_client and self._queues.is_idle

    def _commit(self, records: list[r.ManagerRecord]) -> None:
        if not records:
            return
        try:
            written = self._journal.append(*records)
            self._journal.sync()
        except OSError as error:
            if error.errno in NO_SPACE:
                raise _JournalFullError(error) from None
            raise
        for frame in self._written.skip(records, written):
            self.state.table.endings.place(frame)
        self._active_at, self._is_summary_stale = time.monotonic(), True
        for record in records:
            if not isinstance(record, r.Accepted | r.Requeued | r.Running | r.Withdrawn):
                fields = msgspec.to_builtins(msgspec.structs.asdict(record))
                self._events.info(type(record).__name__.lower(), **fields)
            if isinstance(record, r.Job) and record.settled:
                folder = self._directory.job(record.name)
                if (exit_status := folder.listing().exit_status) is None:
                    folder.mark_cancelled()  # In case it lives on, or turns up after all.
                if exit_status != 0 and self.state.has_work:
                    self._check_space()

    def _check_space(self) -> None:
        """On a full disk jobs fail with empty logs, while our journal fills its last block."""
        probe = self._lease.folder / "probe"
        try:
            write_whole(probe, os.urandom(_PROBE_BYTES))
            probe.unlink()
        except OSError as error:
            if error.errno in NO_SPACE:
                raise _JournalFullError(OSError(error.errno, error.strerror)) from None

    def _write_summary(self) -> None:
        with suppress(OSError):  # Readers can do without it.
            write_summary(self._replay, self._lease, self._written.offset)
        self._is_summary_stale = False
        self._environments.remove_unneeded()

    def _abandon(self, error: _JournalFullError) -> None:
        """Cancel the jobs and stop the run, since nothing more can be recorded."""
        message = (
            f"The run stopped, since its directory cannot be written: {error}."
            f"{limits_behind(error)} Free some space or quota, then run `hpcdispatch resume`. "
            "No stored result is lost."
        )
        if self._lease.is_superseded():
            return
        leave_stop_note(self._directory, message)
        for job in self.state.live_jobs():
            self._queues.run(m.Cancel([job]))
        with suppress(OSError):
            self._journal.append(r.Stopped.by(DispatchError(message), self.state.config_count))
        if config := self.state.due_on_end:
            record, request = announcement(self.state, config, "stopped")
            with suppress(OSError):
                self._journal.append(record)
            run_on_end(self._directory, request)
        self._written.offset = length_of(self._journal.path) or 0
