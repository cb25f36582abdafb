"""Which task goes to which node.

Larger tasks go first, and smaller ones fill the gaps. Where a large one finds no gap and none of
its kind is running, or it has a higher priority than others that wait, a node is kept for it until
enough has ended there.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from hpcdispatch.engines.messages import Rank
from hpcdispatch.journal.records import split_key
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.assignments import Assignments
from hpcdispatch.manager.core.tasks.hosts import HostMonitor
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.manager.core.tasks.ready import ReadyQueue, TaskClass
from hpcdispatch.resources import Demand

#: The nodes of a job, for a task that spans one; else a single node.
NodeGroup = list[Node]
#: How long retries wait for room on another host, before they go where they have failed.
_OTHER_HOST_WAIT = 15.0


class Placement:
    """Chooses a node for each ready task."""

    def __init__(self, recorder: Recorder, assignments: Assignments, hosts: HostMonitor) -> None:
        self._state, self._assignments, self._hosts = recorder.state, assignments, hosts
        self._waiting_since: dict[ReadyQueue, float] = {}
        self._nodes, self._queues = assignments.nodes, assignments.ready
        self._reservations: dict[ReadyQueue, Node] = {}
        #: The nodes that had all their time and no task when this step began.
        self._fresh: set[Node] = set()
        #: The nodes that take no further task in this step.
        self._closed: set[Node] = set()
        #: A reserved node takes only the classes that sort above its threshold.
        self._thresholds: dict[Node, tuple[object, ...]] = {}

    def is_reserved(self, job: str) -> bool:
        """Whether it is kept for a task, or until its host is judged."""
        is_suspect = any(not self._hosts.allowance(node) for node in self._nodes.of(job).values())
        return is_suspect or any(node.job == job for node in self._reservations.values())

    def assign(self, now: float) -> None:
        """Give the nodes what can start at once, and then tasks to prefetch."""
        queues = [] if self._state.stopped else list(self._queues)
        earlier, self._reservations = self._reservations, {}
        self._waiting_since = {queue: self._waiting_since.get(queue, now) for queue in queues}
        if not queues:
            return
        jobs_by_pool: defaultdict[str, list[NodeGroup]] = defaultdict(list)
        self._fresh = {node for node in self._nodes if node.is_early and not node.has_taken}
        for job, by_index in self._nodes.by_job.items():
            nodes = [node for node in by_index.values() if node.has_replied and node.is_open]
            if nodes and not self._holds(job, lambda kind: kind.demand.whole_job):
                jobs_by_pool[self._state.jobs[job].pool].append(sorted(nodes, key=_index))
        self._closed, self._thresholds = set(), {}
        lowest = min(queue.kind.priority for queue in queues)
        for queue in queues:
            groups = self._prefer_other_hosts(queue, self._groups(queue, jobs_by_pool, now), now)
            for group in groups:
                if queue.count:
                    self._fill(queue, group)
            has_needs = queue.kind.demand != Demand() or not queue.kind.may_wait_on_node
            if has_needs and self._queues.startable(queue):
                has_its_share = _is_filled_by if queue.kind.priority > lowest else _runs
                lacking = [group for group in groups if not has_its_share(group, queue.kind)]
                self._reserve(queue, lacking, earlier.get(queue))
        for queue in queues:
            if queue.count and queue.kind.may_wait_on_node:
                for [node] in self._groups(queue, jobs_by_pool, now):
                    self._give(
                        queue, node, 0 if queue.kind.depth in node.room_by_depth else node.prefetch
                    )

    def _prefer_other_hosts(
        self, queue: ReadyQueue, groups: Iterable[NodeGroup], now: float
    ) -> list[NodeGroup]:
        others, same = list[NodeGroup](), list[NodeGroup]()
        for group in groups:
            (same if any(n.host == queue.kind.failed_on for n in group) else others).append(group)
        is_overdue = now - self._waiting_since[queue] > _OTHER_HOST_WAIT
        return others + same if is_overdue or not (others and queue.kind.failed_on) else others

    def _holds(self, job: str, test: Callable[[TaskClass], object]) -> bool:
        return any(
            test(kind) for node in self._nodes.of(job).values() for kind in node.active_kinds
        )

    def _groups(
        self, queue: ReadyQueue, jobs_by_pool: dict[str, list[NodeGroup]], now: float
    ) -> Iterator[NodeGroup]:
        """Where its tasks could run, if there were room."""
        kind = queue.kind
        for job in (job for pool in queue.pools for job in jobs_by_pool[pool.id]):
            if kind.demand.whole_job and self._state.jobs[job[0].job].has_lost_node:
                continue
            if kind.isolation_limit or not self._holds(job[0].job, lambda k: k.isolation_limit):
                suitable = [n for n in job if self._admits(n, kind) and self._suits(n, kind, now)]
                if not kind.demand.spans_job:
                    yield from ([node] for node in suitable)
                elif suitable:
                    yield suitable

    def _admits(self, node: Node, kind: TaskClass) -> bool:
        is_open = node not in self._closed and self._hosts.admits(node, kind)
        return is_open and kind > self._thresholds.get(node, ())

    def _suits(self, node: Node, kind: TaskClass, now: float) -> bool:
        has_time = not kind.needs_fresh_job and kind.expected_time <= max(0, node.deadline - now)
        return bool(_capacity(node, kind)) and (node in self._fresh or has_time)

    def _fill(self, queue: ReadyQueue, group: NodeGroup) -> None:
        demand, job = queue.kind.demand, self._nodes.of(group[0].job).values()
        allowed = min(self._queues.startable(queue), self._isolation_room(queue, group[0].job))
        if not allowed:
            return
        if demand.whole_job:
            if (
                group[0].index == "0"
                and group[0].room_for(queue.kind)
                and not any(n.active for n in job)
            ):
                self._give(queue, group[0], 1)
                self._closed.update(job)
        elif demand.ranks:
            while allowed and self._give_gang(queue, group):
                allowed -= 1
        elif count := min(allowed, group[0].room_for(queue.kind)):
            self._give(queue, group[0], count)

    def _isolation_room(self, queue: ReadyQueue, job: str) -> float:
        """How many more the job may take. Tasks that may kill jobs run apart from the rest."""
        if not queue.kind.isolation_limit:
            return math.inf
        nodes = self._nodes.of(job).values()
        active = ((node, key) for node in nodes for key in node.held if key not in node.blocked)
        kinds = {split_key(key)[0]: node.kinds.get(key) for node, key in active}
        limits = [kind.isolation_limit if kind else 0 for kind in kinds.values()]
        return max(0, min([queue.kind.isolation_limit, *limits]) - len(limits))

    def _give(self, queue: ReadyQueue, node: Node, count: float) -> None:
        if (count := min(count, self._hosts.allowance(node))) > 0:
            self._hosts.note_given(node, int(count))
            if not self._assignments.give(node, queue, int(count)):
                self._closed.add(node)

    def _give_gang(self, queue: ReadyQueue, group: NodeGroup) -> bool:
        demand, counts = queue.kind.demand, dict[Node, int]()
        for node in sorted(group, key=lambda node: -node.room_for(queue.kind)):
            if count := min(node.room_for(queue.kind), demand.ranks - sum(counts.values())):
                counts[node] = count
        master = min(counts, key=_index, default=None)
        if sum(counts.values()) < demand.ranks or not (master and master.rendezvous):
            return False
        host, port = master.rendezvous
        master.use_rendezvous()
        [task], ranks = self._queues.take(queue, 1), iter(range(demand.ranks))
        for node in sorted(counts, key=_index):
            self._hosts.note_given(node, 1)
            for local in range(counts[node]):
                address = host if len(counts) > 1 else None
                rank = Rank(next(ranks), local, counts[node], address, port)
                self._assignments.give_rank(node, task, queue.kind, rank)
        return True

    def _reserve(self, queue: ReadyQueue, groups: list[NodeGroup], earlier: Node | None) -> None:
        """Keep a group for this class. If it runs one, it stays open to equally urgent tasks."""
        kind = queue.kind
        if groups and not kind.isolation_limit:
            best = max(groups, key=lambda g: (earlier in g, sum(node.room.cores for node in g)))
            self._reservations[queue] = best[0]
            self._thresholds |= dict.fromkeys(best, kind.urgency if _runs(best, kind) else kind)


def _index(node: Node) -> int:
    return int(node.index)


def _capacity(node: Node, kind: TaskClass) -> int:
    return node.size.room().count(kind.demand.on(node.size))


def _runs(group: NodeGroup, kind: TaskClass) -> bool:
    """Whether the group runs a task of this class, whose place the next one will get."""
    return any(kind in node.kind_counts for node in group)


def _is_filled_by(group: NodeGroup, kind: TaskClass) -> bool:
    """Whether no more of this kind would fit, even if all other tasks were to end."""
    places = sum(_capacity(node, kind) - node.kind_counts[kind] for node in group)
    return places < max(kind.demand.ranks, 1)
