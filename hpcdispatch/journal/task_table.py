"""A run's tasks, and the one table through which everything reads them."""

import itertools
import struct
import sys
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from enum import Enum
from typing import NamedTuple

import msgspec

from hpcdispatch.errors import UsageError, suggest
from hpcdispatch.journal import records as r
from hpcdispatch.journal.log import OFFLOAD_FROM
from hpcdispatch.journal.records import Attempt, Key, Outcome, Stored, SubmissionId, Verdict
from hpcdispatch.journal.stats import Failures


class Status(str, Enum):
    """How a task stands."""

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
    """A task's earlier attempts, and whether it was cancelled or replaced, or lost its result."""

    #: Each attempt that ended without settling it, after its job.
    history: tuple[tuple[str, Outcome], ...] = ()
    cancelled_round: int = -1
    is_replaced: bool = False
    #: A success of this round or an earlier one does not count.
    lost_round: int = -1


NO_HISTORY = Past()
_LOST = "The file of its result is gone from blobs/. Submit the same work again to redo it."


class Origin(msgspec.Struct, frozen=True, eq=False, gc=False):
    """What the tasks that were added together share."""

    submission: SubmissionId
    round: int
    after: list[Key] | None


_NOT_ADDED = Origin((0, 0), 0, None)


class Task(msgspec.Struct, eq=False, gc=False):
    """One call and its outcome. There may be millions, so it is kept small."""

    key: Key
    origin: Origin = _NOT_ADDED
    arguments: r.Arguments | None = None
    status: Status = Status.UNKNOWN
    details: r.Details | None = None
    #: Its outcome. An ordinary success is kept as its times and its value, in a third of the room.
    ending: Outcome | bytes | None = None
    #: The job of its outcome or latest attempt.
    job: str | None = None
    past: Past = NO_HISTORY
    #: Those of its outcome. Tasks that read the same share one list.
    reads: list[Stored] | None = None
    #: The host of its outcome.
    host: str = ""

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
    def has_result(self) -> bool:
        ending = self.ending
        return isinstance(ending, bytes) or bool(ending and ending.verdict is _SUCCESS)

    @property
    def label(self) -> str | None:
        return self.details.label if self.details else None

    @property
    def dependencies(self) -> list[Key]:
        """The dependencies that the user named, which are part of its key."""
        return [*(self.origin.after or ()), *(self.details.needs if self.details else ())]

    @property
    def past_attempts(self) -> list[Outcome]:
        """The attempts of this round that ended without settling it."""
        return [outcome for _, outcome in self.past.history if outcome.attempt.round == self.round]

    @property
    def next_attempt(self) -> Attempt:
        return Attempt(self.key, self.round, len(self.past_attempts) if self.past.history else 0)

    @property
    def round_to_run(self) -> int:
        """The round in which to add it so that it is open, unless it has succeeded."""
        outcome = self.outcome
        failed = outcome.attempt.round if outcome and outcome.verdict is not Verdict.DONE else -1
        return max(self.round, failed + 1, self.past.cancelled_round + 1)

    def derive_status(self) -> Status:
        if self.arguments is None:
            return Status.UNKNOWN
        if self.is_replaced:
            return Status.REPLACED
        if (outcome := self.outcome) and outcome.verdict is Verdict.DONE:
            return Status.DONE
        if outcome and outcome.attempt.round >= max(self.round, self.past.cancelled_round):
            return Status.FAILED
        return Status.CANCELLED if self.past.cancelled_round >= self.round else Status.OPEN


class TaskTable:
    """The tasks by key, in the order of submission, with their counts and their links."""

    def __init__(self, submissions: Mapping[SubmissionId, r.Submission]) -> None:
        self._submissions = submissions
        self._tasks: dict[Key, Task] = {}
        #: The task with this key, or None. It is the dict's own method, for speed.
        self.get = self._tasks.get
        self.counts: Counter[tuple[SubmissionId, Status]] = Counter()
        self.totals: Counter[Status] = Counter()
        self.failures = Failures()
        #: Open tasks that were seen running, and their jobs.
        self.running: dict[Key, str] = {}
        #: For each file, the tasks that list it as an output, in the order of submission.
        self.makers: dict[str, dict[Key, SubmissionId]] = {}
        #: For a task, the older ones that must end before it starts, each with its round.
        self.predecessors: dict[Key, list[tuple[Key, int]]] = {}
        #: For each task, the groups of tasks that depend on it.
        self._dependants: defaultdict[Key, list[list[Key]]] = defaultdict(list)
        #: Tasks that were added, settled or requeued, until someone calls `take_changes`.
        self._changed: list[Task] = []
        self._last_reads: list[Stored] | None = None

    def __getitem__(self, key: Key) -> Task:
        return self._tasks[key]

    def __contains__(self, key: Key) -> bool:
        return key in self._tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def __iter__(self) -> Iterator[Task]:
        return iter(self._tasks.values())

    def of_submissions(self, ids: Container[SubmissionId]) -> list[Task]:
        return [task for task in self._tasks.values() if task.origin.submission in ids]

    def named(self, name: str | None, *, old: bool = False) -> list[Task]:
        """The tasks with this name, or all; with `old`, also the results of replaced code."""
        check_name(name, {each.name for each in self._submissions.values()})
        ids = {id_ for id_, each in self._submissions.items() if name in (None, each.name)}
        return [t for t in self.of_submissions(ids) if not t.is_replaced or (old and t.outcome)]

    def with_dependants(self, keys: Iterable[Key], groups_seen: set[int] | None = None) -> set[Key]:
        """These, and all that need them directly or not, except those that were replaced.

        A caller who replaces what it finds may keep `groups_seen`, to skip those groups next time.
        """
        found = set(keys)
        todo, groups_seen = list(found), set() if groups_seen is None else groups_seen
        while todo:
            for group in self._dependants.get(todo.pop(), ()):
                if id(group) not in groups_seen:
                    groups_seen.add(id(group))
                    new = [k for k in group if k not in found and not self._tasks[k].is_replaced]
                    todo += new
                    found.update(new)
        return found

    def makers_of(self, path: str) -> list[Task]:
        """The tasks that list the file as an output, the newest last."""
        return [self._tasks[key] for key in self.makers.get(path, ())]

    def newest_maker(self, path: str) -> Task | None:
        return self._tasks[next(reversed(self.makers[path]))] if path in self.makers else None

    def is_first_success(self, outcome: Outcome) -> bool:
        """Whether to accept it. A success of any attempt counts, even of a cancelled task."""
        task = self._tasks.get(outcome.attempt.key)
        if (
            task
            and task.ending
            and (task.has_result or outcome.attempt.round <= task.past.lost_round)
        ):
            return False
        return outcome.verdict is _SUCCESS

    def take_changes(self) -> list[Task]:
        changed, self._changed = self._changed, []
        return changed

    # Changes, which only `RunState` makes

    def order(self, keys: list[Key], earlier: list[tuple[Key, int]]) -> None:
        for key in keys:
            known = self.predecessors.get(key)
            self.predecessors[key] = known + earlier if known else earlier

    def cancel(self, key: Key, round_: int) -> None:
        task = self._task(key)
        task.past = task.past._replace(cancelled_round=max(task.past.cancelled_round, round_))
        self._recount(task)

    def replace(self, key: Key) -> None:
        task = self._task(key)
        task.past = task.past._replace(is_replaced=True)
        self._recount(task)

    def lose(self, key: Key, round_: int) -> None:
        task = self._task(key)
        if round_ > task.past.lost_round:
            task.past = task.past._replace(lost_round=round_)
            if not (known := task.outcome) or known.attempt.round <= round_:
                task.ending = Outcome(Attempt(key, round_, 0), Verdict.LOST, error=_LOST)
                task.reads = None
            self._recount(task)

    def mark_running(self, job: str, keys: list[Key]) -> None:
        self.running.update((key, job) for key in keys if self._task(key).status is OPEN)

    def end_job(self, name: str) -> None:
        self.running = {key: job for key, job in self.running.items() if job != name}

    def _task(self, key: Key) -> Task:
        if (task := self._tasks.get(key)) is None:
            task = self._tasks[key] = Task(key)
        return task

    def add(self, record: r.Added) -> None:
        for needed in record.after or ():
            self._dependants[needed].append(record.keys)
        for key, details in zip(record.keys, record.details or (), strict=False):
            if details:
                for path in details.outputs:
                    self._add_maker(path, key, record.submission)
                for needed in (*details.needs, *details.makers):
                    self._dependants[needed].append([key])
        tasks, changed, new = self._tasks, self._changed, 0
        origin = Origin(record.submission, record.round, record.after)
        all_details = record.details or itertools.repeat(None)
        rows = zip(record.keys, record.arguments, all_details, strict=False)
        for key, arguments, details in rows:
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

    def accept(self, job: str, outcomes: list[Outcome], host: str) -> None:
        done, find, host = [], self._tasks.get, sys.intern(host)
        for outcome in outcomes:
            task = find(outcome.attempt.key)
            if task and task.ending and outcome.attempt.round <= task.past.lost_round:
                continue
            if task and task.status is OPEN and outcome.verdict is _SUCCESS:
                task.ending, task.job, task.status, task.host = _compact(outcome), job, DONE, host
                done.append(task)
                if outcome.reads:
                    if outcome.reads != self._last_reads:
                        self._last_reads = outcome.reads
                    task.reads = self._last_reads
            else:
                task = self._task(outcome.attempt.key)
                if (known := task.outcome) is None or _precedence(outcome) > _precedence(known):
                    task.ending, task.job, task.reads = outcome, job, outcome.reads
                    task.host = host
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

    def requeue(self, job: str, outcome: Outcome) -> None:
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
        task.status = task.derive_status()
        if task.status is not Status.UNKNOWN:
            self._count(task.submission, task.status, 1)
            if task.status is Status.FAILED and task.outcome:
                self.failures.add(self._submissions[task.submission].name, task.outcome)
            self._changed.append(task)
        if self.running and task.status is not Status.OPEN:
            self.running.pop(task.key, None)


def _compact(success: Outcome) -> Outcome | bytes:
    value, attempt, seconds = success.value, success.attempt, success.seconds
    if attempt.round or attempt.number or success.output or success.stamp or success.peak_memory:
        return success
    if not (type(value) is bytes and success.started and seconds):
        return success
    if len(value) > OFFLOAD_FROM or seconds > 4:
        return success
    return _TIMES.pack(success.started, int(seconds * 1e9)) + value


def _precedence(outcome: Outcome) -> float:
    """An outcome's order: it replaces only a lower one, and a success is final."""
    return float("inf") if outcome.verdict is Verdict.DONE else outcome.attempt.round


def check_name(name: str | None, known: set[str]) -> None:
    if name is not None and name not in known:
        raise UsageError(f"The run has no tasks named {name!r}. {suggest(name, known)}")
