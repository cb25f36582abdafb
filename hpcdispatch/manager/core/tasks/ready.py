"""The tasks that could start now, in one queue for each class of task."""

import itertools
from array import array
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcdispatch.journal.records import Pool, SubmissionId
from hpcdispatch.journal.task import Task, Tasks, TaskSet
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks import retry
from hpcdispatch.resources import Demand

_SAMPLES = 24
#: Its multiples spread evenly over any range, and fall in step with no axis of a grid.
_GOLDEN_RATIO = 0.6180339887


class TaskClass(NamedTuple):
    """All that decides when and where a task may run. The greater class goes first."""

    #: Children go first, so that few parents wait at a time.
    depth: int
    #: For a task that may kill jobs, the most tasks that its job may run at once.
    isolation_limit: int
    needs_fresh_job: bool
    priority: int
    client: int
    demand: Demand
    expected_time: float
    max_running: int
    #: Left empty unless `max_running` counts by it.
    name: str
    #: The host on which its last attempt failed.
    failed_on: str = ""
    is_stopped: bool = False
    #: The client that first submitted it, whose `setup` and `env` it keeps.
    origin: int = 0

    @property
    def urgency(self) -> tuple[int, int, bool, int]:
        """A prefix of it, which sorts below the classes that are as urgent and above the rest."""
        return self[:4]

    @property
    def is_plain(self) -> bool:
        """Whether nothing need be known of such tasks while they run."""
        return self.demand == Demand() and not (self.isolation_limit or self.max_running)

    @property
    def may_wait_on_node(self) -> bool:
        has_needs = self.isolation_limit or self.needs_fresh_job or self.expected_time
        return not (has_needs or self.max_running or self.demand.spans_job or self.failed_on)


@dataclass(eq=False)
class ReadyQueue:
    """The ready tasks of one class."""

    kind: TaskClass
    #: Those that may run it, in the order in which to ask them for jobs.
    pools: list[Pool]
    id: int
    count: int = 0
    #: Tasks' numbers. Also of those that have left the queue, which are skipped in their turn.
    entries: deque[range] = field(default_factory=deque)


class ReadyQueues:
    """All ready tasks. `Admission` adds them, and `Assignments` takes them."""

    def __init__(self, recorder: Recorder) -> None:
        #: How many tasks of each limited name the nodes hold.
        self.running: Counter[str] = Counter()
        #: The classes of those among them that are blocked.
        self.blocked: list[TaskClass] = []
        self._state, self._limits_of = recorder.state, recorder.limits_of
        self._queues: dict[TaskClass, ReadyQueue] = {}
        self._table, self._ids = recorder.state.table, itertools.count(1)
        self._by_id: dict[int, ReadyQueue] = {}
        #: By its number, the id of each task's queue, or zero.
        self._places = array("I")
        self._kinds: dict[SubmissionId, TaskClass] = {}
        self._config_count = self._state.config_count
        self._scales, self._stopped = self._state.scales, self._state.stopped_names

    def __iter__(self) -> Iterator[ReadyQueue]:
        """The queues with a task that may start, the most urgent first."""
        queues = sorted(self._queues.values(), key=lambda queue: queue.kind, reverse=True)
        return filter(self.startable, queues)

    def refresh(self) -> None:
        """Forget the empty queues, and follow a change of pools, scales or stopped names."""
        scales, stopped = self._state.scales, self._state.stopped_names
        if changes := (scales.items() ^ self._scales.items()) | (
            stopped.items() ^ self._stopped.items()
        ):
            self._scales, self._stopped, self._kinds = scales, stopped, {}
            for task in self.named({name for name, _ in changes}):
                self.discard(task)
                self.add(task, first=False)
        self._queues = {kind: queue for kind, queue in self._queues.items() if queue.count}
        self._by_id = {queue.id: queue for queue in self._queues.values()}
        if self._config_count != self._state.config_count:
            self._config_count = self._state.config_count
            for queue in self._queues.values():
                queue.pools = self._pools_for(queue.kind)

    def in_queues(self, queues: Iterable[ReadyQueue]) -> Iterator[Task]:
        """Their tasks, in order."""
        seen = TaskSet()
        for queue in queues:
            for number in itertools.chain.from_iterable(queue.entries):
                if self._places[number] == queue.id and seen.add(number):
                    yield Task(self._table, number)

    def named(self, names: Container[str]) -> Tasks:
        """The ready tasks of these names, in order."""
        ids = {id_ for id_, each in self._state.submissions.items() if each.name in names}
        ready = self.in_queues(self._queues.values())
        return Tasks.of(self._table, (task for task in ready if task.submission in ids))

    def promote_sample(self, tasks: Sequence[Task]) -> list[Task]:
        """Move a sample from across these ready tasks to the front, and return it."""
        places = (int(n * _GOLDEN_RATIO % 1 * len(tasks)) for n in range(_SAMPLES if tasks else 0))
        sample = [tasks[-1 - place] for place in places]
        for task in sample:
            self.add(task, first=True)
        return sample

    def startable(self, queue: ReadyQueue) -> int:
        if queue.kind.is_stopped:
            return 0
        if not (limit := queue.kind.max_running):
            return queue.count
        # A parent lends its place under the limit too, or recursion would never get below it.
        kind = queue.kind
        lent = sum(each.name == kind.name and each.depth < kind.depth for each in self.blocked)
        return max(0, min(queue.count, limit - self.running[kind.name] + lent))

    def kind_of(self, task: Task) -> TaskClass:
        if (kind := self._kinds.get(task.submission)) is None:
            submission = self._state.submissions[task.submission]
            options, demand = submission.options, Demand.of(submission.options)
            scale = 1 if demand.spans_job else self._scales.get(submission.name, 1)
            kind = self._kinds[task.submission] = TaskClass(
                depth=submission.depth,
                isolation_limit=0,
                needs_fresh_job=False,
                priority=options.get("priority", 0),
                client=task.submission[0],
                demand=demand._replace(scale=scale),
                expected_time=options.get("expected_time", 0),
                max_running=options.get("max_running", 0),
                name=submission.name if "max_running" in options else "",
                is_stopped=submission.name in self._stopped,
                origin=submission.origin_client,
            )
        if not task.facts.has_history:
            return kind
        past = task.past_attempts
        scale = max([kind.demand.scale, *(attempt.next_scale for attempt in past)])
        return kind._replace(
            isolation_limit=retry.isolation_limit(past) or 0,
            needs_fresh_job=retry.needs_fresh_job(past),
            demand=kind.demand._replace(scale=scale),
            failed_on=retry.host_to_avoid(past),
        )

    def add(self, task: Task, *, first: bool) -> None:
        self.discard(task)
        self._add(self._queue_for(task), range(task.number, task.number + 1), first)

    def extend(self, tasks: Tasks) -> None:
        """Queue tasks of one class, which are in no queue."""
        queue = self._queue_for(tasks[0])
        for run in tasks.runs():
            self._add(queue, run, first=False)

    def put_back(self, queue: ReadyQueue, tasks: Tasks) -> None:
        """Undo the end of a `take`."""
        for run in reversed(tasks.runs()):
            self._add(queue, run, first=True)

    def _queue_for(self, task: Task) -> ReadyQueue:
        if (queue := self._queues.get(kind := self.kind_of(task))) is None:
            queue = self._queues[kind] = ReadyQueue(kind, self._pools_for(kind), next(self._ids))
            self._by_id[queue.id] = queue
        return queue

    def _add(self, queue: ReadyQueue, run: range, first: bool) -> None:
        self._places += array("I", [0]) * (run.stop - len(self._places))
        queue.count += self._places[run.start : run.stop].count(0)
        self._places[run.start : run.stop] = array("I", [queue.id]) * len(run)
        if first:
            queue.entries.appendleft(run)
        elif queue.entries and queue.entries[-1].stop == run.start:
            queue.entries[-1] = range(queue.entries[-1].start, run.stop)
        else:
            queue.entries.append(run)

    def has_any(self, tasks: Tasks) -> bool:
        known = filter(len(self._places).__gt__, tasks.numbers)
        return any(map(self._places.__getitem__, known))

    def discard(self, task: Task) -> None:
        if task.number < len(self._places) and (id_ := self._places[task.number]):
            self._places[task.number] = 0
            self._by_id[id_].count -= 1

    def take(self, queue: ReadyQueue, count: int) -> Tasks:
        """Take up to `count` tasks."""
        places, taken, count = self._places, list[int](), min(count, queue.count)
        while wanted := count - len(taken):
            run = queue.entries.popleft()
            if len(run) > wanted:
                queue.entries.appendleft(run[wanted:])
            for number in run[:wanted]:
                if places[number] == queue.id:
                    places[number] = 0
                    taken.append(number)
        queue.count -= count
        return Tasks(self._table, taken)

    def may_run_in(self, task: Task, pool: str) -> bool:
        return any(each.id == pool for each in self._pools_for(self.kind_of(task)))

    def _pools_for(self, kind: TaskClass) -> list[Pool]:
        def is_large_enough(pool: Pool) -> bool:
            return not pool.size.misfit(kind.demand, kind.expected_time)

        def fits(pool: Pool) -> bool:
            return self._state.has_setup_of(kind.origin, pool) and is_large_enough(pool)

        pools = list(filter(fits, self._state.current_pools))
        if not any(self._state.has_setup_of(kind.origin, p) for p in self._state.current_pools):
            pools = list(filter(fits, self._state.pools_of(kind.origin)))
        if not pools:  # Another client has asked for other jobs since.
            earlier = [*filter(fits, self._state.pools.values())]
            return earlier[-1:] or list(filter(is_large_enough, self._state.current_pools))
        if kind.demand.whole_job:
            for_mpi = [p for p in pools if p.size.nodes > 1 or "ranks_per_node" in p.options]
            pools = for_mpi or pools
        if any(not pool.size.gpus for pool in pools):
            pools = [pool for pool in pools if not pool.size.gpus]
        return sorted(pools, key=self.cost)

    def cost(self, pool: Pool) -> tuple[bool, int, int, int]:
        """A sort key: machines that need no waiting come first, and then the smallest jobs."""
        size = pool.size
        return self._limits_of(pool).is_batch, size.gpus, size.cores * size.nodes, size.memory or 0
