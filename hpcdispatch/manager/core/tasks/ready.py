"""The tasks that could start now, in one queue for each kind of need."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcdispatch.journal.records import Key, Pool, SubmissionId
from hpcdispatch.journal.state import RunState, Task
from hpcdispatch.manager.core.tasks import retry
from hpcdispatch.resources import Demand
from hpcdispatch.schedulers import scheduler_of


class Kind(NamedTuple):
    """All that decides when and where a task may run. The greater kind goes first."""

    #: For a task under suspicion, the most tasks that its job may run at once.
    company_limit: int
    needs_fresh_job: bool
    priority: int
    client: int
    demand: Demand
    expected_time: float
    max_running: int
    #: Left empty unless `max_running` counts by it.
    name: str

    @property
    def urgency(self) -> tuple[int, bool, int]:
        """Sorts below every kind that is as urgent, and above every kind that is less so."""
        return self[:3]

    @property
    def is_plain(self) -> bool:
        """Whether nothing need be known of such tasks while they run."""
        return self.demand == Demand() and not (self.company_limit or self.max_running)

    @property
    def may_wait_on_node(self) -> bool:
        choosy = self.company_limit or self.needs_fresh_job or self.expected_time
        return not (choosy or self.max_running or self.demand.spans_job)


@dataclass(eq=False)
class Lane:
    kind: Kind
    #: Those that may run it, in the order in which to ask them for jobs.
    pools: list[Pool]
    count: int = 0
    #: Also tasks that have left the lane, which are skipped when their turn comes.
    entries: deque[Task] = field(default_factory=deque)

    def is_for(self, pool: str) -> bool:
        return any(each.id == pool for each in self.pools)


class Lanes:
    def __init__(self, state: RunState) -> None:
        #: How many tasks of each limited name the nodes hold.
        self.running: Counter[str] = Counter()
        self._state = state
        self._lanes: dict[Kind, Lane] = {}
        self.places: dict[Key, Lane] = {}
        self._kinds: dict[SubmissionId, Kind] = {}
        self._asks = state.asks

    def __iter__(self) -> Iterator[Lane]:
        """Those with a task that may start, the most urgent first."""
        self._lanes = {kind: lane for kind, lane in self._lanes.items() if lane.count}
        if self._asks != self._state.asks:
            self._asks = self._state.asks
            for lane in self._lanes.values():
                lane.pools = self._pools_for(lane.kind)
        lanes = sorted(self._lanes.values(), key=lambda lane: lane.kind, reverse=True)
        return filter(self.startable, lanes)

    def startable(self, lane: Lane) -> int:
        if not (limit := lane.kind.max_running):
            return lane.count
        return max(0, min(lane.count, limit - self.running[lane.kind.name]))

    def kind_of(self, task: Task) -> Kind:
        if (kind := self._kinds.get(task.submission)) is None:
            submission = self._state.submissions[task.submission]
            options = submission.options
            kind = self._kinds[task.submission] = Kind(
                company_limit=0,
                needs_fresh_job=False,
                priority=options.get("priority", 0),
                client=task.submission[0],
                demand=Demand.of(options),
                expected_time=options.get("expected_time", 0),
                max_running=options.get("max_running", 0),
                name=submission.name if "max_running" in options else "",
            )
        if not task.past.history:
            return kind
        return kind._replace(
            company_limit=retry.company_limit(task.setbacks) or 0,
            needs_fresh_job=retry.needs_fresh_job(task.setbacks),
        )

    def add(self, tasks: list[Task], *, first: bool) -> None:
        """All of one kind."""
        kind = self.kind_of(tasks[0])
        if (lane := self._lanes.get(kind)) is None:
            lane = self._lanes[kind] = Lane(kind, self._pools_for(kind))
        before = len(self.places)
        self.places |= dict.fromkeys([task.key for task in tasks], lane)
        lane.count += len(self.places) - before
        (lane.entries.extendleft if first else lane.entries.extend)(tasks)

    def discard(self, key: Key) -> None:
        if lane := self.places.pop(key, None):
            lane.count -= 1

    def take(self, lane: Lane, count: int) -> Iterator[Task]:
        """Up to so many. Each leaves the lane only as it is yielded."""
        places, next_entry, end = self.places, lane.entries.popleft, max(0, lane.count - count)
        while lane.count > end:
            if places.get((task := next_entry()).key) is lane:
                del places[task.key]
                lane.count -= 1
                yield task

    def _pools_for(self, kind: Kind) -> list[Pool]:
        def fits(pool: Pool) -> bool:
            return not pool.size.misfit(kind.demand, kind.expected_time)

        pools = list(filter(fits, self._state.asked.pools if self._state.asked else []))
        if not pools:  # Another client has asked for other jobs since.
            return [*filter(fits, self._state.pools.values())][-1:]
        if kind.demand.whole_job:
            for_mpi = [p for p in pools if p.size.nodes > 1 or "ranks_per_node" in p.options]
            pools = for_mpi or pools
        if any(not pool.size.gpus for pool in pools):
            pools = [pool for pool in pools if not pool.size.gpus]
        return sorted(pools, key=cost)


def cost(pool: Pool) -> tuple[bool, int, int, int]:
    """Machines that need no waiting come first, and then the smallest jobs."""
    size = pool.size
    return scheduler_of(pool)._is_batch, size.gpus, size.cores * size.nodes, size.memory or 0
