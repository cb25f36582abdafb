"""What the end of a node or a job means: for its tasks, for its pool's breaker, and for the run."""

import math
from collections.abc import Callable

from hpcdispatch.errors import MaxRestartsReachedError, SubmitError
from hpcdispatch.journal.records import Cause, Job, JobEnd, JobState
from hpcdispatch.manager.core.jobs.lifecycle import Phase, TrackedJob
from hpcdispatch.manager.core.jobs.tracker import JobTracker
from hpcdispatch.manager.core.messages import ReadLog
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.admission import Admission
from hpcdispatch.manager.core.tasks.failure_limits import FailureLimits
from hpcdispatch.manager.core.tasks.hosts import HostMonitor
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.manager.core.tasks.outcomes import OutcomeHandler
from hpcdispatch.settings import silence_limit
from hpcdispatch.units import count_of, format_duration

_REASONS = {
    Cause.DISMISSED: "no longer needed",
    Cause.WALLTIME: "reached its walltime",
    Cause.WARNED: "warned of its end",
    Cause.TERMINATED: "terminated",
    Cause.PREEMPTED: "preempted, or its steps were sent a TERM",
    Cause.BROKEN: "could not run tasks",
}


class JobExitHandler:
    """Takes the tasks from dead nodes, settles ended jobs, and stops a run that cannot go on."""

    def __init__(
        self,
        recorder: Recorder,
        tracker: JobTracker,
        outcomes: OutcomeHandler,
        admission: Admission,
        hosts: HostMonitor,
        limits: FailureLimits,
        needed_pools: Callable[[], set[str]],
        now: float,
        scope: str | None,
    ) -> None:
        self.has_seen_progress = False
        #: By their jobs, the ends of the logs that were read for this step.
        self.logs: dict[str, str] = {}
        self._recorder, self._state, self._tracker = recorder, recorder.state, tracker
        self._outcomes, self._admission, self._needed_pools = outcomes, admission, needed_pools
        self._breaker, self._limits = tracker.throttle.breaker, limits
        self._hosts, self._stepped_at, self._scope = hosts, now, scope

    def step(self, now: float) -> None:
        absence, self._stepped_at = now - self._stepped_at, now
        # Silence counts only while we listen: what held us up may have held up the nodes too.
        was_held_up = absence > self._state.settings.takeover_after / 3
        self._note_progress()
        for job in self._tracker:
            for node in () if job.is_settled else job.nodes.values():
                if was_held_up or job.is_suspended:
                    node.discount_silence(absence, now)
                if not node.is_dead:
                    self._check_node(job, node, now)
                if node.deferred:
                    self._outcomes.resolve_deferred(node, before=self._nodes_known_until(job, now))
            if job.is_live:
                self._check_live_job(job, now)
            elif job.phase is Phase.ENDED and self._can_settle(job, now):
                self._settle(job, now)
        self._stop_if_stuck()

    def handle_own_exit(self, now: float) -> None:
        """Settle the job that this manager runs in as it ends, since no other manager may come."""
        self._note_progress()
        if (own := self._tracker.own) and all(node.has_left for node in own.nodes.values()):
            causes = (node.cause for node in own.nodes.values() if node.cause)
            own.end(_REASONS[next(causes, Cause.TERMINATED)], now)
            if not any(node.was_signalled for node in own.nodes.values()):
                if not self._fetch_log(own.record):
                    return
                self._settle(own, now)
                own.leave_queue()
        self._stop_if_stuck()

    def _fetch_log(self, job: Job) -> bool:
        """Whether its log is at hand. If not, it is requested for the next step."""
        if job.name not in self.logs:
            self._recorder.request(ReadLog(job))
        return job.name in self.logs

    def _note_progress(self) -> None:
        for name, is_news in self._outcomes.take_progress().items():
            self.has_seen_progress |= is_news
            if job := self._tracker.jobs.get(name):
                if is_news:
                    self._breaker.note_progress(job.pool, of_probe=job.is_probing)
                job.note_progress()

    def _check_node(self, job: TrackedJob, node: Node, now: float) -> None:
        ended_at = node.ended_at or job.ended_at
        if not job.has_bad_code and self._limits.blames_code(node):
            job.note_bad_code()
            self._hosts.forget_failed_starts()
            self._breaker.note_progress(job.pool, of_probe=True)
        if job.is_live and not node.ended_at:
            is_here = node.hello and node.hello.process.scope == self._scope
            latency = 0 if is_here else self._state.file_latency
            limit = silence_limit(self._state.settings.takeover_after, latency)
            # Only the queue knows whether the job is suspended.
            is_polled = job.polled_at > node.heard_at + limit / 3
            is_late = job.looked_at - node.heard_at > limit
            if is_late and (is_polled or not self._awaits_poll(job, node.heard_at + limit, now)):
                job.note_lost_node()
                self._mark_dead(job, node, "its node fell silent", JobEnd.OUTSIDE)
        elif node.has_left:
            # Only the queue knows whether the signal came for using too much memory.
            needs_poll = node.was_signalled and self._outcomes.runs_retried_task(node)
            if not (needs_poll and self._awaits_poll(job, ended_at, now)):
                self._mark_dead(job, node, job.record.reason)
        elif job.looked_at >= ended_at + (self._state.file_latency if node.held else 0):
            self._mark_dead(job, node, job.record.reason or "hpcdispatch died in it")
        elif node.held and (latency := self._state.file_latency):
            waiting = f"Waiting up to {format_duration(latency)} (`file_latency`)"
            message = f"{job} has ended with tasks in flight. {waiting} for its last writes."
            self._recorder.tell(message, topic=f"latency {job.name}", routine=True)

    def _nodes_known_until(self, job: TrackedJob, now: float) -> float:
        """Up to when the queue and the nodes have shown whether the job had all its nodes."""
        if job.record.has_lost_node:
            return math.inf
        polled_at = max(job.polled_at, now - self._poll_timeout(job))
        return min([polled_at, *(n.heard_at for n in job.nodes.values() if not n.ended_at)])

    def _check_live_job(self, job: TrackedJob, now: float) -> None:
        timeout = self._state.settings.takeover_after
        job.check_silence(now, timeout)
        is_late = job.record.state is JobState.RUNNING and now - job.running_at > timeout
        is_news = is_late and not (job.nodes or self._recorder.has_told("no runner"))
        if is_news and not job.is_suspended and self._fetch_log(job.record):
            self._recorder.tell(
                f"{job} is running, but hpcdispatch has not started in it. Is `setup` stuck? "
                f"Its log ends:\n{self.logs[job.name] or '(nothing)'}",
                topic="no runner",
            )

    def _can_settle(self, job: TrackedJob, now: float) -> bool:
        nodes = job.nodes.values()
        # Only the queue knows what the signal was for. A preemption is no failure.
        needs_poll = job.was_signalled and not job.made_progress
        return (
            job.looked_at >= job.ended_at
            and all(node.is_dead for node in nodes)
            and not (needs_poll and self._awaits_poll(job, job.ended_at, now))
            and (not (job.is_failure and self._state.has_work) or self._fetch_log(job.record))
        )

    def _awaits_poll(self, job: TrackedJob, ended_at: float, now: float) -> bool:
        is_overdue = now > ended_at + self._poll_timeout(job)
        return self._state.has_work and not (job.record.gone or job.was_cancelled or is_overdue)

    def _poll_timeout(self, job: TrackedJob) -> float:
        return 2 * self._recorder.poll_interval(job.pool) + 10

    def _was_short(self, job: TrackedJob) -> bool:
        """Whether it had clearly less time than was asked for."""
        return job.granted_time < 0.9 * (self._state.pools[job.pool].size.walltime or 0)

    def _mark_dead(
        self, job: TrackedJob, node: Node, reason: str, end: JobEnd | None = None
    ) -> None:
        if self._outcomes.mark_dead(
            node, end or job.record.end, reason, was_short=self._was_short(job)
        ):
            job.note_bisection()

    def _settle(self, job: TrackedJob, now: float) -> None:
        reason, nodes = job.record.reason, job.nodes.values()
        for node in nodes:
            if not node.is_dead:
                self._mark_dead(job, node, reason)
            self._outcomes.resolve_deferred(node, before=math.inf)
            if node.cause and job.record.end in (None, JobEnd.OTHER, JobEnd.FORGOTTEN):
                reason = (
                    job.misfit or _REASONS[Cause.PREEMPTED if job.was_preempted else node.cause]
                )
        if self._was_short(job) and not job.is_excused:
            reason += f" (the scheduler gave it only {format_duration(job.granted_time)})"
        reason += job.stage_of_end
        warned = (node for node in nodes if node.cause in (Cause.WALLTIME, Cause.WARNED))
        if killed := sum(node.died_saving for node in warned):
            reason += (
                f", and killed {count_of(killed, 'task')} before they had saved: raise warn_before"
            )
        self._note_progress()  # Its last failures count only now.
        self._tracker.settle(job, reason)
        if not self._state.has_work or (job.is_excused and not nodes):
            return
        self._admission.update()
        for host in job.failed_hosts if job.pool in self._needed_pools() else ():
            self._hosts.note_failed_start(host, job.pool, reason)
        is_failure = job.is_failure and job.pool in self._needed_pools()
        if not is_failure or (job.was_bisection and self._breaker.allow_bisection(job.pool)):
            is_routine = reason in (_REASONS[Cause.WALLTIME], _REASONS[Cause.DISMISSED])
            self._recorder.tell(f"{job} ended: {reason}.", routine=is_routine)
            return
        self._breaker.note_failure(job.record, now)
        has_no_node = not any(node.is_open for node in self._tracker.nodes)
        if job.had_bad_host and has_no_node and self._breaker.has_tripped(job.pool):
            self._hosts.readmit_all()
            self._breaker.note_progress(job.pool, of_probe=True)
            return
        last_lines = "\n".join([*filter(str.strip, self.logs[job.name].splitlines())][-2:])
        said = f" Its log ends:\n{last_lines}" if last_lines else ""
        where = f" on {', '.join(job.failed_hosts)}" if job.failed_hosts else ""
        self._recorder.tell(f"{job} ended without progress{where}: {reason}.{said}")

    def _stop_if_stuck(self) -> None:
        """Stop the run if no working pool is left for any task that could start."""
        refusals = self._tracker.throttle.final_refusals
        troubled = set(filter(self._tracker.throttle.has_given_up, self._state.pools))
        if not (self._state.has_work and troubled):
            return
        self._admission.update()
        needed = self._needed_pools()
        is_stuck = bool(needed) and needed <= troubled
        is_busy = any(node.held for node in self._tracker.nodes)
        is_busy |= any(job.is_live and job.record.workers for job in self._tracker)
        for pool in sorted(troubled, key=lambda pool: pool not in needed):
            if pool in refusals:
                self._handle_refusal(refusals[pool], is_stuck)
            elif not self._handle_tripped_breaker(pool, is_final=is_stuck and not is_busy):
                return

    def _handle_tripped_breaker(self, pool: str, *, is_final: bool) -> bool:
        """Stop the run, or tell of the pool's failures. Returns False while it waits for a log."""
        topic, job = f"breaker {pool}", self._state.jobs[self._state.breaker(pool).job]
        has_others = bool(
            {*self._needed_pools(), *(p.id for p in self._state.current_pools)} - {pool}
        )
        if not is_final and (not has_others or self._recorder.has_told(topic)):
            return True
        if not self._fetch_log(job):
            return False
        tail = self.logs[job.name] or "(nothing)"
        last = f"The last was job {job.id or job.name}: {job.reason}. The end of its log:\n{tail}"
        if is_final:
            advice = "Fix the cause or the options, then submit again. No result is lost."
            message = f"The run stopped, since its jobs end without progress. {last}\n{advice}"
            self._recorder.stop(MaxRestartsReachedError(message))
        else:
            message = f"A pool's jobs keep failing; continuing with the other pools. {last}"
            self._recorder.tell(message, topic=topic)
        return True

    def _handle_refusal(self, refusal: str, is_stuck: bool) -> None:
        own_job = self._tracker.own_job
        if own_job:
            advice = "If compute nodes may not submit, run `hpcdispatch resume` on a login node."
        else:
            advice = "Fix the job's options or, if the site has an outage, wait. Then submit again."
        # Our own job takes this manager along, so nobody would be left to stop the run after it.
        jobs = (job for job in self._tracker if job.is_live or job.name != own_job)
        if any(job.record.id and not job.is_settled for job in jobs) or not (is_stuck or own_job):
            message = f"A job was refused; continuing with the existing jobs. {refusal}\n{advice}"
            self._recorder.tell(message, topic="refusal")
        else:
            self._recorder.stop(SubmitError(f"The job was refused. {refusal}\n{advice}"))
