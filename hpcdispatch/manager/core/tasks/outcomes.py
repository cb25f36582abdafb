"""Following each task: whether it may start, which node holds it, and which outcome is accepted."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter

from msgspec.structs import replace

from hpcdispatch.engines.messages import Rank, Reply, Work
from hpcdispatch.journal.records import (
    KEY_BYTES,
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
    Verdict,
    rank_key,
)
from hpcdispatch.journal.state import DONE, OPEN, Status, Task
from hpcdispatch.manager.core.recorder import Books
from hpcdispatch.manager.core.tasks import retry
from hpcdispatch.manager.core.tasks.dependencies import Dependencies, Hopeless, Predecessors
from hpcdispatch.manager.core.tasks.gangs import Gang
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.manager.core.tasks.ready import Kind, Lane, Lanes
from hpcdispatch.options import restored
from hpcdispatch.resources import Demand
from hpcdispatch.settings import TaskOptions

_STATUS_AND_SUBMISSION = attrgetter("status", "origin.submission")
_MAX_REQUEST_BYTES = 16 * 2**20


class TaskPolicy:
    def __init__(self, books: Books) -> None:
        self.nodes: defaultdict[str, dict[str, Node]] = defaultdict(dict)
        self.lanes = Lanes(books.state)
        self._books = books
        self._state = books.state
        self._dependencies = Dependencies(books.state)
        self._unknown_since: float | None = None
        #: How often each task is held: once for each rank, and perhaps twice after a takeover.
        self._holders: dict[Key, int] = {}
        self._predecessors = Predecessors(books.state, self._holders)
        self._gangs: dict[tuple[str, Key, int, int], Gang] = {}
        #: Resumable commands, by the job that must leave the queue before they run again.
        self._embargoed: defaultdict[str, list[Task]] = defaultdict(list)
        #: Why each of these tasks can never run. They are yet to be failed.
        self._hopeless: dict[Task, str] = {}
        self._progressed: defaultdict[str, bool] = defaultdict(bool)

    def node(self, job: str, rank: str, now: float) -> Node:
        if rank not in self.nodes[job]:
            self.nodes[job][rank] = Node(job, rank, now)
        return self.nodes[job][rank]

    def all_nodes(self) -> Iterator[Node]:
        return (node for nodes in self.nodes.values() for node in nodes.values())

    @property
    def has_idle_core(self) -> bool:
        return any(node.room.cores > 0 for node in self.all_nodes())

    def note_progress(self, job: str) -> None:
        self._progressed[job] = True

    def take_progress(self) -> dict[str, bool]:
        """The jobs seen to make progress since the last call, and if no manager knew of it yet."""
        progressed, self._progressed = self._progressed, defaultdict(bool)
        return progressed

    # What nodes tell

    def observe(self, node: Node, records: Iterable[NodeRecord], now: float) -> None:
        """Take in the next records of a node's journal. Doing so again later does no harm."""
        successes, is_first_success = [], self._state.is_first_success
        for record in records:
            node.heard_at = now
            if type(record) is Outcome:  # Nearly all are, and `match` is slow.
                key = record.attempt.key
                self._release(node, key)
                if len(key) > KEY_BYTES:
                    self._end_rank(node, record.attempt, record)
                elif is_first_success(record):
                    successes.append(record)
                else:
                    self._progressed[node.job] |= self._is_due(record)
                    self._judge(node.job, record)
                continue
            match record:
                case Took(attempts) if not node.is_written_off:
                    held = node.held.get
                    for attempt in [each for each in attempts if held(each.key) != each]:
                        self._adopt(node, attempt)
                case Began(slot, keys, is_early):
                    if is_early and slot not in node.batches:
                        node.openers.add(keys[0])
                    node.batches[slot] = keys
                    node.moving.add(slot)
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
        node.ends_at = now + reply.time_left if reply.time_left is not None else float("inf")
        node.room, node.spare = reply.room, reply.spare
        is_port_taken = any(work.rank for work in node.outbox)
        node.rendezvous = None if is_port_taken else reply.rendezvous
        for work in node.outbox:
            kind = node.kinds.get(work.attempt.key)
            node.occupy(kind.demand if kind else Demand())

    def write_off(self, node: Node, end: End | None, reason: str) -> bool:
        """Take its tasks from a node that has ended. Returns whether that brought any of them
        closer to a verdict: a culprit was narrowed down, or a task failed for good."""
        running, cause = node.running(), node.leaving.cause if node.leaving else None
        node.is_written_off, node.died_running = True, running
        node.died_saving = sum(key in node.checkpointed for key in running)
        everywhere = (
            other.died_running or other.running() for other in self.nodes[node.job].values()
        )
        suspects = len({key[:KEY_BYTES] for keys in everywhere for key in keys})
        was_trial = any(kind.company_limit for kind in node.tally)
        failed = False
        for key in running:
            saved, first = key in node.checkpointed, key in node.openers
            verdict = retry.verdict_on_cut(cause, end, saved=saved, had_whole_job=first)
            outcome = Outcome(node.held[key], verdict, error=reason, suspects=suspects)
            self._release(node, key)
            if len(key) > KEY_BYTES:
                failed |= self._end_rank(node, outcome.attempt, outcome, is_reported=False)
            else:
                failed |= self._judge(node.job, outcome)
        self._take_back(node, list(node.held))
        node.outbox.clear()
        return failed or (was_trial and cause is None)

    def has_history(self, node: Node) -> bool:
        """Whether it runs a task that has been cut off before."""
        tasks = (self._state.tasks.get(key[:KEY_BYTES]) for key in node.running())
        return any(task and task.setbacks for task in tasks)

    def note_running(self) -> None:
        for node in (node for node in self.all_nodes() if node.moving):
            running = dict.fromkeys(key[:KEY_BYTES] for key in node.newly_running())
            if keys := [key for key in running if key not in self._state.running]:
                self._books.record(Running(node.job, keys))

    # Which tasks may start

    def step(self, now: float) -> None:
        for job in [job for job in self._embargoed if self._state.jobs[job].gone]:
            for task in self._embargoed.pop(job):
                self._review(task, first=True)
        for gang in list(self._gangs.values()):
            nodes = self.nodes.get(gang.job, {}).values()
            is_known = all(node.has_replied or node.is_written_off for node in nodes)
            if len(gang.seen) < gang.size and is_known:  # Its manager died while sending it out.
                gang.abort()
                self._conclude(gang)
        self.catch_up()
        self._mind_unknown_dependencies(now)

    def _mind_unknown_dependencies(self, now: float) -> None:
        if not self._dependencies.unknown:
            self._unknown_since = None
        elif now - (since := self._unknown_since or now) <= self._books.file_latency:
            self._unknown_since = since
        else:
            error = "It needs a task whose record is lost. Submit the same work again."
            self._hopeless = dict.fromkeys(self._dependencies.give_up_on_unknown(), error)

    def catch_up(self) -> None:
        """Bring the lanes up to date with the state."""
        while (changes := self._state.take_changes()) or self._hopeless or self._predecessors.ended:
            for (status, _), group in itertools.groupby(changes, _STATUS_AND_SUBMISSION):
                tasks = list(group)
                if status is OPEN:
                    self._admit(tasks)
                else:
                    self._settle_all(tasks)
            for task in self._predecessors.take_released():
                self._review(task, first=False)
            hopeless, self._hopeless = self._hopeless, {}
            if failures := [
                Outcome(task.next_attempt, Verdict.DEPENDENCY_FAILED, error=error)
                for task, error in hopeless.items()
                if task.status is Status.OPEN
            ]:
                self._books.record(Accepted("", failures))

    def _admit(self, tasks: list[Task]) -> None:
        """Open tasks of one submission. Most have no past and wait for nothing."""
        if (
            any([task.past.history or task.details or task.origin.after for task in tasks])  # noqa: C419
            or self._dependencies.is_halted(tasks[0])
            or self._is_involved(tasks, self._holders, self._state.predecessors)
        ):
            for task in tasks:
                self._review(task, first=bool(task.past.history))
        else:
            self.lanes.add(tasks, first=False)

    def _settle_all(self, tasks: list[Task]) -> None:
        """Most have succeeded, and leave nothing to be done."""
        awaited = self._dependencies.awaited, self._predecessors.awaited
        if tasks[0].status is not DONE or self._is_involved(tasks, self._holders, *awaited):
            for task in tasks:
                self._settle(task)

    def _is_involved(self, tasks: list[Task], *places: Mapping[Key, object]) -> bool:
        keys = [task.key for task in tasks]
        return any(
            place and not place.keys().isdisjoint(keys) for place in (self.lanes.places, *places)
        )

    def _settle(self, task: Task) -> None:
        self.lanes.discard(task.key)
        self._predecessors.notice(task.key)
        if task.key in self._holders:
            for node in self.all_nodes():
                if task.key in node.held:
                    node.drops.append(task.key)
            for gang in self._gangs.values():
                if gang.attempt.key == task.key:
                    gang.abort()
        if affected := self._dependencies.settled(task):
            for other in affected:
                self._review(other, first=False)
            if task.status is Status.FAILED:
                self._recall_halted()

    def _recall_halted(self) -> None:
        for node in self.all_nodes():
            for key in node.held.keys() - node.running():
                if (task := self._state.tasks.get(key)) and self._dependencies.is_halted(task):
                    node.drops.append(key)

    def _review(self, task: Task, *, first: bool) -> None:
        self.lanes.discard(task.key)
        if task.status is not Status.OPEN or task.key in self._holders:
            return
        if task.past.history and self._is_embargoed(task):
            self._embargoed[task.past.history[-1][0]].append(task)
            return
        try:
            if self._dependencies.are_met(task) and self._predecessors.have_ended(task):
                self.lanes.add([task], first=first)
        except Hopeless as why:
            self._hopeless[task] = str(why)

    def _is_embargoed(self, task: Task) -> bool:
        """Two attempts of a resumable command would write the same files."""
        return (
            self._state.submissions[task.submission].options.get("resumable", False)
            and retry.went_with_its_job(task.setbacks)
            and not self._state.jobs[task.past.history[-1][0]].gone
        )

    # Holding

    def give(self, node: Node, lane: Lane, count: int) -> bool:
        """Up to so many of the lane's tasks. Returns False if the node's next request is full."""
        kind, size, given = lane.kind, 0, []
        for task in self.lanes.take(lane, count):
            given.append(work := self._work(task))
            size += len(work.arguments)
            if work.values:
                size += sum(len(value) for value in work.values if isinstance(value, bytes))
            if size >= _MAX_REQUEST_BYTES:
                break
        self._send(node, given, kind)
        return size < _MAX_REQUEST_BYTES

    def give_rank(self, node: Node, task: Task, kind: Kind, rank: Rank) -> None:
        work = self._work(task)
        work.attempt.key, work.rank = rank_key(task.key, rank.rank), rank
        self._send(node, [work], kind)

    def _work(self, task: Task) -> Work:
        origin = task.origin
        attempt = task.next_attempt if task.past.history else Attempt(task.key, origin.round, 0)
        work = Work(attempt, origin.submission, task.arguments or b"", task.details)
        if task.details:
            work.values = [self._state.tasks[key].value or b"" for key in task.details.needs]
        return work

    def _send(self, node: Node, work: list[Work], kind: Kind) -> None:
        node.outbox += work
        node.occupy(kind.demand, len(work))
        if kind.is_plain:  # As `_hold` would, knowing that nobody holds a task from a lane.
            attempts = {each.attempt.key: each.attempt for each in work}
            self._holders |= dict.fromkeys(attempts, 1)
            node.held |= attempts
            node.has_taken = True
        else:
            for each in work:
                self._hold(node, each.attempt, kind)

    def _adopt(self, node: Node, attempt: Attempt) -> None:
        """A task that an earlier manager gave out."""
        task = self._state.tasks.get(attempt.key[:KEY_BYTES])
        is_known = task and task.status is not Status.UNKNOWN
        self._release(node, attempt.key)
        self.lanes.discard(attempt.key[:KEY_BYTES])
        self._hold(node, attempt, self.lanes.kind_of(task) if task and is_known else None)

    def _hold(self, node: Node, attempt: Attempt, kind: Kind | None) -> None:
        key = attempt.key[:KEY_BYTES]
        holders = self._holders[key] = self._holders.get(key, 0) + 1
        node.held[attempt.key], node.has_taken = attempt, True
        if kind and not kind.is_plain:
            node.kinds[attempt.key] = kind
            node.tally[kind] += 1
            self.lanes.running[kind.name] += holders == 1
            if key != attempt.key:
                place = node.job, key, attempt.round, attempt.number
                if place not in self._gangs:
                    self._gangs[place] = Gang(
                        replace(attempt, key=key), node.job, kind.demand.ranks
                    )
                    self._holders[key] += 1  # Until the whole gang is judged.
                self._gangs[place].add(attempt.key, node)

    def _release(self, node: Node, key: Key) -> None:
        if node.held.pop(key, None):
            if kind := node.kinds.pop(key, None):
                node.tally -= Counter([kind])
            self._let_go(key[:KEY_BYTES], kind)

    def _let_go(self, key: Key, kind: Kind | None) -> None:
        if (holders := self._holders.pop(key)) > 1:
            self._holders[key] = holders - 1
        elif kind:
            self.lanes.running[kind.name] -= 1
        if self._predecessors.awaited:
            self._predecessors.notice(key)

    def _take_back(self, node: Node, keys: list[Key]) -> None:
        for key in reversed(keys):
            attempt = node.held.get(key)
            self._release(node, key)
            if attempt and len(key) > KEY_BYTES:
                self._end_rank(node, attempt, None)
            elif task := self._state.tasks.get(key):
                self._review(task, first=True)

    # Verdicts

    def _end_rank(
        self, node: Node, attempt: Attempt, outcome: Outcome | None, *, is_reported: bool = True
    ) -> bool:
        key = attempt.key[:KEY_BYTES]
        if not (gang := self._gangs.get((node.job, key, attempt.round, attempt.number))):
            return False
        options = self._state.submissions[self._state.tasks[key].submission].options
        gang.end(attempt.key, outcome, ranks_save_alone=options.get("resumable", False))
        if outcome and is_reported:
            self._progressed[node.job] |= node.has_replied
        return self._conclude(gang)

    def _conclude(self, gang: Gang) -> bool:
        """Returns whether its task has failed."""
        attempt = gang.attempt
        if gang.held or not (gang.is_aborted or len(gang.seen) == gang.size):
            return False
        del self._gangs[gang.job, attempt.key, attempt.round, attempt.number]
        self._let_go(attempt.key, self.lanes.kind_of(self._state.tasks[attempt.key]))
        if not self._state.is_first_success(outcome := gang.outcome()):
            return self._judge(gang.job, outcome)
        self._progressed[gang.job] = True
        self._books.record(Accepted(gang.job, [outcome]))
        return False

    def _is_due(self, outcome: Outcome) -> bool:
        """Whether the task waits for this very attempt, and not one that was judged before."""
        task = self._state.tasks.get(outcome.attempt.key)
        return bool(task and task.status is Status.OPEN and outcome.attempt == task.next_attempt)

    def _judge(self, job: str, outcome: Outcome) -> bool:
        """Deal with an attempt that brought no result. Returns whether its task has failed."""
        task = self._state.tasks.get(outcome.attempt.key)
        if not (task and task.status is Status.OPEN):
            return False
        if not self._is_due(outcome):
            self._review(task, first=True)
            return False
        options = restored(TaskOptions, self._state.submissions[task.submission].options)
        if error := retry.final_error(outcome, task.setbacks, options):
            self._books.record(Accepted(job, [replace(outcome, error=error)]))
        else:
            self._books.record(SetBack(job, [replace(outcome, value=None)]))
        return bool(error)
