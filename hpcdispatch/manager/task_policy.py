"""Which task goes to which node, and which outcomes are accepted."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator

import msgspec

from hpcdispatch.engines.messages import Reply, Work
from hpcdispatch.journal.records import (
    Accepted,
    Attempt,
    Began,
    Checkpointed,
    End,
    Hello,
    Key,
    Leaving,
    Left,
    NodeRecord,
    Outcome,
    Returned,
    Running,
    SetBack,
    Took,
)
from hpcdispatch.journal.state import Status, Task
from hpcdispatch.manager import blame
from hpcdispatch.manager.books import Books
from hpcdispatch.manager.node import Node
from hpcdispatch.options import restored
from hpcdispatch.settings import TaskOptions

_MAX_REQUEST_BYTES = 16 * 2**20


class TaskPolicy:
    def __init__(self, books: Books) -> None:
        self.nodes: defaultdict[str, dict[str, Node]] = defaultdict(dict)
        self._books = books
        self._state = books.state
        #: How many nodes hold each task. More than one only just after a takeover.
        self._holders: Counter[Key] = Counter()
        #: Waiting tasks by client and expected time. Entries that no longer wait are skipped.
        self._lanes: defaultdict[tuple[int, float], deque[Task]] = defaultdict(deque)
        #: Waiting tasks that need a fresh job, and those that must be tried apart.
        self._cut_off: deque[Task] = deque()
        self._accused: dict[Key, Task] = {}
        #: Resumable commands, by the job that must leave the queue before they run again.
        self._embargoed: defaultdict[str, dict[Key, Task]] = defaultdict(dict)
        #: Accused tasks that a node holds, each with the most tasks that its job may run.
        self._suspects: dict[Key, int] = {}
        self._progressed: defaultdict[str, bool] = defaultdict(bool)

    def node(self, job: str, rank: str, now: float) -> Node:
        if rank not in self.nodes[job]:
            self.nodes[job][rank] = Node(job, rank, now)
        return self.nodes[job][rank]

    def all_nodes(self) -> Iterator[Node]:
        return (node for nodes in self.nodes.values() for node in nodes.values())

    @property
    def unplaced(self) -> int:
        """Waiting tasks that no node holds, and that could start."""
        embargoed = sum(map(len, self._embargoed.values()))
        return max(0, self._state.totals[Status.OPEN] - len(self._holders) - embargoed)

    @property
    def backlog(self) -> int:
        """Waiting tasks that another slot could start now."""
        queued = (len(node.held) - node.slots for node in self.all_nodes() if node.is_open)
        return self.unplaced + sum(max(0, count) for count in queued)

    def take_progress(self) -> dict[str, bool]:
        """The jobs seen to make progress since the last call, and if no manager knew of it yet."""
        progressed, self._progressed = self._progressed, defaultdict(bool)
        return progressed

    def observe(self, node: Node, records: Iterable[NodeRecord], now: float) -> None:
        """Take in the next records of a node's journal. Doing so again later does no harm."""
        successes = []
        for record in records:
            node.heard_at = now
            match record:
                case Outcome():
                    self._release(node, record.attempt.key)
                    if self._state.is_first_success(record):
                        successes.append(record)
                    else:
                        self._progressed[node.job] |= self._is_due(record)
                        self._judge(node, record)
                case Took(attempts) if not node.is_written_off:
                    for attempt in attempts:
                        self._hold(node, attempt)
                case Began(slot, keys, is_early):
                    if is_early and slot not in node.batches:
                        node.openers.add(keys[0])
                    node.batches[slot] = keys
                case Returned(keys):
                    self._take_back(node, keys)
                case Checkpointed(key):
                    node.checkpointed.add(key)
                    self._progressed[node.job] |= node.has_replied
                case Hello():
                    node.hello = record
                case Leaving():
                    node.leaving = record
                case Left(at):
                    node.has_left, node.left_at, node.ended_at = True, at, node.ended_at or now
        if successes:
            self._progressed[node.job] = True
            self._books.record(Accepted(node.job, successes))

    def observe_reply(self, node: Node, reply: Reply, now: float) -> None:
        node.has_replied, node.heard_at, node.is_early = True, now, reply.is_early
        node.wants = reply.wants - len(node.outbox)
        node.idle_slots = reply.idle_slots - len(node.outbox)
        node.ends_at = math.inf if reply.time_left is None else now + reply.time_left

    def write_off(self, node: Node, end: End | None, reason: str) -> bool:
        """Take its tasks from a node that has ended. Returns whether that brought any of them
        closer to a verdict: a culprit was narrowed down, or a task failed for good."""
        node.is_written_off = True
        running, cause = node.running(), node.leaving.cause if node.leaving else None
        others = (other for other in self.nodes[node.job].values() if other is not node)
        suspects = len(running) + sum(
            other.died_running or len(other.running()) for other in others
        )
        node.died_running = len(running)
        was_trial = any(key in self._suspects for key in running)
        failed = False
        for key in running:
            saved, first = key in node.checkpointed, key in node.openers
            verdict = blame.verdict_on_cut(cause, end, saved=saved, had_whole_job=first)
            outcome = Outcome(node.held[key], verdict, error=reason, suspects=suspects)
            failed |= self._judge(node, outcome)
        self._take_back(node, list(node.held))
        node.outbox.clear()
        return failed or (was_trial and cause is None)

    def has_history(self, node: Node) -> bool:
        """Whether it runs a task that has been cut off before."""
        return any(task and task.setbacks for task in map(self._state.tasks.get, node.running()))

    def note_running(self) -> None:
        for node in self.all_nodes():
            if keys := [key for key in node.running() if key not in self._state.running]:
                self._books.record(Running(node.job, keys))

    def assign(self, now: float) -> None:
        """Fill the nodes' outboxes: first a task for every idle slot, then spare ones."""
        self._absorb_changes()
        nodes = [node for node in self.all_nodes() if node.wants > 0 and node.is_open]
        if self._state.stopped:
            return
        for node in nodes:
            is_fresh = node.is_early and not node.has_taken
            self._assign_accused(node, is_fresh)
            if is_fresh:
                self._assign_cut_off(node)
            self._assign_waiting(
                node, node.idle_slots, math.inf if is_fresh else node.ends_at - now
            )
        for node in nodes:
            self._assign_waiting(node, node.wants, 0)

    def _absorb_changes(self) -> None:
        for job in [job for job in self._embargoed if self._state.jobs[job].gone]:
            for task in self._embargoed.pop(job).values():
                self._enqueue(task, first=True)
        for task in self._state.take_changes():
            if task.status is Status.OPEN:
                self._enqueue(task, first=bool(task.all_setbacks))
            elif task.key in self._holders:
                for node in self.all_nodes():
                    if task.key in node.held:
                        node.drops.append(task.key)

    def _enqueue(self, task: Task, *, first: bool) -> None:
        if task.all_setbacks and self._is_embargoed(task):
            self._embargoed[task.setback_jobs[-1]][task.key] = task
            return
        if task.all_setbacks and _is_choosy(task):
            if blame.company_limit(task.setbacks):
                self._accused[task.key] = task
            else:
                self._cut_off.append(task)
            return
        expected = self._state.submissions[task.submission].options.get("expected_time", 0)
        lane = self._lanes[task.submission[0], expected]
        if first:
            lane.appendleft(task)
        else:
            lane.append(task)

    def _waits(self, task: Task) -> bool:
        is_free = task.status is Status.OPEN and task.key not in self._holders
        return is_free and not (task.all_setbacks and self._is_embargoed(task))

    def _is_embargoed(self, task: Task) -> bool:
        """Two attempts of a resumable command would write the same files."""
        return (
            self._state.submissions[task.submission].options.get("resumable", False)
            and blame.went_with_its_job(task.setbacks)
            and not self._state.jobs[task.setback_jobs[-1]].gone
        )

    def _held_suspects(self, job: str) -> list[Key]:
        nodes = self.nodes[job].values()
        return [key for key in self._suspects if any(key in node.held for node in nodes)]

    def _assign_accused(self, node: Node, is_fresh: bool) -> None:
        if not self._accused:
            return
        suspects = self._held_suspects(node.job)
        if sum(len(other.held) for other in self.nodes[node.job].values()) > len(suspects):
            return
        limits = [self._suspects[key] for key in suspects]
        for task in list(self._accused.values()):
            if node.idle_slots <= 0:
                return
            if not (self._waits(task) and (limit := blame.company_limit(task.setbacks))):
                del self._accused[task.key]
            elif len(limits) < min([limit, *limits]) and (
                is_fresh or not blame.needs_fresh_job(task.setbacks)
            ):
                del self._accused[task.key]
                limits.append(limit)
                self._suspects[task.key] = limit
                self._give(node, task)

    def _assign_cut_off(self, node: Node) -> None:
        if self._held_suspects(node.job):
            return
        while self._cut_off and node.idle_slots > 0:
            task = self._cut_off.popleft()
            if self._waits(task) and not blame.company_limit(task.setbacks):
                self._give(node, task)

    def _assign_waiting(self, node: Node, count: int, time_left: float) -> None:
        if self._held_suspects(node.job):
            return
        size = 0
        # The newest client's tasks go first and, of those, the longest.
        for (_, expected), lane in sorted(self._lanes.items(), reverse=True):
            while lane and count > 0 and expected <= time_left and size < _MAX_REQUEST_BYTES:
                task = lane.popleft()
                if self._waits(task) and not (task.all_setbacks and _is_choosy(task)):
                    self._give(node, task)
                    size += len(task.arguments or ())
                    count -= 1
        if size >= _MAX_REQUEST_BYTES:
            node.wants = 0

    def _give(self, node: Node, task: Task) -> None:
        assert task.arguments is not None
        attempt = task.next_attempt
        node.outbox.append(Work(attempt, task.submission, task.arguments))
        node.wants -= 1
        node.idle_slots -= 1
        self._hold(node, attempt)

    def _hold(self, node: Node, attempt: Attempt) -> None:
        if attempt.key not in node.held:
            self._holders[attempt.key] += 1
        node.held[attempt.key] = attempt
        node.has_taken = True

    def _release(self, node: Node, key: Key) -> None:
        if node.held.pop(key, None):
            if (holders := self._holders.pop(key)) > 1:
                self._holders[key] = holders - 1
            self._suspects.pop(key, None)

    def _take_back(self, node: Node, keys: list[Key]) -> None:
        for key in reversed(keys):
            self._release(node, key)
            if (task := self._state.tasks.get(key)) and self._waits(task):
                self._enqueue(task, first=True)

    def _is_due(self, outcome: Outcome) -> bool:
        """Whether the task waits for this very attempt, and not one that was judged before."""
        task = self._state.tasks.get(outcome.attempt.key)
        return bool(task and task.status is Status.OPEN and outcome.attempt == task.next_attempt)

    def _judge(self, node: Node, outcome: Outcome) -> bool:
        """Deal with an attempt that brought no result. Returns whether its task has failed."""
        task = self._state.tasks.get(outcome.attempt.key)
        if not (task and task.status is Status.OPEN):
            return False
        if not self._is_due(outcome):
            self._enqueue(task, first=True)
            return False
        options = restored(TaskOptions, self._state.submissions[task.submission].options)
        if error := blame.final_error(outcome, task.setbacks, options):
            self._books.record(Accepted(node.job, [msgspec.structs.replace(outcome, error=error)]))
        else:
            self._books.record(SetBack(node.job, [msgspec.structs.replace(outcome, value=None)]))
        return bool(error)


def _is_choosy(task: Task) -> bool:
    return bool(blame.company_limit(task.setbacks)) or blame.needs_fresh_job(task.setbacks)
