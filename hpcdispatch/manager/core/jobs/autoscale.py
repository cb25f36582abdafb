"""How many jobs each pool should have: no more than the waiting work can fill."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from hpcdispatch.journal.records import Pool
from hpcdispatch.manager.core.jobs.throttle import Hiring
from hpcdispatch.manager.core.jobs.tracker import Roster, Watch
from hpcdispatch.manager.core.messages import Submit
from hpcdispatch.manager.core.recorder import Books
from hpcdispatch.manager.core.tasks.outcomes import TaskPolicy
from hpcdispatch.manager.core.tasks.placement import Placement
from hpcdispatch.manager.core.tasks.ready import cost
from hpcdispatch.resources import Demand, Size
from hpcdispatch.schedulers import scheduler_of

#: How long a job is kept for tasks that other nodes may yet give back.
_SPARE_GRACE = 5.0
_PENDING_GRACE = 30.0
_DISMISSAL_PATIENCE = 30.0
#: For a job that asks for tasks and gets none, while those that wait may need its place.
_MISFIT_GRACE = 1.0


@dataclass
class _Outlook:
    """One pool, as it stands in one round. Work is counted in jobs' worth."""

    pool: Pool
    size: Size
    #: Its jobs, apart from successors that wait to take a place.
    jobs: list[Watch] = field(default_factory=list)
    #: The jobs that are yet to ask for their first tasks, oldest first.
    coming: list[Watch] = field(default_factory=list)
    #: What nodes that have yet to attach to a job under way will take.
    late: float = 0
    #: The most that it could be given, and what it has been.
    room: float = 0
    load: float = 0
    #: Whether any waiting task could run here, whichever pool is to get it.
    is_eligible: bool = False

    @property
    def lacking(self) -> int:
        """Below zero if more are coming than the work can fill."""
        return math.ceil(max(0, self.load - self.late) - 1e-9) - len(self.coming)


def _is_coming(watch: Watch, pool: Pool) -> bool:
    nodes = watch.nodes.values()
    is_attaching = sum(node.has_replied for node in nodes) < pool.size.nodes
    return watch.is_wanted and is_attaching and all(n.is_open and not n.has_taken for n in nodes)


class Capacity:
    def __init__(
        self,
        books: Books,
        tasks: TaskPolicy,
        placement: Placement,
        roster: Roster,
        hiring: Hiring,
    ) -> None:
        self._books, self._state, self._tasks, self._roster = books, books.state, tasks, roster
        self._placement, self._hiring = placement, hiring

    def step(self, now: float) -> Submit | None:
        """Give spare jobs back, and submit one at a time, so that a refusal is met only once."""
        outlooks = self._plan(now)
        self._give_back(outlooks, now)
        if not self._state.has_work:
            return None
        pool = self._successors_pool() if self._lacks_successor() else None
        if pool and self._hiring.can_submit(pool, now):
            return self._hiring.submit(pool, now, after=self._roster.own_job)
        for outlook in outlooks.values():
            if outlook.lacking > 0 and self._hiring.has_place(outlook.pool, outlook.jobs, now):
                return self._hiring.submit(outlook.pool, now)
        return None

    def needed_pools(self) -> set[str]:
        """Those in which a waiting task could start."""
        self._tasks.catch_up()
        return {pool.id for lane in self._tasks.lanes for pool in lane.pools}

    def keeps_jobs(self) -> bool:
        """Whether any job is being kept for work that may yet come."""
        return self._state.may_get_work and any(watch.is_wanted for watch in self._roster)

    def _plan(self, now: float) -> dict[str, _Outlook]:
        lanes = list(self._tasks.lanes) if self._state.has_work else []
        pools = {pool.id: pool for pool in self._books.pools}
        pools |= {pool.id: pool for lane in lanes for pool in lane.pools}
        watches: defaultdict[str, list[Watch]] = defaultdict(list)
        for watch in self._roster:
            if not self._roster.is_chained(watch):
                watches[watch.job.pool].append(watch)
        outlooks = {id_: self._survey(pool, watches[id_], now) for id_, pool in pools.items()}
        for lane in sorted(lanes, key=lambda lane: len(lane.pools)):
            left: float = self._tasks.lanes.startable(lane)
            for outlook in (outlooks[pool.id] for pool in lane.pools):
                each = max(outlook.size.count(lane.kind.demand), 1)
                each = min(each, lane.kind.company_limit or each)
                share = min(left / each, max(0, outlook.room - outlook.load))
                outlook.load, outlook.is_eligible = outlook.load + share, True
                left = max(0, left - share * each)
        return outlooks

    def _survey(self, pool: Pool, jobs: list[Watch], now: float) -> _Outlook:
        # Sites that hand out whole nodes, and scripts edited by hand, give more than was asked for.
        given = (
            replace(n.size, nodes=len(w.nodes)) for w in jobs for n in w.nodes.values() if n.hello
        )
        size = max([pool.size, *given], key=lambda size: size.count(Demand()))
        outlook, cores = _Outlook(pool, size, jobs), size.count(Demand())
        for watch in jobs:
            if _is_coming(watch, pool):
                outlook.coming.append(watch)
                continue
            for node in filter(lambda node: node.is_open, watch.nodes.values()):
                unused = (node.size.cores - len(node.held)) / cores
                outlook.late += 0 if node.has_replied else max(0, unused)
                outlook.load += max(0, -unused) if self._state.has_work else 0
        if not (self._books.has_given_up_on(pool.id) or self._roster.is_shut(pool.id, now)):
            taken = sum(watch.is_live for watch in jobs) - len(outlook.coming)
            outlook.room = outlook.late + max(
                len(outlook.coming), scheduler_of(pool).max_jobs - taken
            )
        else:
            # Work is not kept for a job that may not exist, unless no other pool could take it.
            if len(self._books.pools) > 1:
                outlook.coming = [watch for watch in outlook.coming if not watch.doubt]
            outlook.room = outlook.late + len(outlook.coming)
        return outlook

    def _lacks_successor(self) -> bool:
        own = self._roster.own
        successors = (
            w for w in self._roster if w.is_wanted and w.job.after == self._roster.own_job
        )
        return bool(own and own.is_live and own.job.id) and not any(successors)

    def _successors_pool(self) -> Pool | None:
        """The cheapest that can wait for the end of the job in which this manager runs."""
        own = self._roster.own
        kind = own and self._state.pools[own.job.pool].scheduler
        return min((p for p in self._books.pools if p.scheduler == kind), key=cost, default=None)

    def _give_back(self, outlooks: dict[str, _Outlook], now: float) -> None:
        if not self._roster.watches:
            return
        grace = self._state.settings.idle_timeout
        if not self._state.may_get_work:
            grace = min(grace, _SPARE_GRACE) if self._state.has_work else 0
        surplus = {w for o in outlooks.values() if o.lacking < 0 for w in o.coming[o.lacking :]}
        for watch in self._roster:
            if not watch.is_live or watch.is_cancelled:
                continue
            outlook = outlooks.get(watch.job.pool)
            patience = self._patience(watch, outlook, grace, watch in surplus)
            if patience is None:
                watch.spare_since = math.inf
            else:
                watch.spare_since = min(watch.spare_since, now)
                if now - watch.spare_since >= patience:
                    self._dismiss(watch, bool(outlook and outlook.is_eligible), now)

    def _patience(
        self, watch: Watch, outlook: _Outlook | None, grace: float, is_surplus: bool
    ) -> float | None:
        """For how long a job that is of no use now is kept, or None if it is of use."""
        has_work, is_own, nodes = (
            self._state.has_work,
            self._roster.is_own(watch),
            watch.nodes.values(),
        )
        if is_own and not has_work and len(self._roster.watches) > 1:
            return None  # It goes last, since this manager goes with it.
        if self._state.stopped or not watch.is_wanted or not outlook:
            return 0
        if self._roster.is_chained(watch):
            return None if has_work and watch.job.after == self._roster.own_job else 0
        if has_work and any(node.held for node in nodes):
            return None
        if not any(node.has_replied for node in nodes):
            return min(grace, _PENDING_GRACE) if is_surplus or not has_work else None
        if outlook.is_eligible:
            if self._placement.is_reserved(watch.job.name):  # Its other nodes may yet attach.
                return self._state.settings.takeover_after
            return _MISFIT_GRACE if any(node.room.cores > 0 for node in nodes) else None
        hosts_manager = is_own and has_work and self._successors_pool() in (outlook.pool, None)
        if outlook.load or hosts_manager:
            return None
        # GPUs are too dear to keep for tasks that may never come.
        return (
            min(grace, _SPARE_GRACE)
            if has_work and outlook.size.gpus and len(self._books.pools) > 1
            else grace
        )

    def _dismiss(self, watch: Watch, is_eligible: bool, now: float) -> None:
        """Runners that can hear it leave by themselves, once their running tasks have ended."""
        nodes = watch.nodes.values()
        if watch.dismissed_at is None:
            watch.dismissed_at = now
            could_not_help = is_eligible and any(node.has_replied for node in nodes)
            watch.is_excused |= not could_not_help
            if could_not_help:
                self._explain_misfit(watch)
        for node in nodes:
            node.is_dismissed = True
        is_busy = any(node.held for node in nodes)
        if is_busy and self._state.has_work:
            watch.dismissed_at = now
        elif (
            (is_busy and self._state.stopped)
            or not (any(node.has_replied for node in nodes) or self._roster.is_own(watch))
            or now - watch.dismissed_at > _DISMISSAL_PATIENCE
        ):
            self._roster.cancel(watch)

    def _explain_misfit(self, watch: Watch) -> None:
        size = replace(next(iter(watch.nodes.values())).size, nodes=len(watch.nodes))
        for lane in self._tasks.lanes:
            if lane.is_for(watch.job.pool) and (misfit := size.misfit(lane.kind.demand)):
                watch.misfit = f"a task does not fit what it was given: {misfit}"
