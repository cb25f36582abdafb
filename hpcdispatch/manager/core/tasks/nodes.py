"""What a manager knows of each node of each job."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from hpcdispatch.engines.messages import Reply, Work
from hpcdispatch.journal import records as r
from hpcdispatch.journal.records import Attempt, Cause, Key
from hpcdispatch.manager.core.messages import Exchange, Wake
from hpcdispatch.manager.core.tasks.ready import TaskClass
from hpcdispatch.resources import Demand, Room, Size


class Node:
    """One node of one job. Only these methods write its fields."""

    def __init__(self, job: str, index: str, now: float) -> None:
        self.job, self.index, self.heard_at = job, index, now
        #: When it last replied or, until it has, when it was first seen.
        self.replied_at = now

        # From its journal, so a new manager knows these too.
        self.hello: r.Hello | None = None
        self.held: dict[Key, Attempt] = {}
        #: The class of each held task that is not plain, and how many there are of each.
        self.kinds: dict[Key, TaskClass] = {}
        self.kind_counts: Counter[TaskClass] = Counter()
        #: The tasks that had the whole job: each began early, and first in its slot.
        self.first_tasks: set[Key] = set()
        self.checkpointed: set[Key] = set()
        #: The held tasks that wait for their children, and meanwhile take no room.
        self.blocked: set[Key] = set()
        #: Those of them that do nothing else.
        self.idle: set[Key] = set()
        #: Why its runner starts no more tasks.
        self.cause: Cause | None = None
        #: The submission whose code it cannot load, and the error.
        self.load_failure: tuple[r.SubmissionId, str] | None = None
        self.has_taken = self.has_left = False
        self.left_at: float | None = None
        self._batches: dict[int, list[Key]] = {}
        #: The slots that may have moved on to another task since `take_started`.
        self._moving: set[int] = set()

        # From its last reply, less what it has been assigned since.
        self.has_replied = self.is_early = False
        self.room, self.prefetch, self.deadline = Room(), 0, math.inf
        self.room_by_depth: dict[int, Room] = {}
        self.rendezvous: tuple[str, int] | None = None

        #: Failures of tasks that had the whole job, each with its time, which may yet be put down
        #: to the loss of another node.
        self.deferred: list[tuple[float, r.Outcome]] = []

        # For its next exchange.
        self._outbox: list[Work] = []
        self._drops: list[Key] = []
        self._is_dismissed = self._is_woken = False
        self._unanswered: Exchange | None = None

        #: When its runner was known to have ended, in good order or not.
        self.ended_at: float | None = None
        #: Its tasks have been taken from it.
        self.is_dead = False
        #: The tasks that were running then, and how many of them had saved a checkpoint.
        self.died_running: list[Key] = []
        self.died_saving = 0

    @property
    def size(self) -> Size:
        return self.hello.size if self.hello else Size(cores=0)

    @property
    def host(self) -> str:
        return (self.hello.host or self.hello.process.host) if self.hello else ""

    def room_for(self, kind: TaskClass) -> int:
        rooms = self.room, self.room_by_depth.get(kind.depth, self.room)
        return min(room.count(kind.demand.on(self.size)) for room in rooms)

    @property
    def active(self) -> int:
        """How many of its tasks are not blocked."""
        return len(self.held) - len(self.blocked)

    @property
    def blocked_kinds(self) -> list[TaskClass]:
        return [self.kinds[key] for key in self.blocked if key in self.kinds]

    @property
    def active_kinds(self) -> Counter[TaskClass]:
        return self.kind_counts - Counter(self.blocked_kinds) if self.blocked else self.kind_counts

    def demand_of(self, key: Key) -> Demand:
        return kind.demand if (kind := self.kinds.get(key)) else Demand()

    @property
    def is_open(self) -> bool:
        return not (self.cause or self._is_dismissed or self.is_dead or self.ended_at)

    @property
    def was_signalled(self) -> bool:
        return self.cause in (Cause.WARNED, Cause.TERMINATED, Cause.PREEMPTED)

    def running(self) -> list[Key]:
        return list(dict.fromkeys(filter(None, map(self._current, self._batches))))

    def _current(self, slot: int) -> Key | None:
        return next(filter(self.held.__contains__, self._batches[slot]), None)

    # What it tells

    def hear(self, when: float) -> None:
        self.heard_at = when

    def discount_silence(self, seconds: float, now: float) -> None:
        self.heard_at = min(now, self.heard_at + seconds)
        self.replied_at = min(now, self.replied_at + seconds)

    def suspend(self, now: float) -> None:
        """It has a reason for its silence, and no room until it replies."""
        self.heard_at = self.replied_at = now
        self.room, self.prefetch = Room(), 0

    def observe(self, record: r.NodeRecord, now: float) -> None:
        match record:
            case r.BatchStarted(slot, keys, is_early):
                if is_early and slot not in self._batches:
                    self.first_tasks.add(keys[0])
                self._batches[slot] = keys
                self._moving.add(slot)
            case r.Assigned():
                self.has_taken = True
            case r.Checkpointed(key):
                self.checkpointed.add(key)
            case r.Blocked(key, is_blocked, is_idle) if key in self.held:
                (self.blocked.add if is_blocked else self.blocked.discard)(key)
                (self.idle.add if is_idle else self.idle.discard)(key)
            case r.Hello():
                self.hello = record
            case r.Leaving(cause, detail, unloadable):
                self.cause = cause
                if unloadable:
                    self.load_failure = unloadable, detail
            case r.Left(at):
                self.has_left, self.left_at = True, at
                self.end(now)

    def observe_reply(self, reply: Reply, now: float) -> None:
        self.has_replied, self._unanswered = True, None
        self.heard_at = self.replied_at = now
        self.room, self.prefetch, self.is_early = reply.room, reply.prefetch, reply.is_early
        self.room_by_depth = reply.room_by_depth
        self.deadline = math.inf if reply.time_left is None else now + reply.time_left
        is_port_taken = any(work.rank for work in self._outbox)
        self.rendezvous = None if is_port_taken else reply.rendezvous
        for work in self._outbox:
            self._occupy(self.demand_of(work.attempt.key), 1)

    def take_started(self) -> list[Key]:
        """The tasks that may have started since the last call."""
        current = {slot: key for slot in self._moving if (key := self._current(slot))}
        self._moving = {slot for slot, key in current.items() if key != self._batches[slot][-1]}
        return list(current.values())

    # Its tasks

    def send(self, work: list[Work], demand: Demand) -> None:
        self._outbox += work
        self._occupy(demand, len(work))

    def _occupy(self, demand: Demand, count: int) -> None:
        """Use up its room for these tasks. Any beyond that are prefetched, and count too."""
        demand = demand.on(self.size)
        self.prefetch -= max(0, count - self.room.count(demand))
        for _ in range(min(count, self.size.cores + 1)):
            for room in (self.room, *self.room_by_depth.values()):
                room.take(demand, room.choose_gpus(demand))

    def hold(self, attempts: dict[Key, Attempt], kind: TaskClass | None = None) -> None:
        self.held |= attempts
        self.has_taken = True
        if kind:
            self.kinds |= dict.fromkeys(attempts, kind)
            self.kind_counts[kind] += len(attempts)

    def release(self, key: Key) -> TaskClass | None:
        del self.held[key]
        self.checkpointed.discard(key)
        self.blocked.discard(key)
        self.idle.discard(key)
        if kind := self.kinds.pop(key, None):
            self.kind_counts -= Counter([kind])
        return kind

    def release_plain(self, keys: list[Key]) -> list[Key]:
        """As `release`, for a node that has only plain tasks. Returns those that it held."""
        self.checkpointed.difference_update(keys if self.checkpointed else ())
        if self.blocked:
            self.blocked.difference_update(keys)
            self.idle.difference_update(keys)
        return [key for key in keys if self.held.pop(key, None)]

    def drop(self, key: Key) -> None:
        """Ask it to give the task back, running or not."""
        self._drops.append(key)

    def drop_whole_job_task(self) -> None:
        self._drops += (key for key, kind in self.kinds.items() if kind.demand.whole_job)

    def defer_failure(self, failure: r.Outcome, now: float) -> None:
        self.deferred.append((now, failure))

    def take_deferred(self, before: float) -> list[r.Outcome]:
        taken = [failure for when, failure in self.deferred if when < before]
        del self.deferred[: len(taken)]
        return taken

    def use_rendezvous(self) -> None:
        self.rendezvous = None

    def next_request(self) -> Exchange | Wake | None:
        if self.has_left:
            return None
        dismiss = self._is_dismissed or self.is_dead
        if not self._unanswered:
            self._unanswered = Exchange(self.job, self.index, self._outbox, self._drops, dismiss)
            self._outbox, self._drops, self._is_woken = [], [], False
            return self._unanswered
        has_news = self._outbox or self._drops or dismiss > self._unanswered.dismiss
        if has_news and not self._is_woken:
            self._is_woken = True
            return Wake(self.job, self.index)
        return None

    # Its end

    def dismiss(self) -> None:
        self._is_dismissed = True

    def end(self, now: float) -> None:
        self.ended_at = self.ended_at or now

    def mark_dead(self) -> None:
        """An idle parent has not killed its job, nor outgrown it."""
        self.is_dead, self._outbox = True, []
        self.died_running = [key for key in self.running() if key not in self.idle]
        self.died_saving = sum(key in self.checkpointed for key in self.died_running)


class Nodes:
    """The nodes of all jobs that are not settled."""

    def __init__(self) -> None:
        self.by_job: dict[str, dict[str, Node]] = {}

    def __iter__(self) -> Iterator[Node]:
        return (node for nodes in self.by_job.values() for node in nodes.values())

    def of(self, job: str) -> Mapping[str, Node]:
        return self.by_job.get(job, {})

    def open_job(self, job: str) -> dict[str, Node]:
        return self.by_job.setdefault(job, {})

    def close_job(self, job: str) -> None:
        del self.by_job[job]

    def add(self, job: str, index: str, now: float) -> Node:
        """The node, which may be known already."""
        if index not in (nodes := self.by_job[job]):
            nodes[index] = Node(job, index, now)
        return nodes[index]
