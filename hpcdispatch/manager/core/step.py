"""The core's one entry point. The manager's loop and the simulator both call `ManagerCore.step`."""

import math
from collections.abc import Callable, Iterable, Mapping

from hpcdispatch.engines.messages import ClusterLoad
from hpcdispatch.journal.records import JobState, Pool
from hpcdispatch.journal.state import RunState
from hpcdispatch.manager.core import messages as m
from hpcdispatch.manager.core.clients import ClientMonitor
from hpcdispatch.manager.core.jobs.autoscale import Autoscaler
from hpcdispatch.manager.core.jobs.cluster_autoscale import ClusterAutoscaler
from hpcdispatch.manager.core.jobs.exits import JobExitHandler
from hpcdispatch.manager.core.jobs.lifecycle import TrackedJob
from hpcdispatch.manager.core.jobs.links import LinkMonitor
from hpcdispatch.manager.core.jobs.successor import Successor
from hpcdispatch.manager.core.jobs.tracker import JobTracker
from hpcdispatch.manager.core.on_end import EndAnnouncer
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.admission import Admission
from hpcdispatch.manager.core.tasks.assignments import Assignments
from hpcdispatch.manager.core.tasks.hosts import HostMonitor
from hpcdispatch.manager.core.tasks.nodes import Nodes
from hpcdispatch.manager.core.tasks.outcomes import OutcomeHandler
from hpcdispatch.manager.core.tasks.placement import Placement
from hpcdispatch.schedulers.queue import PoolLimits

#: How long an ended run waits for its jobs to leave the queue.
_WIND_DOWN_TIMEOUT = 90.0
#: How long a blocked task may take to go on, once it can see its children's outcomes.
_WAKING = 10.0


class ManagerCore:
    """All of a manager's decisions. Only `step` changes anything; the rest are queries."""

    def __init__(
        self,
        state: RunState,
        now: float,
        *,
        limits_of: Callable[[Pool], PoolLimits],
        token: str,
        own_node: tuple[str, str] | None = None,
        scope: str | None = None,
    ) -> None:
        """The caller keeps `state` up to date with the clients' journals. `token` makes job names
        unique. `own_node` is the job and index of the node that this manager runs on, if any.
        `scope` is that of its `ProcessId`."""
        self._state, self._own_node = state, own_node
        self._recorder = recorder = Recorder(state, limits_of)
        self._nodes = nodes = Nodes()
        self._assignments = assignments = Assignments(recorder, nodes)
        self._hosts = hosts = HostMonitor(recorder, nodes, assignments.ready)
        self._admission = admission = Admission(recorder, assignments)
        self._outcomes = outcomes = OutcomeHandler(recorder, assignments, admission, hosts)
        self._placement = Placement(recorder, assignments, hosts)
        self._tracker = tracker = JobTracker(recorder, nodes, now, token, own_node and own_node[0])
        self._successor = Successor(recorder, tracker, assignments.ready)
        self._announcer = announcer = EndAnnouncer(recorder, nodes)
        self._scaler = (
            ClusterAutoscaler(recorder, tracker, outcomes)
            if state.scaled
            else Autoscaler(
                recorder, tracker, assignments.ready, self._placement, self._successor, announcer
            )
        )
        self._exits = JobExitHandler(
            recorder,
            tracker,
            outcomes,
            admission,
            hosts,
            assignments.failure_limits,
            self._scaler.needed_pools,
            now,
            scope,
        )
        self._links, self._clients = LinkMonitor(recorder, tracker), ClientMonitor(recorder, now)
        queued = (job for job in tracker if job.record.id)
        self._inherited = [job for job in queued if job.record.state is not JobState.PENDING]
        self._began = self._stepped_at = self._moving_at = now
        self._winding_down_since: float | None = None
        self._is_shut_down = self._has_own_node_left = False

    def step(
        self, observations: Iterable[m.Observation], now: float, time_of_day: float
    ) -> m.Decisions:
        """Apply the observations, and decide. Each is taken in turn, so none waits in memory."""
        recorder = self._recorder
        recorder.time_of_day = time_of_day
        self._exits.logs.clear()
        self._hosts.begin_step(now)
        for observation in observations:
            self._observe(observation, now)
        own = self._own_node and self._nodes.of(self._own_node[0]).get(self._own_node[1])
        self._has_own_node_left |= bool(own and own.has_left)
        self._clients.step(now)
        if self._has_own_node_left and (
            self._is_shut_down or not self._successor.is_worth_waiting_for(now)
        ):
            self._exits.handle_own_exit(now)
            self._announcer.step(is_last=True)
            is_busy = recorder.requests or (self._announcer.is_running and not self._is_shut_down)
            return recorder.end_step(is_over=not is_busy)
        return recorder.end_step(is_over=self._is_shut_down or self._decide(now))

    @property
    def jobs(self) -> Mapping[str, TrackedJob]:
        return self._tracker.jobs

    @property
    def has_idle_core(self) -> bool:
        return any(node.room.cores > 0 for node in self._nodes)

    @property
    def has_idle_lender(self) -> bool:
        """Whether a node has a blocked task, and room."""
        return any(node.blocked and node.room.cores > 0 for node in self._nodes)

    @property
    def busy_nodes(self) -> int:
        return sum(bool(node.held) for node in self._nodes)

    @property
    def has_made_progress(self) -> bool:
        return self._exits.has_seen_progress

    def _observe(self, observation: m.Observation, now: float) -> None:
        match observation:
            case m.NodeRecords(job, index, records):
                self._outcomes.observe(self._nodes.add(job, index, now), records, now)
            case m.NodeReply(job, index, reply):
                self._nodes.of(job)[index].observe_reply(reply, now)
            case m.FolderListing(job, files):
                self._tracker.observe_folder(job, files, now)
            case m.Answer(m.ReadLog(job), text):
                self._exits.logs[job.name] = text
            case m.Answer(m.RunOnEnd(), problem):
                self._announcer.observe(problem)
            case m.Answer():
                self._tracker.observe_answer(observation, now)
            case ClusterLoad():
                if isinstance(self._scaler, ClusterAutoscaler):
                    self._scaler.observe(observation)
            case m.Shutdown():
                self._is_shut_down = True
            case _:
                self._recorder.record(observation)

    def _decide(self, now: float) -> bool:
        """Handle the jobs that ended, place tasks, then resize the pools. True if all is over."""
        if now - self._stepped_at > _WIND_DOWN_TIMEOUT / 3:
            self._winding_down_since = None  # We were held up, so start the wait again.
        self._stepped_at, nodes = now, list(self._nodes)
        self._tracker.update(now)
        if not self._awaits_inherited_nodes(now):
            self._outcomes.judge_failures()
            self._exits.step(now)
            self._outcomes.abort_partial_gangs()
            self._admission.step(now)
            self._assignments.failure_limits.step()
            self._assignments.ready.refresh()
            self._assignments.count_blocked()
            self._placement.assign(now)
            self._outcomes.judge_failures(after_placement=True)
            self._admission.update()
            self._stop_if_only_stopped_names_wait(now)
            self._links.step(now)
            self._announcer.step()
            self._scaler.step(now)
            keeps_own_job = self._own_node and self._announcer.is_pending
            if self._state.has_work or self._scaler.keeps_jobs() or keeps_own_job:
                self._winding_down_since = None
            elif self._winding_down_since is None:
                self._winding_down_since = now
        self._tracker.ask_queues(now, self._longest_poll_interval(now))
        self._outcomes.record_running(now)
        for request in filter(None, (node.next_request() for node in nodes)):
            self._recorder.request(request)
        return self._wind_down(now)

    def _stop_if_only_stopped_names_wait(self, now: float) -> None:
        assignments, nodes = self._assignments, self._nodes
        is_stalled = self._state.stopped_names and not (
            any(assignments.ready)
            or len(assignments.holders) > sum(len(node.blocked) for node in nodes)
            or self._admission.is_waiting
        )
        if not is_stalled:
            self._moving_at = now
        elif not assignments.holders or now - self._moving_at > self._state.file_latency + _WAKING:
            assignments.failure_limits.stop_run()

    def _awaits_inherited_nodes(self, now: float) -> bool:
        """What a node took from the last manager may not show in its journal yet."""
        self._inherited = [job for job in self._inherited if not job.is_fully_known]
        is_early = now < self._began + self._state.file_latency
        return bool(self._inherited and self._state.has_work and is_early)

    def _longest_poll_interval(self, now: float) -> float:
        """The cap on the poll interval: short at the very end, to make sure that no job is left."""
        is_awaited = (job.is_active and job is not self._tracker.own for job in self._tracker)
        if self._winding_down_since is None or any(is_awaited):
            return math.inf
        return max(0.5, (now - self._winding_down_since) / 2)

    def _wind_down(self, now: float) -> bool:
        if self._winding_down_since is None or self._announcer.is_pending:
            return False
        if self.jobs and now - self._winding_down_since > _WIND_DOWN_TIMEOUT:
            ids = " ".join(job.record.id or job.name for job in self._tracker)
            self._recorder.tell(f"These jobs may still be in the queue; cancel them by hand: {ids}")
            return True
        return not self.jobs
