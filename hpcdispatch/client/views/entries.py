"""What the journals hold of some tasks, before any of it is unpickled."""

import tempfile
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from os import pread
from typing import Any

import msgspec

from hpcdispatch.journal import records as r
from hpcdispatch.journal.pages import Addition, Ending
from hpcdispatch.journal.task import DONE, Status, Task, Tasks

_BLOCK_ROWS, _SPILLED_FROM = 250, 2000
_UNENDED = Status.OPEN, Status.CANCELLED


def status_of(task: Task) -> str:
    """The status that a row shows. A replaced task has the one that it had before."""
    if task.is_replaced and (task.has_result or task.facts.failed_round >= 0):
        return "done" if task.has_result else "failed"
    is_running = task.status is Status.OPEN and task.key in task.table.running
    return "running" if is_running else task.status.value


class Entries:
    """Each list has an item for each task, and is read when it is first asked for."""

    def __init__(self, tasks: Tasks, lock: AbstractContextManager[Any]) -> None:
        self.tasks, self._lock = tasks, lock
        self._is_all_done = len(tasks.with_status(DONE)) == len(tasks)

    @cached_property
    def additions(self) -> list[Addition]:
        with self._lock:
            return self.tasks.additions()

    @cached_property
    def statuses(self) -> list[str]:
        return ["done"] * len(self.tasks) if self._is_all_done else [*map(status_of, self.tasks)]

    @cached_property
    def endings(self) -> list[Ending | None]:
        with self._lock:
            return [*self.tasks.endings()] if self._is_all_done else [*map(_ending_of, self.tasks)]

    @cached_property
    def outcomes(self) -> list[r.Outcome | None]:
        return [each and each[0] for each in self.endings]

    @property
    def values(self) -> list[r.Stored | None]:
        """The results of those that are done."""
        both = zip(self.outcomes, self.statuses, strict=True)
        return [each.value if each and status == "done" else None for each, status in both]

    def singly(self) -> Iterator["Entries"]:
        for place in range(len(self.tasks)):
            one = Entries(self.tasks[place : place + 1], self._lock)
            one.additions, one.endings = [self.additions[place]], [self.endings[place]]
            yield one

    def may_be_large(self, gangs: set[r.SubmissionId]) -> bool:
        """Whether any may have a value in a file of its own. All other values are under 64 kB."""
        tasks, table = self.tasks, self.tasks.table
        if table.argument_files and any(type(each[1]) is tuple for each in self.additions):
            return True
        if gangs and gangs & tasks.submissions():
            return True
        return not table.result_files.keys().isdisjoint(tasks.numbers)


def in_blocks(
    tasks: Tasks, lock: AbstractContextManager[Any], *, is_in_order: bool = True
) -> Iterator[Entries]:
    """The entries of the tasks, so few at a time that their values take some megabytes at most."""
    blocks = (Entries(chunk, lock) for chunk in tasks.chunks(_BLOCK_ROWS))
    is_spilled = not is_in_order and len(tasks) > _SPILLED_FROM
    gangs = tasks.table.gangs()
    for entries in _spilled(tasks, lock) if is_spilled else blocks:
        yield from entries.singly() if entries.may_be_large(gangs) else [entries]


def _ending_of(task: Task) -> Ending | None:
    if task.status in _UNENDED or not (outcome := task.outcome):
        return None
    return outcome, r.Accepted(task.job or "", [], task.host)


class _Spilled(msgspec.Struct, array_like=True, gc=False):
    submission: r.SubmissionId
    arguments: r.Arguments
    details: r.Details | None
    ending: tuple[r.Outcome, str, str] | None


def _spilled(tasks: Tasks, lock: AbstractContextManager[Any]) -> Iterator[Entries]:
    """The entries of many tasks that are in no order.

    A journal is read by pages, of which each task would need another. So the entries are first
    copied, in the journals' order, to a temporary file from which they can be read singly.
    """
    table, encode = tasks.table, msgspec.msgpack.Encoder().encode
    decode = msgspec.msgpack.Decoder(_Spilled).decode
    offsets, lengths = (array(kind, [0]) * len(table.statuses) for kind in "QI")
    with tempfile.TemporaryFile() as file:
        end = 0
        for chunk in Tasks(table, sorted(tasks.numbers)).chunks(_BLOCK_ROWS):
            entries, parts = Entries(chunk, lock), []
            for number, (_, arguments, details, added), ending in zip(
                chunk.numbers, entries.additions, entries.endings, strict=True
            ):
                place = ending and (ending[0], ending[1].job, getattr(ending[1], "host", ""))
                parts.append(data := encode(_Spilled(added.submission, arguments, details, place)))
                offsets[number], lengths[number], end = end, len(data), end + len(data)
            file.write(b"".join(parts))
        file.flush()
        for chunk in tasks.chunks(_BLOCK_ROWS):
            some = [decode(pread(file.fileno(), lengths[n], offsets[n])) for n in chunk.numbers]
            entries = Entries(chunk, lock)
            entries.additions = [
                (b"", each.arguments, each.details, r.Added(each.submission, 0, [], []))
                for each in some
            ]
            entries.endings = [
                each.ending and (each.ending[0], r.Accepted(each.ending[1], [], each.ending[2]))
                for each in some
            ]
            yield entries
