"""Which task goes to which node.

Larger tasks go first, and smaller ones fill the gaps. Where a large one finds no gap and none of
its kind is running, or it has a higher priority than others that wait, a node is kept for it until
enough has ended there.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from hpcdispatch.engines.messages import Rank
from hpcdispatch.journal.records import split_key
from hpcdispatch.manager.core.recorder import Books
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.manager.core.tasks.outcomes import TaskPolicy
from hpcdispatch.manager.core.tasks.ready import Kind, Lane
from hpcdispatch.resources import Demand

#: The nodes of a job, for a task that spans one; else a single node.
Site = list[Node]


class Placement:
    def __init__(self, books: Books, tasks: TaskPolicy) -> None:
        self._books, self._state, self._tasks, self._lanes = books, books.state, tasks, tasks.lanes
        self._reservations: dict[Lane, Node] = {}
        #: The nodes that take no further task in this round.
        self._closed: set[Node] = set()
        #: A reserved node takes only the kinds that sort above its bar.
        self._bars: dict[Node, tuple[object, ...]] = {}

    def is_reserved(self, job: str) -> bool:
        return any(node.job == job for node in self._reservations.values())

    def assign(self, now: float) -> None:
        """Fill the nodes' outboxes: first with what can start at once, then with spare tasks."""
        lanes = [] if self._state.stopped else list(self._lanes)
        earlier, self._reservations = self._reservations, {}
        if not lanes:
            return
        jobs_by_pool: defaultdict[str, list[Site]] = defaultdict(list)
        for job, by_rank in self._tasks.nodes.items():
            nodes = [node for node in by_rank.values() if node.has_replied and node.is_open]
            for node in nodes:
                node.is_fresh = node.is_early and not node.has_taken
            if nodes and not self._holds(job, lambda kind: kind.demand.whole_job):
                jobs_by_pool[self._state.jobs[job].pool].append(sorted(nodes, key=_rank))
        self._closed, self._bars = set(), {}
        lowest = min(lane.kind.priority for lane in lanes)
        for lane in lanes:
            sites = list(self._sites(lane, jobs_by_pool, now))
            for site in sites:
                if lane.count:
                    self._fill(lane, site)
            is_choosy = lane.kind.demand != Demand() or not lane.kind.may_wait_on_node
            if is_choosy and self._lanes.startable(lane):
                has_its_share = _is_filled_by if lane.kind.priority > lowest else _runs
                lacking = [site for site in sites if not has_its_share(site, lane.kind)]
                self._reserve(lane, lacking, earlier.get(lane))
        for lane in lanes:
            if lane.count and lane.kind.may_wait_on_node:
                for [node] in self._sites(lane, jobs_by_pool, now):
                    self._give(lane, node, node.spare)

    def _holds(self, job: str, test: Callable[[Kind], object]) -> bool:
        return any(test(kind) for node in self._tasks.nodes[job].values() for kind in node.tally)

    def _sites(self, lane: Lane, jobs_by_pool: dict[str, list[Site]], now: float) -> Iterator[Site]:
        """Where its tasks could run, if there were room."""
        kind = lane.kind
        for job in (job for pool in lane.pools for job in jobs_by_pool[pool.id]):
            if kind.company_limit or not self._holds(job[0].job, lambda kind: kind.company_limit):
                suitable = [
                    node for node in job if self._admits(node, kind) and _suits(node, kind, now)
                ]
                if not kind.demand.spans_job:
                    yield from ([node] for node in suitable)
                elif suitable:
                    yield suitable

    def _admits(self, node: Node, kind: Kind) -> bool:
        return node not in self._closed and kind > self._bars.get(node, ())

    def _fill(self, lane: Lane, site: Site) -> None:
        demand, job = lane.kind.demand, self._tasks.nodes[site[0].job].values()
        if not (
            allowed := min(self._lanes.startable(lane), self._company_allowed(lane, site[0].job))
        ):
            return
        if demand.whole_job:
            if site[0].rank == "0" and not any(node.held for node in job):
                self._give(lane, site[0], 1)
                self._closed.update(job)
        elif demand.ranks:
            while allowed and self._give_gang(lane, site):
                allowed -= 1
        elif count := min(allowed, site[0].room.count(demand)):
            self._give(lane, site[0], count)

    def _company_allowed(self, lane: Lane, job: str) -> float:
        """A suspect shares its job only with other suspects, and only with so many."""
        if not lane.kind.company_limit:
            return math.inf
        nodes = self._tasks.nodes[job].values()
        kinds = {split_key(key)[0]: node.kinds.get(key) for node in nodes for key in node.held}
        limits = [kind.company_limit if kind else 0 for kind in kinds.values()]
        return max(0, min([lane.kind.company_limit, *limits]) - len(limits))

    def _give(self, lane: Lane, node: Node, count: float) -> None:
        if count > 0 and not self._tasks.give(node, lane, int(count)):
            self._closed.add(node)

    def _give_gang(self, lane: Lane, site: Site) -> bool:
        demand, counts = lane.kind.demand, dict[Node, int]()
        for node in sorted(site, key=lambda node: -node.room.count(demand)):
            if count := min(node.room.count(demand), demand.ranks - sum(counts.values())):
                counts[node] = count
        master = min(counts, key=_rank, default=None)
        if sum(counts.values()) < demand.ranks or not (master and master.rendezvous):
            return False
        (host, port), master.rendezvous = master.rendezvous, None
        [task], ranks = self._lanes.take(lane, 1), iter(range(demand.ranks))
        for node in sorted(counts, key=_rank):
            for local in range(counts[node]):
                rank = Rank(
                    next(ranks), local, counts[node], host if len(counts) > 1 else None, port
                )
                self._tasks.give_rank(node, task, lane.kind, rank)
        return True

    def _reserve(self, lane: Lane, sites: list[Site], earlier: Node | None) -> None:
        """A site that already runs its kind stays open to tasks that are as urgent."""
        kind = lane.kind
        if sites and not kind.company_limit:
            best = max(sites, key=lambda site: (earlier in site, sum(n.room.cores for n in site)))
            self._reservations[lane] = best[0]
            self._bars |= dict.fromkeys(best, kind.urgency if _runs(best, kind) else kind)


def _rank(node: Node) -> int:
    return int(node.rank)


def _runs(site: Site, kind: Kind) -> bool:
    """Where a task of a kind runs, the next gets its turn when that one ends."""
    return any(kind in node.tally for node in site)


def _is_filled_by(site: Site, kind: Kind) -> bool:
    """Whether no more of this kind would fit, even if all other tasks were to end."""
    places = sum(node.size.room().count(kind.demand) - node.tally[kind] for node in site)
    return places < max(kind.demand.ranks, 1)


def _suits(node: Node, kind: Kind, now: float) -> bool:
    if not node.size.room().count(kind.demand):
        return False
    if node.is_fresh:
        return True
    return not kind.needs_fresh_job and kind.expected_time <= max(0, node.ends_at - now)
