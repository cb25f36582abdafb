"""How many jobs each pool should have: no more than the waiting work can fill."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from hpcdispatch.journal.records import Host, HostState, Pool
from hpcdispatch.journal.task import OPEN
from hpcdispatch.manager.core.jobs.lifecycle import TrackedJob
from hpcdispatch.manager.core.jobs.successor import Successor, cost_of_draining
from hpcdispatch.manager.core.jobs.tracker import JobTracker
from hpcdispatch.manager.core.on_end import EndAnnouncer
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.placement import Placement
from hpcdispatch.manager.core.tasks.ready import ReadyQueues
from hpcdispatch.resources import Demand, Size
from hpcdispatch.units import count_of

#: How long a job is kept for tasks that other nodes may yet give back.
_SPARE_GRACE = 5.0
_PENDING_GRACE = 30.0
#: For a job that asks for tasks and gets none, while those that wait may need its place.
_MISFIT_GRACE = 1.0
#: For a job whose tasks wait for children that it cannot take. A retry may wait 15 s by choice.
_BLOCKED_GRACE = 20.0
#: How long a draining job may stay without a task before it is cancelled.
_DRAIN_TIMEOUT = 30.0


@dataclass
class _PoolLoad:
    """One pool's jobs and work, in one step. Work is counted in the jobs that it would fill."""

    pool: Pool
    size: Size
    #: Its jobs, apart from successors that wait to take a place.
    jobs: list[TrackedJob]
    #: The jobs that are yet to ask for their first tasks, oldest first.
    starting: list[TrackedJob] = field(default_factory=list)
    #: The work that will go to nodes of running jobs that have yet to attach.
    late: float = 0
    #: How much work it can take, and how much it has been given.
    capacity: float = 0
    load: float = 0
    #: Whether any waiting task could run here, whichever pool is to get it.
    is_eligible: bool = False
    #: The greatest depth of such a task.
    deepest: int = 0

    @property
    def shortfall(self) -> int:
        """How many more jobs it needs. Below zero if more are starting than the work can fill."""
        return math.ceil(max(0, self.load - self.late) - 1e-9) - len(self.starting)


def _is_starting(job: TrackedJob, pool: Pool) -> bool:
    nodes = job.nodes.values()
    is_attaching = sum(node.has_replied for node in nodes) < pool.size.nodes
    return job.is_wanted and is_attaching and all(n.is_open and not n.has_taken for n in nodes)


class Autoscaler:
    """Submits jobs while tasks wait for them, and drains those that have nothing to do."""

    def __init__(
        self,
        recorder: Recorder,
        tracker: JobTracker,
        ready: ReadyQueues,
        placement: Placement,
        successor: Successor,
        announcer: EndAnnouncer,
    ) -> None:
        self._recorder, self._state, self._tracker = recorder, recorder.state, tracker
        self._ready, self._placement, self._throttle = ready, placement, tracker.throttle
        self._successor, self._announcer = successor, announcer
        self._idle_since: dict[TrackedJob, float] = {}

    def step(self, now: float) -> None:
        if bad_hosts := self._state.bad_hosts:
            self._leave_bad_hosts(bad_hosts, now)
        loads = self._share_work(now)
        for load in loads.values():
            self._keep_to_max_jobs(load, now)
        self._scale_down(loads, now)
        if not self._state.has_work:
            return
        self._successor.step(now)
        for load in loads.values():
            is_wanted = load.shortfall > 0 and not self._is_at_shared_limit(load.pool)
            if is_wanted and self._throttle.has_place(load.pool, load.jobs, now):
                self._tracker.submit(load.pool, now)

    def _is_at_shared_limit(self, pool: Pool) -> bool:
        """The pools for other setups count towards the `max_jobs` of those that they copy."""
        config = self._state.config
        own = [each for each in self._state.current_pools if each.scheduler == pool.scheduler]
        if not (config and config.other_pools and own):
            return False
        ids = {each.id for each in (*own, *config.other_pools) if each.scheduler == pool.scheduler}
        jobs = (job for job in self._tracker if job.is_live and not self._tracker.is_chained(job))
        limit = sum(self._recorder.limits_of(each).max_jobs for each in own)
        return sum(job.pool in ids for job in jobs) >= limit

    def needed_pools(self) -> set[str]:
        """The pools in which a waiting task could start."""
        return {pool.id for queue in self._ready for pool in queue.pools}

    def keeps_jobs(self) -> bool:
        """Whether any job is being kept for work that may yet come, or for tasks to save."""
        if self._state.is_paused:
            return any(node.held for node in self._tracker.nodes)
        return self._state.may_get_work and any(job.is_wanted for job in self._tracker)

    def _leave_bad_hosts(self, bad: Mapping[str, Host], now: float) -> None:
        """Dismiss the nodes on excluded hosts. A suspect's are kept for a while: see `_drain`."""
        for job in filter(lambda job: job.is_wanted, self._tracker):
            nodes = job.nodes.values()
            if on_bad := [n for n in nodes if n.host in bad and n.has_replied and n.is_open]:
                for node in on_bad:
                    if bad[node.host].state is HostState.EXCLUDED:
                        node.dismiss()
                is_whole = len(nodes) >= self._state.pools[job.pool].size.nodes
                if is_whole and not any(node.is_open for node in nodes):
                    job.drain_for_bad_host(on_bad[0].host, now)

    def _share_work(self, now: float) -> dict[str, _PoolLoad]:
        queues = list(self._ready) if self._state.has_work else []
        pools = {pool.id: pool for pool in self._state.current_pools}
        pools |= {pool.id: pool for queue in queues for pool in queue.pools}
        jobs: defaultdict[str, list[TrackedJob]] = defaultdict(list)
        for job in self._tracker:
            if not self._tracker.is_chained(job):
                jobs[job.pool].append(job)
            if job.pool not in pools and self._holds_task_that_needs_it(job):
                pools[job.pool] = self._state.pools[job.pool]
        loads = {id_: self._measure(pool, jobs[id_], now) for id_, pool in pools.items()}
        for queue in sorted(queues, key=lambda queue: len(queue.pools)):
            left: float = self._ready.startable(queue)
            for load in (loads[pool.id] for pool in queue.pools):
                each = max(load.size.count(queue.kind.demand), 1)
                each = min(each, queue.kind.isolation_limit or each)
                share = min(left / each, max(0, load.capacity - load.load))
                load.load, load.is_eligible = load.load + share, True
                load.deepest = max(load.deepest, queue.kind.depth)
                left = max(0, left - share * each)
        return loads

    def _holds_task_that_needs_it(self, job: TrackedJob) -> bool:
        """For a job of an earlier pool, which still gets the tasks that fit no current one."""
        keys = (key for node in job.nodes.values() for key in node.held) if job.is_wanted else ()
        tasks = (task for key in keys if (task := self._state.table.get(key)))
        return any(t.status is OPEN and self._ready.may_run_in(t, job.pool) for t in tasks)

    def _measure(self, pool: Pool, jobs: list[TrackedJob], now: float) -> _PoolLoad:
        # Sites that hand out whole nodes, and scripts edited by hand, give more than was asked for.
        given = (
            replace(n.size, nodes=len(j.nodes)) for j in jobs for n in j.nodes.values() if n.hello
        )
        size = max([pool.size, *given], key=lambda size: size.count(Demand()))
        load, cores = _PoolLoad(pool, size, jobs), size.count(Demand())
        for job in jobs:
            if _is_starting(job, pool):
                load.starting.append(job)
                continue
            for node in filter(lambda node: node.is_open, job.nodes.values()):
                unused = (node.size.cores - node.active) / cores
                load.late += 0 if node.has_replied else max(0, unused)
                load.load += max(0, -unused) if self._state.has_work else 0
        places = 0
        if not self._throttle.is_closed(pool.id, now):
            taken = sum(job.is_live for job in jobs) - len(load.starting)
            places = self._recorder.limits_of(pool).max_jobs - taken
        elif len(self._state.current_pools) > 1:  # Work is not kept for a job that may not exist.
            load.starting = [job for job in load.starting if not job.submit_error]
        load.capacity = load.late + max(len(load.starting), places)
        return load

    def _keep_to_max_jobs(self, load: _PoolLoad, now: float) -> None:
        """Once that is lowered, drain the jobs that do least. This manager's own goes last."""
        wanted, own = [job for job in load.jobs if job.is_wanted], self._tracker.own
        if (excess := len(wanted) - self._recorder.limits_of(load.pool).max_jobs) > 0:
            wanted.sort(key=lambda job: (job is own, cost_of_draining(job)))
            for job in wanted[:excess]:
                job.drain(now, is_excused=True, misfit="more jobs than max_jobs")
            self._recorder.tell(
                f"Releasing {count_of(excess, 'job')} to stay within max_jobs, as their tasks "
                "end or save."
            )

    def _scale_down(self, loads: dict[str, _PoolLoad], now: float) -> None:
        grace = self._state.settings.idle_timeout
        if not self._state.may_get_work:
            grace = min(grace, _SPARE_GRACE) if self._state.has_work else 0
        surplus = {j for x in loads.values() if x.shortfall < 0 for j in x.starting[x.shortfall :]}
        earlier, self._idle_since = self._idle_since, {}
        for job in filter(lambda job: job.is_active, self._tracker):
            load = loads.get(job.pool)
            if (timeout := self._idle_timeout(job, load, grace, job in surplus)) is not None:
                self._idle_since[job] = earlier.get(job, now)
                if now - self._idle_since[job] >= timeout:
                    self._drain(job, bool(load and load.is_eligible), now)

    def _idle_timeout(
        self, job: TrackedJob, load: _PoolLoad | None, grace: float, is_surplus: bool
    ) -> float | None:
        """For how long a job that is of no use now is kept, or None if it is of use."""
        has_work, is_own, nodes = self._state.has_work, job is self._tracker.own, job.nodes.values()
        is_needed = len(self._tracker.jobs) > 1 or self._announcer.is_pending
        must_save = self._state.is_paused and any(node.held for node in nodes)
        if is_own and is_needed and not (has_work or must_save):
            return None  # It goes last, since this manager goes with it.
        if self._state.stopped or not job.is_wanted or not load:
            return 0
        if self._tracker.is_chained(job):
            return None if has_work and job.record.after == self._tracker.own_job else 0
        if has_work and any(node.active or node.deferred for node in nodes):
            return None
        if has_work and (depths := [depth for node in nodes for depth in node.room_by_depth]):
            # Those may need a fresh job, or another host, for which this one must make way.
            is_in_the_way = load.deepest > max(depths) and not load.capacity
            return _BLOCKED_GRACE if is_in_the_way else None
        if has_work and any(node.blocked for node in nodes):  # Its reply is yet to come.
            return None
        if not any(node.has_replied for node in nodes):
            return min(grace, _PENDING_GRACE) if is_surplus or not has_work else None
        if load.is_eligible:
            if self._placement.is_reserved(job.name):  # Its other nodes may yet attach.
                return self._state.settings.takeover_after
            return _MISFIT_GRACE if any(node.room.cores > 0 for node in nodes) else None
        hosts_manager = is_own and has_work and self._successor.pools[:1] in ([load.pool], [])
        if load.load or hosts_manager:
            return None
        # GPUs are too expensive to keep for tasks that may never come.
        wastes_gpus = has_work and load.size.gpus and len(self._state.current_pools) > 1
        return min(grace, _SPARE_GRACE) if wastes_gpus else grace

    def _drain(self, job: TrackedJob, is_eligible: bool, now: float) -> None:
        nodes = job.nodes.values()
        has_replied, is_busy = any(n.has_replied for n in nodes), any(n.held for n in nodes)
        bad = [node.host for node in nodes if node.host in self._state.bad_hosts]
        if job.is_wanted and is_eligible and bad:
            job.drain_for_bad_host(bad[0], now)
        elif job.is_wanted:
            is_unfit = is_eligible and has_replied
            why = "paused" if self._state.is_paused else self._misfit(job) if is_unfit else ""
            job.drain(now, is_excused=not is_unfit, misfit=why)
        for node in nodes:
            node.dismiss()
        if is_busy and (self._state.has_work or self._state.is_paused):
            job.drain(now)
        elif (
            (is_busy and self._state.stopped)
            or not (has_replied or job is self._tracker.own)
            or now - job.draining_at > _DRAIN_TIMEOUT
        ):
            job.cancel()

    def _misfit(self, job: TrackedJob) -> str:
        if job.record.has_lost_node:
            return "lost a node"
        size = replace(next(iter(job.nodes.values())).size, nodes=len(job.nodes))
        queues = (queue for queue in self._ready if any(p.id == job.pool for p in queue.pools))
        reasons = [reason for queue in queues if (reason := size.misfit(queue.kind.demand))]
        return f"a task does not fit what it was given: {reasons[-1]}" if reasons else ""
