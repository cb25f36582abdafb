"""The tasks that could start now, in one queue for each class of task."""

from collections import Counter, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcdispatch.journal.records import Key, Pool, SubmissionId
from hpcdispatch.journal.task_table import Task
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks import retry
from hpcdispatch.resources import Demand

_SAMPLES = 24
#: Its multiples spread evenly over any range, and fall in step with no axis of a grid.
_GOLDEN_RATIO = 0.6180339887


class TaskClass(NamedTuple):
    """All that decides when and where a task may run. The greater class goes first."""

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

    @property
    def urgency(self) -> tuple[int, bool, int]:
        """A prefix of it, which sorts below the classes that are as urgent and above the rest."""
        return self[:3]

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
    count: int = 0
    #: Also tasks that have left the queue, which are skipped when their turn comes.
    entries: deque[Task] = field(default_factory=deque)


class ReadyQueues:
    """All ready tasks. `Admission` adds them, and `Assignments` takes them."""

    def __init__(self, recorder: Recorder) -> None:
        #: How many tasks of each limited name the nodes hold.
        self.running: Counter[str] = Counter()
        self._state, self._limits_of = recorder.state, recorder.limits_of
        self._queues: dict[TaskClass, ReadyQueue] = {}
        self.places: dict[Key, ReadyQueue] = {}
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
                self.discard(task.key)
                self.add([task], first=False)
        self._queues = {kind: queue for kind, queue in self._queues.items() if queue.count}
        if self._config_count != self._state.config_count:
            self._config_count = self._state.config_count
            for queue in self._queues.values():
                queue.pools = self._pools_for(queue.kind)

    def named(self, names: Container[str]) -> list[Task]:
        """The ready tasks of these names, in order."""
        ids = {id_ for id_, each in self._state.submissions.items() if each.name in names}
        entries = (task for queue in self._queues.values() for task in queue.entries)
        return [t for t in dict.fromkeys(entries) if t.submission in ids and t.key in self.places]

    def promote_sample(self, tasks: list[Task]) -> list[Task]:
        """Move a sample from across these ready tasks to the front, and return it."""
        places = (int(n * _GOLDEN_RATIO % 1 * len(tasks)) for n in range(_SAMPLES if tasks else 0))
        sample = [tasks[-1 - place] for place in places]
        for task in sample:
            self.add([task], first=True)
        return sample

    def startable(self, queue: ReadyQueue) -> int:
        if queue.kind.is_stopped:
            return 0
        if not (limit := queue.kind.max_running):
            return queue.count
        return max(0, min(queue.count, limit - self.running[queue.kind.name]))

    def kind_of(self, task: Task) -> TaskClass:
        if (kind := self._kinds.get(task.submission)) is None:
            submission = self._state.submissions[task.submission]
            options, demand = submission.options, Demand.of(submission.options)
            scale = 1 if demand.spans_job else self._scales.get(submission.name, 1)
            kind = self._kinds[task.submission] = TaskClass(
                isolation_limit=0,
                needs_fresh_job=False,
                priority=options.get("priority", 0),
                client=task.submission[0],
                demand=demand._replace(scale=scale),
                expected_time=options.get("expected_time", 0),
                max_running=options.get("max_running", 0),
                name=submission.name if "max_running" in options else "",
                is_stopped=submission.name in self._stopped,
            )
        if not task.past.history:
            return kind
        past = task.past_attempts
        scale = max([kind.demand.scale, *(attempt.next_scale for attempt in past)])
        return kind._replace(
            isolation_limit=retry.isolation_limit(past) or 0,
            needs_fresh_job=retry.needs_fresh_job(past),
            demand=kind.demand._replace(scale=scale),
            failed_on=retry.host_to_avoid(past),
        )

    def add(self, tasks: list[Task], *, first: bool) -> None:
        """Queue tasks of one class."""
        kind = self.kind_of(tasks[0])
        if (queue := self._queues.get(kind)) is None:
            queue = self._queues[kind] = ReadyQueue(kind, self._pools_for(kind))
        before = len(self.places)
        self.places |= dict.fromkeys([task.key for task in tasks], queue)
        queue.count += len(self.places) - before
        (queue.entries.extendleft if first else queue.entries.extend)(tasks)

    def discard(self, key: Key) -> None:
        if queue := self.places.pop(key, None):
            queue.count -= 1

    def take(self, queue: ReadyQueue, count: int) -> Iterator[Task]:
        """Take up to `count` tasks. Each leaves the queue only as it is yielded."""
        places, next_entry, end = self.places, queue.entries.popleft, max(0, queue.count - count)
        while queue.count > end:
            if places.get((task := next_entry()).key) is queue:
                del places[task.key]
                queue.count -= 1
                yield task

    def _pools_for(self, kind: TaskClass) -> list[Pool]:
        def fits(pool: Pool) -> bool:
            return not pool.size.misfit(kind.demand, kind.expected_time)

        pools = list(filter(fits, self._state.current_pools))
        if not pools:  # Another client has asked for other jobs since.
            return [*filter(fits, self._state.pools.values())][-1:]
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
