"""Following each job from its submission until the queue is done with it.

Unknown is not dead: a job ends only when its own files or a good poll say so.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from hpcdispatch.journal.directory import JobFiles
from hpcdispatch.journal.records import End, Job, JobState
from hpcdispatch.manager.core.jobs.breaker import next_delay
from hpcdispatch.manager.core.messages import Cancel, Errand, Find, Poll, Submit
from hpcdispatch.manager.core.recorder import Books
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.manager.core.tasks.outcomes import TaskPolicy
from hpcdispatch.processes import describe_exit
from hpcdispatch.schedulers.queue import QueueError, RefusedError, Report

#: Time for a submission whose answer was lost to reach the queue, and for a new job to be listed.
_LOOKUP_DELAY, _LISTING_DELAY = 5.0, 10.0
#: A poll straight after the first submission could not yet say why the job waits.
_FIRST_POLL_DELAY = 3.0
_CANCEL_PATIENCE = 20.0


@dataclass(eq=False)
class Watch:
    """What a manager knows of a job beyond its journal record."""

    job: Job
    nodes: Mapping[str, Node]
    queued_since: float
    running_since: float
    #: Why its submission is in doubt, and when to look for it.
    doubt: QueueError | None = None
    find_at: float = math.inf
    was_listed: bool = False
    has_greeted: bool = False
    looked_at: float = -math.inf
    exit_status: int | None = None
    ended_at: float | None = None
    #: When its script ended or a cancel went through, so that its place in the queue is free.
    vacated_at: float = math.inf
    made_progress: bool = False
    #: Its end says nothing about whether jobs work.
    is_excused: bool = False
    #: Its end brought a task closer to a verdict.
    was_trial: bool = False
    #: Why it could not run the tasks that wait.
    misfit: str = ""
    #: Since when there has been no use for it.
    spare_since: float = math.inf
    dismissed_at: float | None = None
    is_cancelled: bool = False
    cancelled_at: float = -math.inf
    needs_cancel: bool = False

    @property
    def is_live(self) -> bool:
        return self.ended_at is None

    @property
    def is_wanted(self) -> bool:
        return self.is_live and self.dismissed_at is None and not self.is_cancelled

    @property
    def is_probing(self) -> bool:
        return self.job.probe and not self.made_progress

    @property
    def label(self) -> str:
        return f"Job {self.job.id or self.job.name}"


@dataclass
class _Pacing:
    """How the queue of one pool is being asked."""

    submit_at: float = 0
    retry_delay: float = 0
    polled_at: float = -math.inf
    #: Polls and cancels under way. A poll that overlapped a cancel would tell nothing.
    errands_out: int = 0


class Roster:
    def __init__(self, books: Books, tasks: TaskPolicy, now: float, own_job: str | None) -> None:
        self.watches: dict[str, Watch] = {}
        self.own_job = own_job
        #: For each pool, the words of a refusal that stands.
        self.refusals: dict[str, str] = {}
        #: When each pool's last job failed, as far as this manager can know.
        self.failed_at: dict[str, float] = defaultdict(lambda: now)
        self._books = books
        self._tasks = tasks
        self._jobs_seen = 0
        self._submitting: str | None = None
        self._first_submitted_at = -math.inf
        self._pacing: defaultdict[str, _Pacing] = defaultdict(_Pacing)
        self.adopt(now)

    def __iter__(self) -> Iterator[Watch]:
        return iter(list(self.watches.values()))

    @property
    def own(self) -> Watch | None:
        return self.watches.get(self.own_job or "")

    def is_own(self, watch: Watch) -> bool:
        return watch.job.name == self.own_job

    def is_chained(self, watch: Watch) -> bool:
        """Whether it is a successor that waits for its predecessor, whose place it will take."""
        predecessor = self.watches.get(watch.job.after or "")
        return bool(predecessor and predecessor.is_live and not watch.nodes)

    def adopt(self, now: float) -> None:
        """Follow the jobs that a predecessor or the user submitted."""
        jobs = self._books.state.jobs
        if self._jobs_seen == len(jobs):
            return
        self._jobs_seen = len(jobs)
        for job in jobs.values():
            if job.name not in self.watches and not (job.settled and job.gone):
                watch = self._follow(job, now)
                watch.has_greeted = job.state is JobState.RUNNING
                if job.state is JobState.ENDED:
                    watch.ended_at = now
                    self.update(watch, gone=job.gone or job.id is None)
                elif job.id is None:
                    watch.doubt = QueueError("Its manager ended while submitting it.")
                    watch.find_at = now + _LOOKUP_DELAY

    def _follow(self, job: Job, now: float) -> Watch:
        nodes = {} if job.settled else self._tasks.nodes[job.name]
        self.watches[job.name] = Watch(job, nodes, now, now)
        return self.watches[job.name]

    def update(self, watch: Watch, **changes: Any) -> None:
        if (job := replace(watch.job, **changes)) != watch.job:
            watch.job = job
            self._books.record(job)
        if job.settled and job.gone:
            self.watches.pop(job.name, None)

    def end(self, watch: Watch, reason: str, now: float) -> None:
        if watch.is_live:
            watch.ended_at = now
            self.update(watch, state=JobState.ENDED, reason=reason)

    def settle(self, watch: Watch, reason: str) -> None:
        self._tasks.nodes.pop(watch.job.name, None)
        farewells = [node.left_at for node in watch.nodes.values()]
        ended_at = max((at or self._books.calendar() for at in farewells), default=None)
        self.update(watch, settled=True, reason=reason, ended_at=ended_at or self._books.calendar())
        if watch.made_progress and not self.is_own(watch):  # A refusal may have been a limit.
            self.try_again()

    # Asking the queue

    def is_in_doubt(self, pool: str) -> bool:
        return any(watch.doubt and watch.job.pool == pool for watch in self)

    def is_shut(self, pool: str, now: float) -> bool:
        """Whether its queue takes no jobs for now."""
        return pool in self.refusals or self.is_in_doubt(pool) or now < self._pacing[pool].submit_at

    def can_submit(self, pool: str, now: float) -> bool:
        return not (self._submitting or self.is_shut(pool, now))

    def try_again(self) -> None:
        """Something has changed that may let a submission through."""
        self.refusals.clear()
        for pacing in self._pacing.values():
            pacing.submit_at = pacing.retry_delay = 0

    def submit(self, job: Job, now: float) -> Submit:
        if not self.watches:
            self._first_submitted_at = now
        job = replace(job, queued_at=self._books.calendar())
        self._books.record(job)
        self._follow(job, now)
        self._submitting = job.name
        return Submit(job, self._books.state.jobs[job.after].id if job.after else None)

    def cancel(self, watch: Watch) -> None:
        watch.needs_cancel |= not watch.is_cancelled
        watch.is_cancelled = True

    def errands(self, now: float, longest_interval: float) -> list[Errand]:
        errands: list[Errand] = []
        for watch in self:
            if now >= watch.find_at:
                watch.find_at = math.inf
                errands.append(Find(watch.job))
        known = [watch for watch in self if watch.job.id and not watch.job.gone]
        # Successors first, since the end of a job releases its successor.
        to_cancel = sorted((w for w in known if w.needs_cancel), key=lambda w: w.job.after is None)
        for watch in to_cancel:
            watch.needs_cancel, watch.cancelled_at = False, now
        for pool, jobs in _by_pool(to_cancel).items():
            self._pacing[pool].errands_out += 1
            errands.append(Cancel(jobs))
        for pool, jobs in _by_pool(known).items():
            pacing = self._pacing[pool]
            interval = min(self._books.poll_interval(pool), longest_interval)
            first_at = self._first_submitted_at + min(interval, _FIRST_POLL_DELAY)
            if now >= max(pacing.polled_at + interval, first_at) and not pacing.errands_out:
                pacing.polled_at, pacing.errands_out = now, 1
                errands.append(Poll(jobs, now))
        return errands

    # What the queue answers

    def answered(self, errand: Errand, answer: Any, now: float) -> None:
        """`answer` is what the queue's method returned, or the QueueError that it raised."""
        match errand:
            case Submit(job):
                self._submitted(job.name, answer, now)
            case Find(job):
                if (watch := self.watches.get(job.name)) and watch.doubt:
                    self._found(watch, answer, now)
            case Poll(jobs):
                self._pacing[jobs[0].pool].errands_out -= 1
                self._polled(errand, answer, now)
            case Cancel(jobs):
                self._pacing[jobs[0].pool].errands_out -= 1
                self._cancelled(jobs, answer, now)

    def _submitted(self, name: str, answer: str | QueueError, now: float) -> None:
        if self._submitting == name:
            self._submitting = None
        if not (watch := self.watches.get(name)):
            return
        if isinstance(answer, str):
            self._identify(watch, answer, now)
        elif watch.job.id is None:
            watch.doubt = answer
            watch.find_at = now if isinstance(answer, RefusedError) else now + _LOOKUP_DELAY

    def _identify(self, watch: Watch, job_id: str, now: float) -> None:
        watch.doubt, watch.find_at, watch.queued_since = None, math.inf, now
        self._pacing[watch.job.pool].retry_delay = 0
        is_new = watch.job.state is JobState.SUBMITTING
        self.update(watch, id=job_id, state=JobState.PENDING if is_new else watch.job.state)

    def _found(self, watch: Watch, answer: str | QueueError | None, now: float) -> None:
        doubt = watch.doubt
        if isinstance(answer, str):
            self._identify(watch, answer, now)
        elif answer and not isinstance(doubt, RefusedError):
            message = f"A job may or may not be queued, and will be looked for again. {answer}"
            self._books.tell(message, topic="find")
            watch.find_at = now + min(max(now - watch.queued_since, _LOOKUP_DELAY), 60)
        else:
            watch.doubt = None
            watch.is_excused |= watch.is_live
            self.end(watch, "never queued", now)
            self.update(watch, gone=True)
            if isinstance(doubt, RefusedError):
                self.refusals[watch.job.pool] = str(doubt)
                return
            message = f"A job was not queued, and will be tried again. {doubt}"
            self._books.tell(message, topic="submit")
            pacing = self._pacing[watch.job.pool]
            pacing.retry_delay = next_delay(pacing.retry_delay)
            pacing.submit_at = now + pacing.retry_delay

    def _polled(self, poll: Poll, answer: Mapping[str, Report] | QueueError, now: float) -> None:
        if isinstance(answer, QueueError):
            message = f"The queue cannot be read, so its jobs count as alive. {answer}"
            self._books.tell(message, topic="poll")
            for pending in self:
                if pending.job.state is JobState.PENDING and pending.job.pool == poll.jobs[0].pool:
                    self.update(pending, reason="unknown, as the queue cannot be read")
            return
        for job in poll.jobs:
            watch, report = self.watches.get(job.name), answer.get(job.id or "")
            if not (watch and report):
                continue
            if report.state is not JobState.ENDED:
                if poll.began > watch.cancelled_at:  # Or it tells nothing of that cancel.
                    self._still_listed(watch, report, now)
            elif report.end is not End.FORGOTTEN or _may_be_forgotten(watch, poll.began):
                is_news = not watch.is_cancelled and report.end not in (End.OTHER, End.FORGOTTEN)
                reason = report.reason if watch.is_live or is_news else watch.job.reason
                watch.ended_at = watch.ended_at or now
                self.update(watch, state=JobState.ENDED, reason=reason, gone=True, end=report.end)

    def _still_listed(self, watch: Watch, report: Report, now: float) -> None:
        watch.was_listed = True
        is_pending = report.state is JobState.PENDING
        was_requeued = is_pending and watch.exit_status is not None
        if watch.is_cancelled or was_requeued:
            watch.is_cancelled = True
            # A running job takes a while to die of the first cancel.
            watch.needs_cancel = is_pending or now > watch.cancelled_at + _CANCEL_PATIENCE
        elif watch.is_live and not (is_pending and watch.nodes):
            if watch.job.state is not JobState.RUNNING:
                watch.running_since = now
            reason = (
                f"{report.reason}; will not start by itself" if report.is_stuck else report.reason
            )
            self.update(watch, state=report.state, reason=reason)
            if report.is_stuck:
                self._books.tell(
                    f"{watch.label} will not start by itself: {report.reason}. Change the job's "
                    "options and submit again, or ask the site.",
                    topic=report.reason,
                )
            elif is_pending and not watch.job.after:
                why = f" ({report.reason})" if report.reason else ""
                self._books.tell(f"{watch.label} waits in the queue{why}.", topic=f"queued{why}")

    def _cancelled(self, jobs: Iterable[Job], answer: QueueError | None, now: float) -> None:
        if answer:
            self._books.tell(f"Jobs could not be cancelled yet. {answer}", topic="cancel")
            return
        for job in jobs:
            if (watch := self.watches.get(job.name)) and watch.job.state is not JobState.RUNNING:
                watch.vacated_at = min(watch.vacated_at, now)
                self.end(watch, "no longer needed", now)

    # What the jobs' own files tell

    def looked(self, watch: Watch, files: JobFiles, now: float) -> None:
        """The job's folder was listed, and then its nodes' journals were read."""
        watch.looked_at = now
        # The manager that queued this successor has also withdrawn it.
        watch.is_excused |= bool(files.is_cancelled and watch.job.after and not files.nodes)
        for rank in files.exited_ranks:
            node = self._tasks.node(watch.job.name, rank, now)
            node.ended_at = node.ended_at or now
        if (status := files.exit_status) is not None and watch.exit_status is None:
            watch.exit_status, watch.vacated_at = status, now
            # The shell reports a death by signal as 128 and its number.
            self.end(watch, describe_exit(128 - status if 128 < status < 160 else status), now)

    def note_greetings(self, now: float) -> None:
        """A runner's greeting shows that its job runs, whatever became of the submission."""
        for watch in self:
            hellos = [node.hello for node in watch.nodes.values() if node.hello]
            if (cores := sum(hello.size.cores for hello in hellos)) > watch.job.cores:
                self.update(watch, cores=cores, started_at=watch.job.started_at or hellos[0].at)
            if not hellos or watch.has_greeted:
                continue
            watch.has_greeted, hello = True, hellos[0]
            if watch.job.id is None:
                self._identify(watch, hello.job_id, now)
                self._submitting = None if self._submitting == watch.job.name else self._submitting
            if watch.is_live:
                self.update(watch, state=JobState.RUNNING, reason="")
                self._books.tell(f"{watch.label} is running on {hello.process.host}.", routine=True)


def _may_be_forgotten(watch: Watch, polled_at: float) -> bool:
    """A listing may lag behind a submission, and a runner that answers outranks any listing."""
    if not watch.is_live or watch.is_cancelled:
        return True
    if any(node.heard_at > polled_at - _LISTING_DELAY for node in watch.nodes.values()):
        return False
    return watch.was_listed or polled_at > watch.queued_since + _LISTING_DELAY


def _by_pool(watches: Iterable[Watch]) -> dict[str, list[Job]]:
    pools = defaultdict(list)
    for watch in watches:
        pools[watch.job.pool].append(watch.job)
    return pools
