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
from hpcdispatch.journal.records import Job, JobState
from hpcdispatch.manager.books import Books
from hpcdispatch.manager.errands import Cancel, Errand, Find, Poll, Submit
from hpcdispatch.manager.task_policy import TaskPolicy
from hpcdispatch.processes import describe_exit
from hpcdispatch.schedulers.queue import End, QueueError, RefusedError, Report

#: Time for a submission whose answer was lost to reach the queue, and for a new job to be listed.
_LOOKUP_DELAY, _LISTING_DELAY = 5.0, 10.0
_FIRST_POLL_DELAY = 3.0
_LONGEST_RETRY_DELAY = 300.0


@dataclass
class Watch:
    """What a manager knows of a job beyond its journal record."""

    job: Job
    since: float
    #: Why its submission is in doubt, and when to look for it.
    doubt: QueueError | None = None
    find_at: float = math.inf
    was_listed: bool = False
    has_greeted: bool = False
    looked_at: float = -math.inf
    exit_status: int | None = None
    ended_at: float | None = None
    end: End | None = None
    made_progress: bool = False
    #: Its end says nothing about whether jobs work.
    is_excused: bool = False
    #: Since when there has been no use for it.
    spare_since: float | None = None
    dismissed_at: float | None = None
    is_cancelled: bool = False
    needs_cancel: bool = False

    @property
    def is_live(self) -> bool:
        return self.job.state is not JobState.ENDED

    @property
    def label(self) -> str:
        return f"Job {self.job.id or self.job.name}"


class Roster:
    def __init__(self, books: Books, tasks: TaskPolicy, now: float) -> None:
        self.watches: dict[str, Watch] = {}
        #: The words of a refusal that stands.
        self.refusal: str | None = None
        self._books = books
        self._tasks = tasks
        self._submitting: str | None = None
        self._submit_at = self._retry_delay = 0.0
        self._polled_at = -math.inf
        self._began_at = -math.inf
        self._polls_out = 0
        self.adopt(now)

    def adopt(self, now: float) -> None:
        """Follow the jobs that a predecessor or the user submitted."""
        for job in self._books.state.jobs.values():
            if job.name not in self.watches and not (job.settled and job.gone):
                watch = self.watches[job.name] = Watch(job, now)
                watch.ended_at = None if watch.is_live else now
                if job.id is None and watch.is_live:
                    watch.doubt = QueueError("its manager ended while submitting it")
                    watch.find_at = now + _LOOKUP_DELAY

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

    def can_submit(self, now: float) -> bool:
        in_doubt = any(watch.doubt for watch in self.watches.values())
        return not (self._submitting or in_doubt or self.refusal) and now >= self._submit_at

    def try_again(self) -> None:
        """Something has changed that may let a submission through."""
        self.refusal, self._submit_at, self._retry_delay = None, 0, 0

    def submit(self, job: Job, now: float) -> Submit:
        if not self.watches:
            self._began_at = now
        self._books.record(job)
        self.watches[job.name] = Watch(job, now)
        self._submitting = job.name
        return Submit(job, self._books.state.jobs[job.after].id if job.after else None)

    def cancel(self, watch: Watch) -> None:
        watch.needs_cancel |= not watch.is_cancelled
        watch.is_cancelled = True

    def errands(self, now: float, poll_interval: float) -> Iterator[Errand]:
        for watch in self.watches.values():
            if now >= watch.find_at:
                watch.find_at = math.inf
                yield Find(watch.job)
        known = [watch for watch in self.watches.values() if watch.job.id and not watch.job.gone]
        to_cancel = [watch for watch in known if watch.needs_cancel]
        for watch in to_cancel:
            watch.needs_cancel = False
        # Successors first, since the end of a job releases its successor.
        yield from map(Cancel, _by_pool(sorted(to_cancel, key=lambda w: w.job.after is None)))
        # A poll straight after a submission could not yet say why the job waits.
        is_due = now >= max(
            self._polled_at + poll_interval, self._began_at + min(poll_interval, _FIRST_POLL_DELAY)
        )
        if known and is_due and not self._polls_out and not to_cancel:
            self._polled_at = now
            for jobs in _by_pool(known):
                self._polls_out += 1
                yield Poll(jobs, now)

    def answered(self, errand: Errand, answer: Any, now: float) -> None:
        """`answer` is what the queue's method returned, or the QueueError that it raised."""
        match errand:
            case Submit(job):
                self._submitted(job.name, answer, now)
            case Find(job):
                if (watch := self.watches.get(job.name)) and watch.doubt:
                    self._found(watch, answer, now)
            case Poll():
                self._polls_out -= 1
                self._polled(errand, answer, now)
            case Cancel(jobs):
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
        watch.doubt, watch.find_at, watch.since = None, math.inf, now
        self._retry_delay = 0
        is_new = watch.job.state is JobState.SUBMITTING
        self.update(watch, id=job_id, state=JobState.PENDING if is_new else watch.job.state)

    def _found(self, watch: Watch, answer: str | QueueError | None, now: float) -> None:
        if isinstance(answer, str):
            self._identify(watch, answer, now)
        elif isinstance(answer, QueueError) and not isinstance(watch.doubt, RefusedError):
            self._books.tell(
                f"A submission is in doubt, and will be looked for. {answer}", topic="find"
            )
            watch.find_at = now + min(max(now - watch.since, _LOOKUP_DELAY), 60)
        else:
            doubt, watch.doubt, watch.is_excused = watch.doubt, None, True
            self.end(watch, "never queued", now)
            self.update(watch, gone=True)
            if isinstance(doubt, RefusedError):
                self.refusal = str(doubt)
            else:
                self._books.tell(
                    f"A job was not queued, and will be tried again. {doubt}", topic="submit"
                )
                self._retry_delay = min(max(2 * self._retry_delay, 5), _LONGEST_RETRY_DELAY)
                self._submit_at = now + self._retry_delay

    def _polled(self, poll: Poll, answer: Mapping[str, Report] | QueueError, now: float) -> None:
        if isinstance(answer, QueueError):
            self._books.tell(
                f"The queue cannot be read; jobs count as alive. {answer}", topic="poll"
            )
            return
        for job in poll.jobs:
            if (watch := self.watches.get(job.name)) and (report := answer.get(job.id or "")):
                if report.state is not JobState.ENDED:
                    self._still_listed(watch, report)
                elif report.end is not End.FORGOTTEN or self._is_forgotten(watch, poll.began):
                    watch.end = report.end
                    self.end(watch, report.reason, now)
                    explains = report.end not in (End.OTHER, End.FORGOTTEN)
                    self.update(
                        watch, gone=True, reason=report.reason if explains else watch.job.reason
                    )

    def _is_forgotten(self, watch: Watch, polled_at: float) -> bool:
        if not watch.is_live:
            return True
        if any(
            node.heard_at > polled_at - _LISTING_DELAY
            for node in self._tasks.nodes[watch.job.name].values()
        ):
            return False
        return watch.was_listed or polled_at > watch.since + _LISTING_DELAY

    def _still_listed(self, watch: Watch, report: Report) -> None:
        watch.was_listed = True
        was_requeued = report.state is JobState.PENDING and watch.exit_status is not None
        if watch.is_cancelled or was_requeued:
            watch.is_cancelled = watch.needs_cancel = True
        elif watch.is_live and not (
            report.state is JobState.PENDING and self._tasks.nodes[watch.job.name]
        ):
            self.update(watch, state=report.state, reason=report.reason)
            if report.stuck:
                self._books.tell(
                    f"{watch.label} will not start by itself: {report.reason}. Change the job's "
                    "options and submit again, or ask the site.",
                    topic=report.reason,
                )
            elif report.state is JobState.PENDING and not watch.job.after:
                why = f" ({report.reason})" if report.reason else ""
                self._books.tell(f"{watch.label} waits in the queue{why}.", topic=f"queued{why}")

    def _cancelled(self, jobs: Iterable[Job], answer: QueueError | None, now: float) -> None:
        if answer:
            self._books.tell(f"Jobs could not be cancelled yet. {answer}", topic="cancel")
            return
        for job in jobs:
            if (watch := self.watches.get(job.name)) and watch.job.state is JobState.PENDING:
                self.end(watch, "cancelled", now)

    def looked(self, watch: Watch, files: JobFiles, now: float) -> None:
        """The job's folder was listed, and then its nodes' journals were read."""
        watch.looked_at = now
        for rank in files.exited_ranks:
            node = self._tasks.node(watch.job.name, rank, now)
            node.ended_at = node.ended_at or now
        if files.exit_status is not None and watch.exit_status is None:
            watch.exit_status, watch.doubt, watch.find_at = files.exit_status, None, math.inf
            self.end(watch, _describe_status(files.exit_status), now)
            if watch.job.id is None and self._submitting != watch.job.name:
                self.update(watch, gone=True)

    def note_starts(self, now: float) -> None:
        """A runner's greeting shows that its job runs, whatever became of the submission."""
        for name, nodes in self._tasks.nodes.items():
            hello = next((node.hello for node in nodes.values() if node.hello), None)
            if not (hello and (watch := self.watches.get(name))):
                continue
            if watch.job.id is None:
                self._identify(watch, hello.job_id, now)
                self._submitting = None if self._submitting == name else self._submitting
            if watch.is_live and not watch.has_greeted:
                watch.has_greeted = True
                self.update(watch, state=JobState.RUNNING, reason="")
                self._books.tell(f"{watch.label} is running on {hello.process.host}.", routine=True)


def _by_pool(watches: Iterable[Watch]) -> list[list[Job]]:
    pools = defaultdict(list)
    for watch in watches:
        pools[watch.job.pool].append(watch.job)
    return list(pools.values())


def _describe_status(status: int) -> str:
    return describe_exit(128 - status if 128 < status < 160 else status)
