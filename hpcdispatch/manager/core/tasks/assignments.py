"""Which nodes hold which tasks."""

import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from hpcdispatch.engines.messages import Rank, Work
from hpcdispatch.journal.records import KEY_BYTES, Attempt, Key, rank_key, size_of
from hpcdispatch.journal.task import Status, Task, Tasks
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.dependencies import Predecessors
from hpcdispatch.manager.core.tasks.failure_limits import FailureLimits
from hpcdispatch.manager.core.tasks.gangs import Gang
from hpcdispatch.manager.core.tasks.nodes import Node, Nodes
from hpcdispatch.manager.core.tasks.ready import ReadyQueue, ReadyQueues, TaskClass

_MAX_REQUEST_BYTES = 4 * 2**20


class Assignments:
    """Moves tasks from the ready queues to nodes, and counts them until the nodes release them."""

    def __init__(self, recorder: Recorder, nodes: Nodes) -> None:
        self._table = recorder.state.table
        self.nodes, self.ready = nodes, ReadyQueues(recorder)
        #: How often each task is held: once for each rank, and perhaps twice after a takeover.
        self.holders: dict[Key, int] = {}
        self.predecessors = Predecessors(self._table, self.holders)
        self.failure_limits = FailureLimits(recorder, self.ready)
        self.gangs: dict[tuple[str, Key, int, int], Gang] = {}

    def give(self, node: Node, queue: ReadyQueue, count: int) -> bool:
        """Give it up to `count` tasks. Returns False if its next exchange is full."""
        size, trials, scale = 0, self.failure_limits.trials, queue.kind.demand.scale
        tasks, given = self.ready.take(queue, count), list[Work]()
        for work in itertools.chain.from_iterable(map(self._work, tasks.groups(100))):
            trial = trials and trials.get(work.submission)
            if trial and not trial.allow(node.active + len(given) >= node.size.cores):
                break
            given.append(work)
            work.scale = scale
            size += len(data) if type(data := work.arguments) is bytes else size_of(data)
            if work.values:
                size += sum(len(value) for value in work.values if isinstance(value, bytes))
            if size >= _MAX_REQUEST_BYTES:
                break
        self.ready.put_back(queue, tasks[len(given) :])
        if given:
            self._send(node, given, queue.kind)
        return size < _MAX_REQUEST_BYTES

    def give_rank(self, node: Node, task: Task, kind: TaskClass, rank: Rank) -> None:
        [work] = self._work(Tasks.of(task.table, [task]))
        work.attempt.key, work.rank = rank_key(task.key, rank.rank), rank
        self._send(node, [work], kind)

    def _work(self, tasks: Tasks) -> Iterable[Work]:
        """For tasks that have the same facts."""
        facts = tasks[0].facts
        work = [
            Work(Attempt(key, facts.round, 0), facts.submission, arguments, details)
            for key, arguments, details, _ in tasks.additions()
        ]
        is_first = not facts.has_history and facts.failed_round < 0
        return work if is_first and facts.is_plain else map(self._completed, work, tasks)

    def _completed(self, work: Work, task: Task) -> Work:
        work.attempt = task.next_attempt
        ended = (*(outcome for _, outcome in task.history), task.outcome)
        saved = [each.attempt for each in ended if each and each.has_saved]
        work.saved_by = max(saved, key=lambda each: (each.round, each.number), default=None)
        if work.details:
            work.values = [self._table[needed].value or b"" for needed in work.details.needs]
        return work

    def _send(self, node: Node, work: list[Work], kind: TaskClass) -> None:
        node.send(work, kind.demand)
        if kind.is_plain:  # As `_hold` would, knowing that nobody holds a ready task.
            attempts = {each.attempt.key: each.attempt for each in work}
            self.holders |= dict.fromkeys(attempts, 1)
            node.hold(attempts)
        else:
            for each in work:
                self._hold(node, each.attempt, kind)

    def adopt(self, node: Node, attempt: Attempt) -> None:
        """Take over a task that an earlier manager gave out."""
        task = self._table.get(attempt.key[:KEY_BYTES])
        self.release(node, attempt.key)
        if task:
            self.ready.discard(task)
        kind = self.ready.kind_of(task) if task and task.status is not Status.UNKNOWN else None
        self._hold(node, attempt, None if kind and kind.is_plain else kind)

    def _hold(self, node: Node, attempt: Attempt, kind: TaskClass | None) -> None:
        """Count an attempt as held by the node. `kind` is None for a plain task."""
        key = attempt.key[:KEY_BYTES]
        holders = self.holders[key] = self.holders.get(key, 0) + 1
        node.hold({attempt.key: attempt}, kind)
        if kind:
            self.ready.running[kind.name] += holders == 1
            if key != attempt.key:
                if not (gang := self.gang_of(node.job, attempt)):
                    gang = Gang(replace(attempt, key=key), node.job, kind.demand.ranks)
                    self.gangs[node.job, key, attempt.round, attempt.number] = gang
                    self.holders[key] += 1  # Until `release_gang`.
                gang.add(attempt.key, node)

    def count_blocked(self) -> None:
        kinds = (node.blocked_kinds for node in self.nodes if node.blocked)
        self.ready.blocked = [kind for each in kinds for kind in each if kind.max_running]

    def gang_of(self, job: str, attempt: Attempt) -> Gang | None:
        return self.gangs.get((job, attempt.key[:KEY_BYTES], attempt.round, attempt.number))

    def recall(self, key: Key) -> None:
        """Ask the nodes that hold the task to drop it."""
        if key in self.holders:
            for node in self.nodes:
                if key in node.held:
                    node.drop(key)
            for gang in self.gangs.values():
                if gang.attempt.key == key:
                    gang.abort()

    def release(self, node: Node, key: Key) -> None:
        if key in node.held:
            self._count_release(key[:KEY_BYTES], node.release(key))

    def release_all(self, node: Node, keys: list[Key]) -> None:
        if node.kinds or self.predecessors.awaited:
            for key in keys:
                self.release(node, key)
            return
        for key in node.release_plain(keys):
            if (holders := self.holders.pop(key)) > 1:
                self.holders[key] = holders - 1

    def withhold(self, key: Key) -> None:
        """Keep a task that has left its node out of the ready queues, until `let_go`."""
        self.holders[key] = self.holders.get(key, 0) + 1
        self.ready.discard(self._table[key])

    def let_go(self, key: Key) -> None:
        self._count_release(key, None)

    def release_gang(self, gang: Gang) -> None:
        attempt = gang.attempt
        del self.gangs[gang.job, attempt.key, attempt.round, attempt.number]
        self._count_release(attempt.key, self.ready.kind_of(self._table[attempt.key]))

    def _count_release(self, key: Key, kind: TaskClass | None) -> None:
        if (holders := self.holders.pop(key)) > 1:
            self.holders[key] = holders - 1
        elif kind:
            self.ready.running[kind.name] -= 1
        if self.predecessors.awaited:
            self.predecessors.notice(key)
