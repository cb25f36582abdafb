"""The runner's loop: it keeps the slots fed, the manager informed, and leaves before the kill."""

import functools
import math
import signal
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from hpcdispatch.engines.messages import Reply
from hpcdispatch.errors import DispatchError
from hpcdispatch.events import event_log
from hpcdispatch.file_io import length_of, private_scratch, read_part
from hpcdispatch.journal.live import OUTPUT, PROGRESS, LiveWriter
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.records import Cause, Heartbeat, Leaving, Left, SubmissionId
from hpcdispatch.runner.allocation import Allocation
from hpcdispatch.runner.exchange import ExchangeServer
from hpcdispatch.runner.output import GATHER_SECONDS, TaskOutput, log
from hpcdispatch.runner.signals import SPREAD, JobSignals
from hpcdispatch.runner.slots.batching import reply_gap
from hpcdispatch.runner.slots.binding import Binder
from hpcdispatch.runner.slots.handle import Slot
from hpcdispatch.runner.slots.job_status import JobStatus
from hpcdispatch.runner.slots.messages import SlotSettings
from hpcdispatch.runner.slots.pool import SlotPool
from hpcdispatch.runner.uplink import Uplink
from hpcdispatch.settings import heartbeat_period
from hpcdispatch.timers import Every
from hpcdispatch.units import count_of

_TICK = 0.1
_EARLY_SHARE = 0.1
_SHOWN_AFTER = 0.3
_MAX_REPLY_BYTES = 4 * 2**20
#: Seconds that tasks can count on after a TERM. PBS kills the whole job after ten.
_TERM_GRACE = 7.0
#: A batch system has its own time for the kill. This bounds the wait where a TERM came without one.
_LONGEST_TERM_GRACE = 1800.0


class Runner:
    """The main process of a node in a Dispatcher's job."""

    def __init__(self, allocation: Allocation, scratch: str) -> None:
        """`scratch` is a folder for its tasks' temporary files."""
        directory, settings = allocation.directory, allocation.settings
        self._allocation, self._deadline = allocation, allocation.deadline
        self._signals, self._now = JobSignals(allocation.deadline), allocation.deadline.now
        self._leaving: Leaving | None = None
        #: When tasks are to be warned, when a signal makes us leave, and when a TERM came.
        self._warn_tasks_at = self._cut_short_at = self._terminated_at = math.inf
        self._folder = directory.job(allocation.job)
        self._events = event_log(self._folder.events(allocation.index), node=allocation.node)
        self._live_progress = LiveWriter(self._folder.live(allocation.index, PROGRESS))
        self._live_output = LiveWriter(self._folder.live(allocation.index, OUTPUT))
        self._journal = JournalWriter(self._folder.journal(allocation.index), is_shared=True)
        self._synced = 0
        self._scratch = private_scratch()
        self._uplink = Uplink(allocation, Path(self._scratch.name))
        self._exchange = ExchangeServer(Path(self._scratch.name) / "runner")
        self._output = TaskOutput()
        self._status = JobStatus.open(job_status := JobStatus.create())
        for_slots = SlotSettings(
            str(directory.path),
            str(self._journal.path),
            settings.file_latency,
            self._signals.idle_step,
            job_status,
            str(self._folder.script),
            settings.queued,
            scratch,
        )
        self._binder = Binder(allocation, scratch)
        start_slot = functools.partial(Slot, for_slots, output=self._output)
        self._slots = SlotPool(self._binder, self._journal, start_slot)
        self._check_due = Every(min(2, heartbeat_period(settings.takeover_after)))
        self._look_for_manager = Every(0.2)
        self._beat = Every(heartbeat_period(settings.takeover_after))
        self._report = Every(settings.log_interval)

    def run(self) -> int:
        """Work until it is time to leave. Returns the job's exit status."""
        try:
            self._journal.append(hello := self._allocation.hello())
            host, pid = hello.process.host, hello.process.pid
            self._events.info("runner started", host=host, pid=pid, cores=hello.size.cores)
            while not self._is_over(now := self._now()):
                self._step(now)
            return self._leave()
        finally:
            self._slots.kill()
            self._signals.close()
            is_timely = self._leaving and self._leaving.cause in (Cause.WALLTIME, Cause.WARNED)
            self._uplink.close(has_time=bool(is_timely))
            self._scratch.cleanup()

    @property
    def _leave_at(self) -> float:
        return min(self._deadline.leave_at, self._cut_short_at)

    def _is_over(self, now: float) -> bool:
        if self._status.has_had_term and not self._status.is_terminated:
            return False  # Until it is known whom the TERM has reached.
        return self._leaving is not None and (self._slots.is_empty or now >= self._leave_at)

    def _step(self, now: float) -> None:
        self._handle_warnings(now)
        self._receive(now)
        self._slots.step(now)
        if fault := self._slots.fault:
            self._begin_leaving(Cause.BROKEN, fault.message, fault.unloadable)
        is_trickling = self._output.pump()
        self._publish(now)
        if self._exchange.held and now >= self._reply_due():
            self._reply(now)
        if self._check_due(now) or (not self._uplink.is_attached and self._look_for_manager(now)):
            self._check_manager(now)
        if self._report(now):
            self._report_progress()
        if not self._is_over(now):
            timeout = min(_TICK, self._reply_due() - now) if self._exchange.held else _TICK
            readables = [*self._slots.connections(), *self._exchange.readables()]
            if is_trickling:  # Or each line that a task prints would cost a whole step.
                wait(readables, max(min(timeout, GATHER_SECONDS), 0))
            else:
                wait([*readables, self._output.source], max(timeout, 0))

    def _publish(self, now: float, *, is_last: bool = False) -> None:
        """Show what the running tasks have reported and printed. Short ones are left out."""
        for live, field in ((self._live_progress, "progress"), (self._live_output, "printed")):
            if is_last or live.is_due(now, self._slots.interval):
                slots = self._slots.running_since(now - _SHOWN_AFTER)
                values = {key: each for key, s in slots.items() if (each := getattr(s, field))}
                live.write(values, now, is_last=is_last)

    def _handle_warnings(self, now: float) -> None:
        for number in self._signals.take():
            if number == signal.SIGTERM:
                has_kill = self._allocation.settings.queued or self._signals.reached_steps
                self._terminate(now, _LONGEST_TERM_GRACE if has_kill else _TERM_GRACE)
            else:
                self._take_warning(now)
        if now >= self._deadline.warn_at:
            self._begin_leaving(Cause.WALLTIME)
        if now >= self._warn_tasks_at:
            self._warn_tasks(now)
        self._status.idle_child = self._signals.idle_pid
        self._status.suspended = self._deadline.suspended
        self._status.leave_at = min(self._leave_at, self._terminated_at + _TERM_GRACE)

    def _take_warning(self, now: float) -> None:
        self._begin_leaving(Cause.WARNED)
        self._cut_short_at = min(self._cut_short_at, now + self._deadline.notice)

    def _terminate(self, now: float, grace: float) -> None:
        self._cut_short_at = min(self._cut_short_at, now + grace)
        if not self._status.has_had_term:
            self._status.has_had_term = True
            self._begin_leaving(Cause.TERMINATED)
            self._terminated_at, self._warn_tasks_at = now, now + SPREAD

    def _warn_tasks(self, now: float) -> None:
        status, reached_all = self._status, self._signals.reached_all
        status.reached_all = sum(1 << number for number in reached_all if number > 0)
        status.reached_steps = sum(1 << number for number in self._signals.reached_steps)
        status.is_warned, status.is_terminated = True, status.has_had_term
        self._warn_tasks_at = math.inf
        if status.is_terminated:
            self._slots.dismiss_idle(now)
            if signal.SIGTERM not in reached_all:
                self._slots.terminate()
                if signal.SIGTERM in self._signals.reached_steps:
                    self._journal.append(Leaving(Cause.PREEMPTED))

    def _begin_leaving(
        self, cause: Cause, detail: str = "", unloadable: SubmissionId | None = None
    ) -> None:
        signalled, now = cause in (Cause.WARNED, Cause.TERMINATED), self._now()
        if self._leaving and not signalled:
            return
        self._slots.close(now, signalled=signalled)
        if not self._leaving:
            self._leaving = Leaving(cause, detail, unloadable)
            self._warn_tasks_at = now + SPREAD * signalled
            log(f"hpcdispatch: {detail}\n".encode() if detail else b"")
            self._events.info("runner leaving", cause=cause.value, detail=detail)
            self._journal.append(self._leaving)
            self._slots.has_news = True

    def _receive(self, now: float) -> None:
        for request in self._exchange.receive(now):
            self._uplink.heard(now)
            if request.time_limit:
                self._deadline.change_limit(request.time_limit)
            early_until = now + max(_EARLY_SHARE * (self._leave_at - now), 5)
            self._slots.early_until = min(self._slots.early_until, early_until)
            self._slots.interval = request.interval
            self._slots.take(request.submissions, request.work, now)
            if request.drop:
                self._slots.drop(set(request.drop), now)
            if request.warn:
                self._take_warning(now)
            elif request.dismiss:
                self._begin_leaving(Cause.DISMISSED)

    def _reply_due(self) -> float:
        if not self._slots.has_news:
            return self._exchange.due
        gap = reply_gap(self._slots.interval, self._slots.idle_share)
        return min(self._exchange.due, self._exchange.answered_at + gap)

    def _reply(self, now: float) -> None:
        assert self._exchange.held
        data, _ = read_part(self._journal.path, self._exchange.held.offset, _MAX_REPLY_BYTES)
        self._sync(self._exchange.held.offset + len(data))  # Before anyone hears of an outcome.
        self._slots.has_news = len(data) == _MAX_REPLY_BYTES
        left = self._leave_at - now
        reply = Reply(
            data,
            self._slots.room(),
            self._slots.prefetch,
            left if left < math.inf else None,
            now < self._slots.early_until,
            self._binder.rendezvous,
            self._slots.room_by_depth(),
        )
        self._exchange.answer(reply, now)

    def _sync(self, length: int) -> None:
        if length > self._synced:
            self._journal.sync()
            self._synced = length

    def _check_manager(self, now: float) -> None:
        if (files := self._folder.listing()).is_cancelled:
            self._terminate(now, _TERM_GRACE)
        elif files.is_warned and not self._leaving:
            self._take_warning(now)
        if now - self._exchange.answered_at > self._beat.period and self._beat(now):
            self._journal.append(Heartbeat())
        self._sync(length_of(self._journal.path) or 0)
        if self._leaving and self._leaving.cause is Cause.TERMINATED:
            return
        try:
            self._uplink.step(now)
        except DispatchError as error:
            if self._slots.is_empty:  # Until then there are results to be had.
                self._begin_leaving(Cause.BROKEN, str(error))

    def _report_progress(self) -> None:
        cpu_seconds, memory = 0.0, 0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                cpu_seconds += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
        self._events.info(
            "progress",
            finished=self._slots.finished,
            running=self._slots.running,
            cpu_seconds=round(cpu_seconds, 2),
            memory=memory,
        )

    def _leave(self) -> int:
        assert self._leaving
        if self._slots.running and self._leaving.cause in (Cause.WALLTIME, Cause.WARNED):
            tasks = count_of(self._slots.running, "task")
            advice = "If they were saving, raise warn_before."
            log(f"hpcdispatch: the job's time is up, so it kills {tasks}. {advice}\n".encode())
        self._slots.dismiss_idle(self._now())
        deadline = max(min(self._leave_at, self._status.leave_at), self._now() + 1)
        while self._slots.reap_exiting(now := self._now()) and now < deadline:
            wait([self._output.source], 0.01)
            self._output.pump()
        self._publish(self._now(), is_last=True)
        self._slots.kill()
        self._slots.charge_failures(math.inf)
        self._output.finish()
        self._journal.append(Left(time.time()))
        self._journal.sync()
        self._report_progress()
        # The manager would find all this on disk, but perhaps only after the file system's delay.
        deadline = self._now() + 0.5
        while self._uplink.is_attached and not self._exchange.held and self._now() < deadline:
            wait(self._exchange.readables(), 0.05)
            list(self._exchange.receive(self._now()))
        if self._exchange.held:
            self._reply(self._now())
            time.sleep(0.05)  # For the engine worker to pass it on.
        return int(self._leaving.cause is Cause.BROKEN)
