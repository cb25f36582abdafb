"""The jobs of a `Cluster`: as many as were asked for, each replaced before its walltime."""

import math
from collections import defaultdict
from dataclasses import dataclass

from hpcdispatch.engines.messages import ClusterLoad
from hpcdispatch.journal.records import Pool
from hpcdispatch.manager.core.jobs.lifecycle import TrackedJob
from hpcdispatch.manager.core.jobs.tracker import JobTracker
from hpcdispatch.manager.core.messages import Retire
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.outcomes import OutcomeHandler

#: For a job to end by itself once its workers have retired.
_EXIT_TIMEOUT = 10.0


@dataclass
class _Deadlines:
    """One job's deadlines, on the manager's clock."""

    #: When its replacement is due to be submitted, and when it is warned of its walltime.
    replace_at: float = math.inf
    warned_at: float = math.inf
    #: Since when its runners have been there, and none of its workers.
    empty_since: float = math.inf


class ClusterAutoscaler:
    """The `Autoscaler` of a `Cluster`: it follows the engine's load rather than our tasks."""

    def __init__(self, recorder: Recorder, tracker: JobTracker, outcomes: OutcomeHandler) -> None:
        self._recorder, self._state = recorder, recorder.state
        self._tracker, self._outcomes = tracker, outcomes
        self._load, self._has_head = ClusterLoad(), False
        self._times: defaultdict[TrackedJob, _Deadlines] = defaultdict(_Deadlines)
        self._peak, self._peak_at = 0, -math.inf

    def observe(self, load: ClusterLoad) -> None:
        self._load, self._has_head = load, True

    def needed_pools(self) -> set[str]:
        return {pool.id for pool in self._state.current_pools} if self._target else set()

    def keeps_jobs(self) -> bool:
        return False

    def step(self, now: float) -> None:
        wanted, jobs = self._load.wanted, list(self._tracker)
        # It grows at once, and shrinks after `idle_timeout`.
        if wanted >= self._peak or now - self._peak_at > self._state.settings.idle_timeout:
            self._peak, self._peak_at = wanted, now
        for job in jobs:
            if job.is_active:
                self._follow(job, now)
            if job.is_live and not self._target:
                job.cancel(is_excused=True)
        self._times = defaultdict(_Deadlines, {j: t for j, t in self._times.items() if j.is_live})
        if not self._target:
            return
        [pool] = self._state.current_pools
        young = [job for job in jobs if job.is_wanted and now < self._times[job].replace_at]
        young.sort(key=lambda job: (not job.record.workers, job.name not in self._load.busy))
        for job in young[self._target :]:
            self._retire(job, now)
        self._retire_oldest(pool, now)
        if len(young) < self._target and self._tracker.throttle.has_place(pool, jobs, now):
            self._tracker.submit(pool, now)

    @property
    def _target(self) -> int:
        scaled = self._state.scaled
        if not (scaled and self._has_head and self._state.has_work):
            return 0
        return min(max(scaled.minimum, math.ceil(self._peak / scaled.workers)), scaled.maximum)

    def _follow(self, job: TrackedJob, now: float) -> None:
        times, workers = self._times[job], self._load.workers.get(job.name, 0)
        if workers > job.record.workers:
            self._outcomes.note_progress(job.name)
        job.set_workers(workers)
        for node in job.nodes.values():
            if node.hello and node.hello.notice and math.isinf(times.replace_at):
                until_warning, warning = node.hello.notice
                # The replacement is likely to wait in the queue as long as this one did.
                lead = 2 * warning + now - job.queued_at
                times.warned_at = now + until_warning
                times.replace_at = times.warned_at - min(lead, until_warning / 2)
            if node.cause:
                times.replace_at = min(times.replace_at, now)
                times.warned_at = min(times.warned_at, now)
        if now > times.warned_at - 1 and job.name in self._load.busy:
            self._recorder.tell(
                f"{job} is at its walltime with a task running, which starts again "
                "elsewhere. One that is longer than a job never ends: raise the walltime.",
                topic=f"cut off {job.name}",
            )
        is_empty = job.nodes and not (workers or job.is_suspended)
        times.empty_since = min(times.empty_since, now) if is_empty else math.inf
        timeout = max(self._state.settings.takeover_after, 90) if job.is_wanted else _EXIT_TIMEOUT
        if now - times.empty_since > timeout:
            job.cancel()

    def _retire_oldest(self, pool: Pool, now: float) -> None:
        """Retire the oldest job once its replacement has come, needs its place, or is too late."""
        serving = [job for job in self._tracker if job.is_wanted and job.record.workers]
        oldest = min(serving, key=lambda job: self._times[job].warned_at, default=None)
        if not oldest or len(serving) < 2 or now < self._times[oldest].replace_at:
            return
        live = sum(job.is_live for job in self._tracker)
        is_in_the_way = len(serving) == live >= self._recorder.limits_of(pool).max_jobs
        if len(serving) > self._target or is_in_the_way or self._times[oldest].warned_at <= now:
            self._retire(oldest, now)

    def _retire(self, job: TrackedJob, now: float) -> None:
        if job.record.workers:
            job.drain(now)
            self._recorder.request(Retire(job.name, self._times[job].warned_at - now))
        else:
            job.cancel(is_excused=True)
