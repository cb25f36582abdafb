"""The state of a run: what its records add up to. No I/O happens here.

Journals of different writers have no common order, so each rule below gives the same state
whichever of two such records comes first.
"""

from __future__ import annotations

import itertools
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import msgspec

from hpcdispatch.journal.log import SHED_FROM
from hpcdispatch.journal.records import (
    Accepted,
    Added,
    Arguments,
    Asked,
    Attempt,
    Brake,
    ClientRecord,
    Closed,
    Departed,
    Details,
    Feeding,
    Job,
    JobState,
    Kept,
    Key,
    ManagerRecord,
    Notice,
    Opened,
    Ordered,
    Outcome,
    Pool,
    Replaced,
    Running,
    Scaled,
    SetBack,
    Stopped,
    Stored,
    Submission,
    SubmissionId,
    Verdict,
    Withdrawn,
)
from hpcdispatch.journal.stats import Failures, Throughput
from hpcdispatch.options import restored
from hpcdispatch.processes import ProcessId
from hpcdispatch.settings import RunSettings


class Status(str, Enum):
    #: Not settled, whether it waits or runs.
    OPEN = "waiting"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REPLACED = "replaced"
    #: Outcomes were read, but not yet the record that adds the task.
    UNKNOWN = "unknown"


# Looking a member up on its enum costs as much as all else that is done for a short task.
OPEN, DONE, _SUCCESS = Status.OPEN, Status.DONE, Verdict.DONE
#: When a task began, and for how many nanoseconds it ran.
_TIMES = struct.Struct("=dI")


class Past(NamedTuple):
    """What has befallen a task."""

    #: Each attempt that ended without settling it, after its job.
    history: tuple[tuple[str, Outcome], ...] = ()
    cancelled_round: int = -1
    is_replaced: bool = False


UNEVENTFUL = Past()


class Origin(msgspec.Struct, frozen=True, eq=False, gc=False):
    """What the tasks that were added together share."""

    submission: SubmissionId
    round: int
    after: list[Key] | None


_NOT_ADDED = Origin((0, 0), 0, None)


class Task(msgspec.Struct, eq=False, gc=False):
    """There may be millions, so it is kept small."""

    key: Key
    origin: Origin = _NOT_ADDED
    arguments: Arguments | None = None
    status: Status = Status.UNKNOWN
    details: Details | None = None
    #: Its outcome. An ordinary success is kept as its times and its value, in a third of the room.
    ending: Outcome | bytes | None = None
    #: The job of its outcome or latest attempt.
    job: str | None = None
    past: Past = UNEVENTFUL
    #: Those of its outcome. Tasks that read the same share one list.
    reads: list[Stored] | None = None

    @property
    def submission(self) -> SubmissionId:
        return self.origin.submission

    @property
    def round(self) -> int:
        return self.origin.round

    @property
    def is_replaced(self) -> bool:
        return self.past.is_replaced

    @property
    def outcome(self) -> Outcome | None:
        """The first success or else the latest round's failure."""
        if not isinstance(ending := self.ending, bytes):
            return ending
        started, nanoseconds = _TIMES.unpack_from(ending)
        return Outcome(Attempt(self.key, 0, 0), _SUCCESS, self.value, started, nanoseconds / 1e9)

    @property
    def value(self) -> Stored | None:
        if isinstance(ending := self.ending, bytes):
            return ending[_TIMES.size :]
        return ending.value if ending else None

    @property
    def label(self) -> str | None:
        return self.details.label if self.details else None

    @property
    def dependencies(self) -> list[Key]:
        """Those that the user named, which are part of its key."""
        return [*(self.origin.after or ()), *(self.details.needs if self.details else ())]

    @property
    def setbacks(self) -> list[Outcome]:
        """The attempts of this round that ended without settling it."""
        return [outcome for _, outcome in self.past.history if outcome.attempt.round == self.round]

    @property
    def next_attempt(self) -> Attempt:
        return Attempt(self.key, self.round, len(self.setbacks) if self.past.history else 0)

    @property
    def round_to_run(self) -> int:
        """The round in which to add it so that it is open, unless it has succeeded."""
        outcome = self.outcome
        failed = outcome.attempt.round if outcome and outcome.verdict is not Verdict.DONE else -1
        return max(self.round, failed + 1, self.past.cancelled_round + 1)

    def judge(self) -> Status:
        if self.arguments is None:
            return Status.UNKNOWN
        if self.is_replaced:
            return Status.REPLACED
        if (outcome := self.outcome) and outcome.verdict is Verdict.DONE:
            return Status.DONE
        if outcome and outcome.attempt.round >= max(self.round, self.past.cancelled_round):
            return Status.FAILED
        return Status.CANCELLED if self.past.cancelled_round >= self.round else Status.OPEN


@dataclass
class Client:
    process: ProcessId | None = None
    closed: bool = False
    departed: bool = False
    #: For each name, how many of its maps have not reached the end of their input.
    feeding: Counter[str] = field(default_factory=Counter)


class RunState:
    def __init__(self) -> None:
        self.clients: defaultdict[int, Client] = defaultdict(Client)
        self.submissions: dict[SubmissionId, Submission] = {}
        #: The submissions of each function.
        self.lineages: defaultdict[bytes, list[Submission]] = defaultdict(list)
        self.tasks: dict[Key, Task] = {}
        self.counts: Counter[tuple[SubmissionId, Status]] = Counter()
        self.totals: Counter[Status] = Counter()
        #: Tasks that were added, settled or set back, until someone calls `take_changes`.
        self._changed: list[Task] = []
        #: Open tasks that were seen running, and their jobs.
        self.running: dict[Key, str] = {}
        #: For each file, the tasks that list it as an output, in the order of submission.
        self.makers: dict[str, dict[Key, SubmissionId]] = {}
        #: For a task, the older ones that must end before it starts, each with its round.
        self.predecessors: dict[Key, list[tuple[Key, int]]] = {}
        self.failures = Failures()
        self.throughput = Throughput()
        self.kept: set[tuple[bytes, bytes]] = set()
        self.withdrawals: list[Withdrawn] = []
        #: How often the whole run has been cancelled.
        self.cancels = 0
        self.jobs: dict[str, Job] = {}
        self.pools: dict[str, Pool] = {}
        self.notices: list[Notice] = []
        self.asks = 0
        self.asked: Asked | None = None
        self._asker = 0
        self.scaled: Scaled | None = None
        self._cluster_owner: Client | None = None
        self._brakes: dict[str, Brake] = {}
        #: For each task, groups of tasks that have been added with a need of it.
        self._dependants: defaultdict[Key, list[list[Key]]] = defaultdict(list)
        self._stopped: Stopped | None = None
        self._last_reads: list[Stored] | None = None
        #: Tasks whose submission is damaged, or has not shown yet.
        self._orphans: defaultdict[SubmissionId, list[Added]] = defaultdict(list)

    @property
    def settings(self) -> RunSettings:
        return restored(RunSettings, self.asked.settings if self.asked else {})

    @property
    def stopped(self) -> Stopped | None:
        return self._stopped if self._stopped and self._stopped.asks >= self.asks else None

    def brake(self, pool: str) -> Brake:
        brake = self._brakes.get(pool)
        return brake if brake and brake.asks >= self.asks else Brake(self.asks, pool)

    def with_dependants(self, keys: Iterable[Key], groups_seen: set[int] | None = None) -> set[Key]:
        """These, and all that need them directly or not, short of those that were replaced.

        A caller who replaces what it finds may keep `groups_seen`, to be spared a second look.
        """
        found = set(keys)
        todo, groups_seen = list(found), set() if groups_seen is None else groups_seen
        while todo:
            for group in self._dependants.get(todo.pop(), ()):
                if id(group) not in groups_seen:
                    groups_seen.add(id(group))
                    new = [k for k in group if k not in found and not self.tasks[k].is_replaced]
                    todo += new
                    found.update(new)
        return found

    def makers_of(self, path: str) -> list[Task]:
        """The tasks that list the file as an output, the newest last."""
        return [self.tasks[key] for key in self.makers.get(path, ())]

    def newest_maker(self, path: str) -> Task | None:
        return self.tasks[next(reversed(self.makers[path]))] if path in self.makers else None

    def standing_withdrawals(self) -> list[Withdrawn]:
        """The cancels since which nothing has been submitted."""
        return [each for each in self.withdrawals if each.submissions >= len(self.submissions)]

    def recently_cancelled(self) -> set[Task]:
        withdrawn = (
            self.tasks[key] for each in self.standing_withdrawals() for key, _ in each.tasks
        )
        return {task for task in withdrawn if task.status is Status.CANCELLED}

    @property
    def has_work(self) -> bool:
        has_demand = self.totals[Status.OPEN] or self.serves_cluster
        return bool(has_demand and self.asked and not self.stopped)

    @property
    def serves_cluster(self) -> bool:
        return bool(self._cluster_owner and not self._cluster_owner.closed)

    @property
    def may_get_work(self) -> bool:
        """Whether a client might yet add tasks, for which jobs and manager should stay a while."""
        is_cancelled = self.cancels and any(each.everything for each in self.standing_withdrawals())
        is_open = any(not client.closed for client in self.clients.values())
        return is_open and not (self.stopped or is_cancelled)

    def live_jobs(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.state is not JobState.ENDED]

    def tasks_named(self, name: str | None, *, old: bool = False) -> list[Task]:
        """Those with this name, or all; with `old`, also the results of replaced code."""
        wanted = {id_ for id_, each in self.submissions.items() if name in (None, each.name)}
        return [
            task
            for task in self.tasks.values()
            if task.submission in wanted and (not task.is_replaced or (old and task.outcome))
        ]

    def unread_inputs(self) -> dict[str, int]:
        """Each name whose latest map has not read all its input, and that map's client."""
        latest = {
            name: number
            for number, client in sorted(self.clients.items())
            for name in client.feeding
        }
        return {name: n for name, n in latest.items() if self.clients[n].feeding[name] > 0}

    def is_first_success(self, outcome: Outcome) -> bool:
        """A success counts whichever attempt made it, even one of a task that was cancelled."""
        task = self.tasks.get(outcome.attempt.key)
        earlier = task and task.ending and task.outcome
        return outcome.verdict is _SUCCESS and not (earlier and earlier.verdict is _SUCCESS)

    def take_changes(self) -> list[Task]:
        changed, self._changed = self._changed, []
        return changed

    def apply_client(self, number: int, record: ClientRecord) -> None:
        client = self.clients[number]
        match record:
            case Added():
                self._add(record)
            case Opened(process):
                client.process = process
            case Asked(pools=pools):
                self.asks += 1
                self.pools.update((pool.id, pool) for pool in pools)
                if number >= self._asker:
                    self.asked, self._asker = record, number
            case Submission(lineage=lineage):
                self.submissions[record.id] = record
                self.lineages[lineage].append(record)
                for orphan in self._orphans.pop(record.id, []):
                    self._add(orphan)
            case Ordered(keys, earlier):
                for key in keys:
                    known = self.predecessors.get(key)
                    self.predecessors[key] = known + earlier if known else earlier
            case Withdrawn(tasks):
                self.withdrawals.append(record)
                self.cancels += record.everything
                self._cluster_owner = None
                for key, round_ in tasks:
                    task = self._task(key)
                    latest = max(task.past.cancelled_round, round_)
                    task.past = task.past._replace(cancelled_round=latest)
                    self._recount(task)
            case Kept(old, new):
                self.kept.add((old, new))
            case Replaced(keys):
                for task in map(self._task, keys):
                    task.past = task.past._replace(is_replaced=True)
                    self._recount(task)
            case Feeding(name, finished):
                client.feeding[name] += -1 if finished else 1
            case Scaled():
                if self._cluster_owner and self._cluster_owner is not client:
                    self._cluster_owner.closed = True  # It had stopped, or none could follow it.
                self.scaled, self._cluster_owner = record, client
            case Closed():
                client.closed = True
            case Departed():
                client.closed = client.departed = True
            case Job(name=name):
                self.jobs.setdefault(name, record)
            case Stopped():
                self.apply_manager(record)

    def apply_manager(self, record: ManagerRecord) -> None:
        match record:
            case Accepted(job, outcomes):
                self._accept(job, outcomes)
                self.throughput.add(outcomes)
            case SetBack(job, outcomes):
                for outcome in outcomes:
                    self._set_back(job, outcome)
            case Running(job, keys):
                self.running.update((k, job) for k in keys if self._task(k).status is Status.OPEN)
            case Job(name=name):
                if not (name in self.jobs and self.jobs[name].settled > record.settled):
                    self.jobs[name] = record
                if record.state is JobState.ENDED:
                    self.running = {k: job for k, job in self.running.items() if job != name}
            case Brake(pool=pool):
                self._brakes[pool] = record
            case Stopped(asks=asks):
                if not self._stopped or asks > self._stopped.asks:
                    self._stopped = record
            case Notice():
                self.notices.append(record)

    def _task(self, key: Key) -> Task:
        if (task := self.tasks.get(key)) is None:
            task = self.tasks[key] = Task(key)
        return task

    def _add(self, record: Added) -> None:
        if record.submission not in self.submissions:
            self._orphans[record.submission].append(record)
            return
        for needed in record.after or ():
            self._dependants[needed].append(record.keys)
        for key, details in zip(record.keys, record.details or (), strict=False):
            if details:
                for path in details.outputs:
                    self._add_maker(path, key, record.submission)
                for needed in (*details.needs, *details.makers):
                    self._dependants[needed].append([key])
        tasks, changed, new = self.tasks, self._changed, 0
        origin = Origin(record.submission, record.round, record.after)
        all_details = record.details or itertools.repeat(None)
        for key, arguments, details in zip(
            record.keys, record.arguments, all_details, strict=False
        ):
            if key not in tasks:
                task = tasks[key] = Task(key, origin, arguments, OPEN, details)
                changed.append(task)
                new += 1
            elif (origin.round, origin.submission) > ((task := tasks[key]).round, task.submission):
                if task.arguments is None:
                    tasks[key] = tasks.pop(key)  # Only now has it a place in the order.
                task.arguments, task.details = arguments, details
                self._recount(task, origin)
        self._count(origin.submission, OPEN, new)

    def _add_maker(self, path: str, key: Key, submission: SubmissionId) -> None:
        makers = self.makers.setdefault(path, {})
        newest = next(reversed(makers.values()), submission)
        makers[key] = max(submission, makers.pop(key, submission))
        if makers[key] < newest:  # Another client's journal was read first.
            self.makers[path] = dict(sorted(makers.items(), key=lambda item: item[1]))

    def _accept(self, job: str, outcomes: list[Outcome]) -> None:
        done, find = [], self.tasks.get
        for outcome in outcomes:
            task = find(outcome.attempt.key)
            if task and task.status is OPEN and outcome.verdict is _SUCCESS:
                task.ending, task.job, task.status = _compact(outcome), job, DONE
                done.append(task)
                if outcome.reads:
                    if outcome.reads != self._last_reads:
                        self._last_reads = outcome.reads
                    task.reads = self._last_reads
            else:
                task = self._task(outcome.attempt.key)
                if (known := task.outcome) is None or _rank(outcome) > _rank(known):
                    task.ending, task.job, task.reads = outcome, job, outcome.reads
                    self._recount(task)
        for submission, count in Counter([task.origin.submission for task in done]).items():
            self._count(submission, OPEN, -count)
            self._count(submission, DONE, count)
        for key in self.running.keys() & [task.key for task in done] if self.running else ():
            del self.running[key]
        self._changed += done

    def _count(self, submission: SubmissionId, status: Status, change: int) -> None:
        self.counts[submission, status] += change
        self.totals[status] += change

    def _set_back(self, job: str, outcome: Outcome) -> None:
        task = self._task(outcome.attempt.key)
        if all(known.attempt != outcome.attempt for _, known in task.past.history):
            task.past = task.past._replace(history=(*task.past.history, (job, outcome)))
            task.job = task.job if task.outcome else job
            self.running.pop(task.key, None)
            self._changed.append(task)

    def _recount(self, task: Task, origin: Origin | None = None) -> None:
        if task.status is not Status.UNKNOWN:
            self._count(task.submission, task.status, -1)
            if task.status is Status.FAILED:
                self.failures.remove(task.key)
        task.origin = origin or task.origin
        task.status = task.judge()
        if task.status is not Status.UNKNOWN:
            self._count(task.submission, task.status, 1)
            if task.status is Status.FAILED and task.outcome:
                self.failures.add(self.submissions[task.submission].name, task.outcome)
            self._changed.append(task)
        if self.running and task.status is not Status.OPEN:
            self.running.pop(task.key, None)


def _compact(success: Outcome) -> Outcome | bytes:
    value, attempt, seconds = success.value, success.attempt, success.seconds
    if attempt.round or attempt.number or success.output or success.stamp or success.peak_memory:
        return success
    if not (type(value) is bytes and success.started and seconds):
        return success
    if len(value) > SHED_FROM or seconds > 4:
        return success
    return _TIMES.pack(success.started, int(seconds * 1e9)) + value


def _rank(outcome: Outcome) -> float:
    """An outcome replaces only a lower one: a success stands for good."""
    return float("inf") if outcome.verdict is Verdict.DONE else outcome.attempt.round
