"""A task, and lists and sets of tasks. All are views of the task table, and so always current."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple, overload

import msgspec

from hpcdispatch.journal import records as r
from hpcdispatch.journal.pages import Addition, Ending
from hpcdispatch.journal.records import (
    Attempt,
    Key,
    Outcome,
    Stored,
    SubmissionId,
    Verdict,
)

if TYPE_CHECKING:
    from hpcdispatch.journal.task_table import TaskTable

_LOST = "The file of its result is gone from blobs/. Submit the same work again to redo it."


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
OPEN, DONE = Status.OPEN, Status.DONE
SETTLED = DONE, Status.FAILED, Status.CANCELLED, Status.REPLACED
UNSUCCESSFUL = Status.FAILED, Status.CANCELLED, Status.REPLACED
#: The table keeps a status as its place in this.
STATUSES = tuple(Status)
CODES = {status: code for code, status in enumerate(STATUSES)}


class Facts(NamedTuple):
    """What is known of a task without reading a journal. Most tasks share theirs with many."""

    #: Zeros until a record adds the task.
    submission: SubmissionId = (0, 0)
    round: int = 0
    #: Whether it has no details, and waits for no `after`.
    is_plain: bool = True
    #: Whether attempts have ended without settling it.
    has_history: bool = False
    #: Of its outcome: whether that lists what it read, and its round if it is no success.
    has_reads: bool = False
    failed_round: int = -1
    #: How many rounds have ended in an attempt that failed.
    failures: int = 0
    #: The last round that was cancelled, and the highest `Withdrawn.submissions` for that round.
    cancelled_round: int = -1
    cancelled_at: int = 0
    #: A task that is forgotten is replaced too, and has no outcome.
    is_replaced: bool = False
    is_forgotten: bool = False
    #: A success of this round or an earlier one does not count.
    lost_round: int = -1

    def status(self, has_result: bool) -> Status:
        if self.submission == (0, 0):
            return Status.UNKNOWN
        if self.is_replaced or has_result:
            return Status.REPLACED if self.is_replaced else DONE
        if self.failed_round >= max(self.round, self.cancelled_round):
            return Status.FAILED
        return Status.CANCELLED if self.cancelled_round >= self.round else OPEN


class Task(msgspec.Struct, frozen=True, gc=False):
    """One call and its outcome. What is not among its `facts` may have to be read from disk."""

    table: TaskTable
    #: Its place in the table. Numbers differ from process to process, and keys do not.
    number: int

    @property
    def key(self) -> Key:
        return self.table.index.key(self.number)

    @property
    def status(self) -> Status:
        return STATUSES[self.table.statuses[self.number]]

    @property
    def facts(self) -> Facts:
        table = self.table
        return table.facts[table.fact_ids[self.number]]

    @property
    def submission(self) -> SubmissionId:
        return self.facts.submission

    @property
    def round(self) -> int:
        return self.facts.round

    @property
    def is_replaced(self) -> bool:
        return self.facts.is_replaced

    @property
    def has_result(self) -> bool:
        return bool(self.table.ending_ids[self.number]) and self.facts.failed_round < 0

    @property
    def round_to_run(self) -> int:
        """The round in which to add it so that it is open, unless it has succeeded."""
        facts = self.facts
        return max(facts.round, facts.failed_round + 1, facts.cancelled_round + 1)

    # From the record that added it

    @property
    def addition(self) -> Addition:
        """For a task that has been added."""
        table = self.table
        return table.additions.get(table.addition_ids[self.number])

    @property
    def arguments(self) -> r.Arguments:
        return self.addition[1]

    @property
    def details(self) -> r.Details | None:
        return None if self.facts.is_plain else self.addition[2]

    @property
    def after(self) -> list[Key] | None:
        return None if self.facts.is_plain else self.addition[3].after

    @property
    def label(self) -> str | None:
        return details.label if (details := self.details) else None

    @property
    def dependencies(self) -> list[Key]:
        """The dependencies that the user named, which are part of its key."""
        return [*(self.after or ()), *(details.needs if (details := self.details) else ())]

    # From the records of its attempts

    @property
    def outcome(self) -> Outcome | None:
        """The first success or else the latest round's failure."""
        if id_ := self.table.ending_ids[self.number]:
            return self.table.endings.get(id_)[0]
        if (round_ := self.facts.failed_round) >= 0:
            return Outcome(Attempt(self.key, round_, 0), Verdict.LOST, error=_LOST)
        return None

    @property
    def value(self) -> Stored | None:
        id_ = self.table.ending_ids[self.number]
        return self.table.endings.get(id_)[0].value if id_ else None

    @property
    def reads(self) -> list[Stored] | None:
        return outcome.reads if self.facts.has_reads and (outcome := self.outcome) else None

    @property
    def job(self) -> str | None:
        """The job of its outcome or latest attempt."""
        table = self.table
        id_ = table.ending_ids[self.number] or table.histories.get(self.number, (0,))[-1]
        return table.endings.get(id_)[1].job if id_ else None

    @property
    def host(self) -> str:
        """The host of its outcome."""
        id_ = self.table.ending_ids[self.number]
        return getattr(self.table.endings.get(id_)[1], "host", "") if id_ else ""

    @property
    def history(self) -> list[tuple[str, Outcome]]:
        """The job and outcome of each attempt that ended without settling it."""
        if not (ids := self.table.histories.get(self.number)):
            return []
        return [(record.job, outcome) for outcome, record in self.table.endings.get_all(ids)]

    @property
    def last_attempt(self) -> Outcome | None:
        """Its outcome, unless it has run again since, or else the last of its history."""
        ids = self.table.ending_ids[self.number], *self.table.histories.get(self.number, ())
        id_ = ids[0] if self.has_result else max(ids)
        return self.table.endings.get(id_)[0] if id_ else None

    @property
    def past_attempts(self) -> list[Outcome]:
        """The attempts of this round that ended without settling it."""
        round_ = self.round
        return [outcome for _, outcome in self.history if outcome.attempt.round == round_]

    @property
    def next_attempt(self) -> Attempt:
        return Attempt(self.key, self.round, len(self.past_attempts))


class Tasks(Sequence[Task]):
    """A list of tasks, which takes four bytes for each at most."""

    def __init__(self, table: TaskTable, numbers: Iterable[int] = ()) -> None:
        self.table = table
        self.numbers: Sequence[int] = numbers if type(numbers) is range else array("I", numbers)

    @classmethod
    def of(cls, table: TaskTable, tasks: Iterable[Task]) -> Tasks:
        return cls(table, (task.number for task in tasks))

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> Tasks: ...
    def __getitem__(self, index: int | slice) -> Task | Tasks:
        if isinstance(index, slice):
            return Tasks(self.table, self.numbers[index])
        return Task(self.table, self.numbers[index])

    def __iter__(self) -> Iterator[Task]:
        return map(Task, itertools.repeat(self.table), self.numbers)

    def keys(self) -> list[Key]:
        return self.table.index.keys_of(self.numbers)

    def additions(self) -> list[Addition]:
        return self.table.additions.get_all(map(self.table.addition_ids.__getitem__, self.numbers))

    def endings(self) -> list[Ending]:
        """Of those that have an outcome on record."""
        ids = map(self.table.ending_ids.__getitem__, self.numbers)
        return self.table.endings.get_all(filter(None, ids))

    def runs(self) -> list[range]:
        """Their numbers, as ranges."""
        runs, start, stop = [], 0, 0
        for number in self.numbers:
            if number != stop:
                runs.append(range(start, stop))
                start = number
            stop = number + 1
        return list(filter(None, [*runs, range(start, stop)]))

    def with_status(self, *wanted: Status) -> Tasks:
        statuses, numbers = self.table.statuses, self.numbers
        if type(numbers) is range and numbers.step == 1:
            codes = statuses[numbers.start : numbers.stop].tobytes()
        else:
            codes = bytes(map(statuses.__getitem__, numbers))
        passes = codes.translate(_mask(wanted))
        return Tasks(self.table, itertools.compress(numbers, passes)) if 0 in passes else self

    def submissions(self) -> set[SubmissionId]:
        ids = set(map(self.table.fact_ids.__getitem__, self.numbers))
        return {self.table.facts[id_].submission for id_ in ids}

    def with_facts(self, test: Callable[[Facts], object]) -> Tasks:
        table = self.table
        # The first facts are those of no added task, and must not rule out either shortcut.
        passes = [bool(test(facts)) or not any(facts.submission) for facts in table.facts]
        if all(passes):
            return self
        ids = map(table.fact_ids.__getitem__, self.numbers if any(passes[1:]) else ())
        return Tasks(table, itertools.compress(self.numbers, map(passes.__getitem__, ids)))

    def chunks(self, size: int = 2000) -> Iterator[Tasks]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def groups(self, size: int = 2000) -> Iterator[Tasks]:
        """The same tasks, in short lists of neighbours that have the same status and facts."""
        table = self.table
        for chunk in self.chunks(size):
            for _, same_status in itertools.groupby(chunk.numbers, table.statuses.__getitem__):
                for _, numbers in itertools.groupby(same_status, table.fact_ids.__getitem__):
                    group = Tasks(table, numbers)
                    yield chunk if len(group) == len(chunk) else group


@functools.cache
def _mask(wanted: tuple[Status, ...]) -> bytes:
    return bytes(status in wanted for status in STATUSES).ljust(256, b"\0")


class TaskSet:
    """A set of task numbers, which takes a byte for each task of the table."""

    def __init__(self) -> None:
        self._flags, self._count = bytearray(), 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, number: int) -> bool:
        return number < len(self._flags) and self._flags[number] == 1

    def __iter__(self) -> Iterator[int]:
        return itertools.compress(itertools.count(), self._flags)

    def add(self, number: int) -> bool:
        """Returns whether it is new."""
        if number >= len(self._flags):
            self._flags += bytes(number + 1024 - len(self._flags))
        elif self._flags[number]:
            return False
        self._flags[number] = 1
        self._count += 1
        return True

    def update(self, numbers: Sequence[int]) -> None:
        if type(numbers) is not range or numbers.step != 1:
            for number in numbers:
                self.add(number)
            return
        self._flags += bytes(max(0, numbers.stop - len(self._flags)))
        self._count += self._flags.count(0, numbers.start, numbers.stop)
        self._flags[numbers.start : numbers.stop] = b"\1" * len(numbers)

    def among(self, numbers: Iterable[int]) -> list[int]:
        flags, size = self._flags, len(self._flags)
        return [number for number in numbers if number < size and flags[number]]

    def difference_update(self, numbers: Iterable[int]) -> None:
        flags, removed = self._flags, 0
        for number in self.among(numbers):
            removed += flags[number]
            flags[number] = 0
        self._count -= removed

    def clear(self) -> None:
        self._flags, self._count = bytearray(), 0
