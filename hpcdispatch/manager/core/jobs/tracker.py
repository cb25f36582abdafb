"""The jobs that a manager follows, and its conversation with the queues about them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from hpcdispatch.journal.records import Job, JobFiles, JobState, Pool
from hpcdispatch.manager.core.jobs.lifecycle import UNANSWERED, TrackedJob
from hpcdispatch.manager.core.jobs.throttle import SubmitThrottle
from hpcdispatch.manager.core.messages import Answer, Cancel, Find, Poll, Submit
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.nodes import Nodes
from hpcdispatch.schedulers.queue import LimitError, QueueError, RefusedError, Report, Submitted

#: A poll straight after the first submission could not yet say why the job waits.
_FIRST_POLL_DELAY = 3.0
#: For how long jobs may land on bad hosts again, after the queue had no place for one that may not.
_AVOIDANCE_PAUSE = 3600.0


class JobTracker:
    """Follows each job from its submission until it is gone. We run in `own_job`, if any."""

    def __init__(
        self, recorder: Recorder, nodes: Nodes, now: float, token: str, own_job: str | None
    ) -> None:
        self.jobs: dict[str, TrackedJob] = {}
        self.nodes, self.own_job = nodes, own_job
        self.throttle = SubmitThrottle(recorder, self.jobs, now)
        self._recorder, self._state, self._token = recorder, recorder.state, token
        self._jobs_seen, self._config_count = 0, self._state.config_count
        self._first_submitted_at = self._avoidance_failed_at = -math.inf
        self._polled_at: dict[str, float] = {}
        #: Each pool's polls and cancels under way. A poll that overlaps a cancel tells nothing.
        self._unanswered: Counter[str] = Counter()
        self._adopt(now)

    def __iter__(self) -> Iterator[TrackedJob]:
        return iter(list(self.jobs.values()))

    @property
    def own(self) -> TrackedJob | None:
        return self.jobs.get(self.own_job or "")

    def is_chained(self, job: TrackedJob) -> bool:
        """Whether it is a successor that waits for its predecessor, whose place it will take."""
        predecessor = self.jobs.get(job.record.after or "")
        return bool(predecessor and predecessor.is_live and not job.nodes)

    def _track(self, record: Job, now: float) -> TrackedJob:
        nodes = {} if record.settled else self.nodes.open_job(record.name)
        job = self.jobs[record.name] = TrackedJob(record, nodes, now, self._write)
        return job

    def _adopt(self, now: float) -> None:
        """Track the jobs that an earlier manager or the user submitted."""
        if self._jobs_seen != len(self._state.jobs):
            self._jobs_seen = len(self._state.jobs)
            for record in list(self._state.jobs.values()):
                if record.name in self.jobs or (record.settled and record.gone):
                    continue
                if record.pool in self._state.pools:
                    self._track(record, now).adopt(now)
                else:  # Being settled, it is marked as cancelled, and leaves by itself.
                    lost = replace(record, state=JobState.ENDED, reason="its options are lost")
                    self._recorder.record(replace(lost, settled=True, gone=True))

    def _write(self, record: Job) -> None:
        self._recorder.record(record)
        if record.settled and record.gone:
            self.jobs.pop(record.name, None)
        if record.id and record.gone:
            self.throttle.note_free_place()

    def update(self, now: float) -> None:
        """Take in a new configuration, jobs of others, and runners that have started."""
        if self._config_count != self._state.config_count:
            self._config_count = self._state.config_count
            self._avoidance_failed_at = -math.inf
            self.throttle.reset()
        self._adopt(now)
        self.throttle.forget_old_refusals(now)
        for job in self:
            hellos = [node.hello for node in job.nodes.values() if node.hello]
            if hellos and job.observe_runners(hellos):
                if job.record.id is None:  # It runs, whatever became of its submission.
                    self._confirm(job, hellos[0].job_id, now)
                    self.throttle.end_submission(job.name)
                if job.is_live:
                    job.set_queue_state(Report(JobState.RUNNING), now)
                    host = hellos[0].host or hellos[0].process.host
                    self._recorder.tell(f"{job} is running on {host}.", routine=True)

    def settle(self, job: TrackedJob, reason: str) -> None:
        self.nodes.close_job(job.name)
        job.settle(reason, self._recorder.time_of_day)
        has_freed_place = job.made_progress or (job.record.id and self.throttle.at_limit)
        if has_freed_place and job.name != self.own_job:  # A refusal may have been a limit.
            self.throttle.reset()

    # Requests

    def submit(self, pool: Pool, now: float, after: str | None = None) -> None:
        if not self.jobs:
            self._first_submitted_at = now
        name = f"hd{len(self._state.jobs) + 1}-{self._token}"
        is_probe, queued_at = self._state.breaker(pool.id).delay > 0, self._recorder.time_of_day
        record = Job(name, pool.id, probe=is_probe, after=after, queued_at=queued_at)
        if now - self._avoidance_failed_at > _AVOIDANCE_PAUSE:
            record.avoids = sorted(self._state.bad_hosts)
        self._recorder.record(record)
        self._track(record, now)
        self.throttle.begin_submission(name)
        self._recorder.request(Submit(record, self._state.jobs[after].id if after else None))

    def ask_queues(self, now: float, longest_interval: float) -> None:
        """Request the look-ups, cancels and polls that are due."""
        request = self._recorder.request
        for job in self:
            if job.take_due_lookup(now):
                request(Find(job.record))
        known = [job for job in self if job.record.id and not job.record.gone]
        # Successors first, since the end of a job releases its successor.
        to_cancel = sorted((j for j in known if j.needs_cancel), key=lambda j: not j.record.after)
        for job in to_cancel:
            job.send_cancel(now)
        for pool, records in _by_pool(to_cancel).items():
            self._unanswered[pool] += 1
            request(Cancel(records))
        for pool, records in _by_pool(known).items():
            interval = min(self._recorder.poll_interval(pool), longest_interval)
            first_at = self._first_submitted_at + min(interval, _FIRST_POLL_DELAY)
            due = max(self._polled_at.get(pool, -math.inf) + interval, first_at)
            if now >= due and not self._unanswered[pool]:
                self._polled_at[pool], self._unanswered[pool] = now, 1
                request(Poll(records, now))

    # Observations

    def observe_folder(self, name: str, files: JobFiles, now: float) -> None:
        for index in files.exited_nodes:
            self.nodes.add(name, index, now).end(now)
        self.jobs[name].observe_folder(files, now)

    def observe_answer(self, answer: Answer, now: float) -> None:
        match answer.request:
            case Submit(record):
                self._on_submitted(record.name, answer.value, now)
            case Find(record):
                if (job := self.jobs.get(record.name)) and job.submit_error:
                    self._on_found(job, job.submit_error, answer.value, now)
            case Poll(records, began):
                self._unanswered[records[0].pool] -= 1
                self._on_polled(records, began, answer.value, now)
            case Cancel(records):
                self._unanswered[records[0].pool] -= 1
                self._on_cancelled(records, answer.value, now)

    def _confirm(self, job: TrackedJob, job_id: str, now: float) -> None:
        job.confirm(job_id, now)
        self.throttle.note_accepted(job.pool)

    def _on_submitted(self, name: str, answer: Submitted | QueueError, now: float) -> None:
        self.throttle.end_submission(name)
        if not (job := self.jobs.get(name)):
            return
        if isinstance(answer, Submitted):
            self._confirm(job, answer.id, now)
            if answer.warnings:
                message = f"The scheduler took the job, and said:\n{answer.warnings}"
                self._recorder.tell(message, topic=re.sub(r"\d", "", message))
        elif job.record.id is None:
            job.mark_unconfirmed(answer, now)

    def _on_found(
        self, job: TrackedJob, error: QueueError, answer: str | QueueError | None, now: float
    ) -> None:
        if isinstance(answer, str):
            self._confirm(job, answer, now)
        elif answer and not isinstance(error, RefusedError | LimitError):
            message = f"A job may or may not be queued, and will be looked for again. {answer}"
            self._recorder.tell(message, topic="find")
            self.throttle.note_outage(job.pool, answer, now)
            job.repeat_lookup(now)
        elif job.record.avoids and isinstance(error, RefusedError):
            self._avoidance_failed_at = now
            job.never_queued(now)
        else:
            job.never_queued(now)
            if error is not UNANSWERED:
                self.throttle.note_not_queued(job.pool, error, now)

    def _on_polled(
        self, polled: list[Job], began: float, answer: Mapping[str, Report] | QueueError, now: float
    ) -> None:
        tell = self._recorder.tell
        if isinstance(answer, QueueError):
            tell(f"The queue cannot be read, so its jobs count as alive. {answer}", topic="poll")
            for each in self:
                if each.pool == polled[0].pool:
                    each.note_unreadable_queue()
            return
        for record in polled:
            job, report = self.jobs.get(record.name), answer.get(record.id or "")
            if not (job and report):
                continue
            if record.avoids and report.lacks_nodes and report.state is JobState.ENDED:
                self._avoidance_failed_at = now
                job.excuse()
            if not job.observe_report(report, began, now):
                continue
            if report.is_suspended:
                waits = "Its tasks wait for it; cancel that job to have them run elsewhere."
                tell(f"{job} is suspended. {waits}", topic=f"suspended {job.name}")
            elif 0 < report.nodes < max(len(job.nodes), len(job.hosts)):
                job.note_lost_node()
                for node in job.nodes.values():
                    node.drop_whole_job_task()
            has_no_place = record.avoids and (report.is_stuck or report.lacks_nodes)
            if has_no_place and not any(node.is_open for node in self.nodes):
                self._avoidance_failed_at = now
                job.cancel(is_excused=True)
            elif report.is_stuck:
                advice = (
                    "Check that the queue has such nodes and allows so much time, and submit again."
                )
                message = f"{job} will not start by itself: {report.reason}. {advice}"
                tell(message, topic=report.reason)
            elif report.state is JobState.PENDING and not record.after:
                why = f" ({report.reason})" if report.reason else ""
                tell(f"{job} waits in the queue{why}.", topic=f"queued{why}")

    def _on_cancelled(self, records: list[Job], error: QueueError | None, now: float) -> None:
        if error:
            self._recorder.tell(f"Jobs could not be cancelled yet. {error}", topic="cancel")
            return
        for record in records:
            if job := self.jobs.get(record.name):
                job.confirm_cancel(now)


def _by_pool(jobs: Iterable[TrackedJob]) -> dict[str, list[Job]]:
    pools = defaultdict(list)
    for job in jobs:
        pools[job.pool].append(job.record)
    return pools
