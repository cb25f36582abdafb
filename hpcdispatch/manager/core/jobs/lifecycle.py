"""A job's phases, the moves between them, and the one rule for when a job has ended.

Unknown is not dead. A job ends when its script leaves an exit status (`observe_folder`), when the
queue says so (`observe_report`), or when all its nodes have long been silent (`check_silence`). One
that has not started also ends if it was `never_queued`, or once we cancel it (`confirm_cancel`).
"""

import math
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

from msgspec.structs import replace

from hpcdispatch.journal.records import Cause, Hello, Job, JobEnd, JobFiles, JobState
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.schedulers.queue import LimitError, QueueError, RefusedError, Report
from hpcdispatch.units import describe_exit, format_duration

#: Time for a submission whose answer was lost to reach the queue, and for a new job to be listed.
_LOOKUP_DELAY, _LISTING_DELAY = 5.0, 10.0
#: A running job takes a while to die of a cancel, so that is repeated only after this.
_CANCEL_TIMEOUT = 20.0
UNANSWERED = QueueError("Its manager ended while submitting it.")


class Phase(Enum):
    """Where a job is in its life. docs/internals/development.md has the diagram."""

    #: The queue has not confirmed it yet.
    SUBMITTING = auto()
    PENDING = auto()
    #: Pending, and it will not start unless someone acts.
    HELD = auto()
    #: It has its nodes, even while it `is_suspended`.
    RUNNING = auto()
    #: No longer needed: it gets no new tasks, and leaves when its last ones end.
    DRAINING = auto()
    CANCELLING = auto()
    #: It has stopped. What it wrote may still be on its way here.
    ENDED = auto()
    #: All that it wrote has been handled, but the queue may still list it.
    SETTLED = auto()
    GONE = auto()


_IN_QUEUE = {Phase.PENDING, Phase.HELD, Phase.RUNNING}
_LEAVING = {Phase.DRAINING, Phase.CANCELLING, Phase.ENDED}
TRANSITIONS: dict[Phase, set[Phase]] = {
    Phase.SUBMITTING: {Phase.PENDING, *_LEAVING},
    **{phase: _IN_QUEUE - {phase} | _LEAVING for phase in _IN_QUEUE},
    Phase.DRAINING: {Phase.CANCELLING, Phase.ENDED},
    Phase.CANCELLING: {Phase.ENDED},
    Phase.ENDED: {Phase.SETTLED},
    Phase.SETTLED: {Phase.GONE},
    Phase.GONE: set(),
}


class TrackedJob:
    """A job as a manager follows it. Only these methods write its fields."""

    def __init__(
        self, record: Job, nodes: Mapping[str, Node], now: float, write: Callable[[Job], None]
    ) -> None:
        """`write` is given each new version of the record."""
        self.record, self.nodes, self._write = record, nodes, write
        self.name, self.pool = record.name, record.pool
        self.phase = Phase.SETTLED if record.settled else Phase[record.state.name]
        #: Why its submission is unconfirmed, and when to look it up.
        self.submit_error: QueueError | None = None
        self._find_at = math.inf
        # When each of these last happened, on the manager's clock.
        self.queued_at = self.running_at = self.draining_at = now
        self.looked_at = self.polled_at = self.cancel_sent_at = -math.inf
        self.ended_at = math.inf if self.is_live else now
        #: When its script ended or a cancel went through, so that its place in the queue is free.
        self.vacated_at = math.inf
        self.needs_cancel = self.made_progress = False
        #: Its end says nothing about whether jobs work.
        self.is_excused = False
        #: Its end helped to find a task that kills jobs.
        self.was_bisection = False
        #: Why it could not run the tasks that wait.
        self.misfit = ""
        #: The host of each node, even of one whose runner never started.
        self.hosts: dict[str, str] = {}
        self.had_bad_host = self.has_bad_code = False
        #: As the queue last said. A limit of zero is unknown.
        self.time_limit, self._hint = 0.0, ""
        self._exit_status: int | None = None
        self._was_listed, self._has_runner = False, self.phase is Phase.RUNNING

    def _enter(self, phase: Phase) -> None:
        if phase is not self.phase and phase not in TRANSITIONS[self.phase]:
            raise RuntimeError(f"{self} cannot go from {self.phase.name} to {phase.name}.")
        self.phase = phase

    def _update(self, **changes: Any) -> None:
        if (record := replace(self.record, **changes)) != self.record:
            self.record = record
            self._write(record)
        if record.settled and record.gone:
            self._enter(Phase.GONE)

    def __str__(self) -> str:
        return f"Job {self.record.id or self.name}"

    @property
    def is_wanted(self) -> bool:
        return self.phase is Phase.SUBMITTING or self.phase in _IN_QUEUE

    @property
    def is_active(self) -> bool:
        return self.is_wanted or self.phase is Phase.DRAINING

    @property
    def is_live(self) -> bool:
        return self.is_active or self.phase is Phase.CANCELLING

    @property
    def is_settled(self) -> bool:
        return self.phase in (Phase.SETTLED, Phase.GONE)

    @property
    def was_cancelled(self) -> bool:
        return self.needs_cancel or self.cancel_sent_at > -math.inf

    @property
    def is_suspended(self) -> bool:
        return self.record.is_suspended and self.is_active

    @property
    def was_preempted(self) -> bool:
        """A job that leaves within its grace time may count as completed in the queue."""
        causes = (node.cause for node in self.nodes.values())
        return self.record.end is JobEnd.PREEMPTED or Cause.PREEMPTED in causes

    @property
    def is_probing(self) -> bool:
        return self.record.probe and not self.made_progress

    @property
    def is_failure(self) -> bool:
        """Whether its end counts against its pool, if work waited for it."""
        return not (self.made_progress or self.is_excused or self.was_preempted)

    @property
    def failed_hosts(self) -> list[str]:
        """Once it has ended: the hosts on which it failed by itself before it could run tasks."""
        is_ended_from_outside = self.record.end in (JobEnd.PREEMPTED, JobEnd.OUTSIDE)
        if self.was_cancelled or is_ended_from_outside or self.has_bad_code:
            return []
        causes = {index: node.cause for index, node in self.nodes.items() if node.hello}
        return [h for i, h in self.hosts.items() if causes.get(i, Cause.BROKEN) is Cause.BROKEN]

    @property
    def was_signalled(self) -> bool:
        """Whether a runner had a signal, or the script died of one."""
        return (self._exit_status or 0) > 128 or any(n.was_signalled for n in self.nodes.values())

    @property
    def stage_of_end(self) -> str:
        """Once it has ended: how far it got, as the end of a sentence, if not to a runner."""
        if self.was_cancelled or any(node.hello for node in self.nodes.values()):
            return ""
        if self.hosts:
            return ", during `setup` or the start of Python" if self.was_signalled else ""
        has_begun = self._exit_status is not None
        return f", and never started: {self._hint}" if self._hint and not has_begun else ""

    @property
    def granted_time(self) -> float:
        """Its walltime as last heard of, from the queue or else from its runners."""
        at_start = self.record.granted and self.record.granted.walltime
        return self.time_limit or at_start or math.inf

    @property
    def is_fully_known(self) -> bool:
        """Whether we know of every task that an earlier manager gave it."""
        if not self.nodes:
            return self.is_settled or self._exit_status is not None
        return self.is_settled or all(n.has_replied or n.has_left for n in self.nodes.values())

    # Submitting

    def adopt(self, now: float) -> None:
        """Take it over from an earlier manager."""
        if self.record.id is None and self.is_live:
            self.mark_unconfirmed(UNANSWERED, now)
        elif self.record.id is None:
            self._update(gone=True)

    def confirm(self, job_id: str, now: float) -> None:
        self.submit_error, self._find_at, self.queued_at = None, math.inf, now
        if self.phase is Phase.SUBMITTING:
            self._enter(Phase.PENDING)
        is_new = self.record.state is JobState.SUBMITTING
        self._update(id=job_id, state=JobState.PENDING if is_new else self.record.state)

    def mark_unconfirmed(self, error: QueueError, now: float) -> None:
        """Schedule a look-up after a failed submission, since the job may be queued anyway."""
        self.submit_error = error
        self._find_at = now + (0 if isinstance(error, RefusedError | LimitError) else _LOOKUP_DELAY)

    def take_due_lookup(self, now: float) -> bool:
        if is_due := now >= self._find_at:
            self._find_at = math.inf
        return is_due

    def repeat_lookup(self, now: float) -> None:
        self._find_at = now + min(max(now - self.queued_at, _LOOKUP_DELAY), 60)

    def never_queued(self, now: float) -> None:
        self.submit_error = None
        self.is_excused |= self.is_live
        self.end("never queued", now)
        self.leave_queue()

    # Evidence

    def observe_runners(self, hellos: list[Hello]) -> bool:
        """Returns whether that is the first sign of its running."""
        if (cores := sum(hello.size.cores for hello in hellos)) > self.record.cores:
            granted = hellos[0].granted and replace(hellos[0].granted, nodes=len(hellos))
            started_at = self.record.started_at or hellos[0].at
            self._update(cores=cores, started_at=started_at, granted=granted)
        is_first, self._has_runner = not self._has_runner, True
        return is_first

    def observe_folder(self, files: JobFiles, now: float) -> None:
        self.looked_at = now
        self.hosts |= files.hosts
        # The manager that queued this successor has also cancelled it.
        self.is_excused |= bool(files.is_cancelled and self.record.after and not files.nodes)
        if (status := files.exit_status) is not None and self._exit_status is None:
            self._exit_status, self.vacated_at = status, now
            # The shell reports a death by signal as 128 and its number.
            self.end(describe_exit(128 - status if 128 < status < 160 else status), now)

    def observe_report(self, report: Report, polled_at: float, now: float) -> bool:
        """Returns whether the job waits or runs as the report says, and is not to be cancelled."""
        self.polled_at, self.time_limit = polled_at, report.time_limit or self.time_limit
        self._hint = report.hint
        for node in self.nodes.values() if report.is_suspended else ():
            node.suspend(now)
        if report.host:
            self.hosts.setdefault("0", report.host)
        if report.state is JobState.ENDED:
            if report.end is not JobEnd.FORGOTTEN or self._may_be_forgotten(polled_at):
                is_vague = self.was_cancelled or report.end in (JobEnd.OTHER, JobEnd.FORGOTTEN)
                reason = self.record.reason if is_vague and not self.is_live else report.reason
                self._enter_ended(now)
                self._update(state=JobState.ENDED, reason=reason, gone=True, end=report.end)
            return False
        if polled_at <= self.cancel_sent_at:  # It tells nothing of that cancel.
            return False
        self._was_listed, is_pending = True, report.state is JobState.PENDING
        was_requeued = is_pending and self._exit_status is not None
        if self.was_cancelled or was_requeued:
            self.needs_cancel = is_pending or now > self.cancel_sent_at + _CANCEL_TIMEOUT
        elif self.is_live and not (is_pending and self.nodes):
            self.set_queue_state(report, now)
            return True
        return False

    def _may_be_forgotten(self, polled_at: float) -> bool:
        """Whether an unlisted job has ended. Listings lag, so a live runner outranks them."""
        if not self.is_active:
            return True
        if any(node.heard_at > polled_at - _LISTING_DELAY for node in self.nodes.values()):
            return False
        return self._was_listed or polled_at > self.queued_at + _LISTING_DELAY

    def set_queue_state(self, report: Report, now: float) -> None:
        if self.phase in _IN_QUEUE:
            self._enter(Phase.HELD if report.is_stuck else Phase[report.state.name])
        if self.record.state is not JobState.RUNNING:
            self.running_at = now
        reason = f"{report.reason}; will not start by itself" if report.is_stuck else report.reason
        self._update(state=report.state, reason=reason, is_suspended=report.is_suspended)

    def note_unreadable_queue(self) -> None:
        if self.record.state is JobState.PENDING:
            self._update(reason="unknown, as the queue cannot be read")

    def check_silence(self, now: float, timeout: float) -> None:
        nodes = self.nodes.values()
        if nodes and all(node.is_dead and now - node.heard_at > timeout for node in nodes):
            self.cancel()
            self.end(f"given up after {format_duration(timeout)} of silence", now)

    def set_trouble(self, trouble: str) -> None:
        if trouble != self.record.trouble:
            self._update(trouble=trouble)

    def set_workers(self, count: int) -> None:
        self._update(workers=count)

    def note_progress(self) -> None:
        self.made_progress = True

    def note_lost_node(self) -> None:
        self._update(has_lost_node=True)

    def note_bisection(self) -> None:
        self.was_bisection = True

    def note_bad_code(self) -> None:
        """It ends for code that loads nowhere, which is no fault of its pool or its hosts."""
        self.has_bad_code = self.is_excused = True

    def excuse(self) -> None:
        """Its end is not to count against its pool."""
        self.is_excused = True

    # Ending

    def drain(self, now: float, *, is_excused: bool = False, misfit: str = "") -> None:
        """Give it no more tasks. Its runners leave by themselves once their running ones end."""
        self._enter(Phase.DRAINING)
        self.draining_at, self.misfit = now, self.misfit or misfit
        self.is_excused |= is_excused

    def drain_for_bad_host(self, host: str, now: float) -> None:
        """Drain it, since its hosts are bad. That is a failure unless it helped to find that."""
        self.had_bad_host = True
        is_excused = any(node.has_taken for node in self.nodes.values())
        self.drain(now, is_excused=is_excused, misfit=f"tasks fail on its host, {host}")

    def cancel(self, *, is_excused: bool = False) -> None:
        self.needs_cancel |= not self.was_cancelled
        self.is_excused |= is_excused
        if self.is_live:
            self._enter(Phase.CANCELLING)

    def send_cancel(self, now: float) -> None:
        self.needs_cancel, self.cancel_sent_at = False, now

    def confirm_cancel(self, now: float) -> None:
        if self.record.state is not JobState.RUNNING:
            self.vacated_at = min(self.vacated_at, now)
            self.end("no longer needed", now)

    def end(self, reason: str, now: float) -> None:
        if self.is_live:
            self._enter_ended(now)
            self._update(state=JobState.ENDED, reason=reason)

    def _enter_ended(self, now: float) -> None:
        if self.is_live:
            self._enter(Phase.ENDED)
            self.ended_at = now

    def settle(self, reason: str, time_of_day: float) -> None:
        self._enter(Phase.SETTLED)
        ends = (node.left_at or time_of_day for node in self.nodes.values())
        self._update(settled=True, reason=reason, ended_at=max(ends, default=time_of_day))

    def leave_queue(self) -> None:
        self._update(gone=True)
