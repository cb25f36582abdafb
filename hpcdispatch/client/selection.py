"""The one way to choose tasks: by name, by status, and by id or parameters."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.conditions import (
    Alternatives,
    check_kinds,
    columns_in,
    equal_to,
    passing,
    read_conditions,
)
from hpcdispatch.client.views.entries import in_blocks
from hpcdispatch.client.views.named_columns import NamedColumns
from hpcdispatch.errors import UsageError, UsageTypeError
from hpcdispatch.journal.summary import STATUS_WORDS
from hpcdispatch.journal.task import DONE, OPEN, Status, Task, Tasks, TaskSet
from hpcdispatch.options import checked, list_of, one_of, optional
from hpcdispatch.tasks.values import Promise, promised_by, run_of

OneChoice = str | Promise | Mapping[str, Any]
TaskChoice = OneChoice | Iterable[OneChoice] | None
StatusChoice = str | Iterable[str] | None
#: With fewer digits, a row's number would pass for the start of some id.
_ID = re.compile("[0-9a-f]{6,32}")
#: From so many digits on, an id comes before any `key=` that looks like one.
_SURE_ID = 10


class Selection:
    """A task is chosen if it has the name, any of the statuses, and matches any item of `task`.

    So an empty list chooses nothing.
    """

    def __init__(
        self,
        name: str | None = None,
        status: StatusChoice = None,
        task: TaskChoice = None,
        failed: bool = False,
    ) -> None:
        if not isinstance(name, str | None):
            raise UsageTypeError(f"name={name!r:.60} must be text. Give a future as task=.")
        self.name = name
        self.statuses = checked("status", optional(list_of(one_of(*STATUS_WORDS))), status)
        if failed:
            self.statuses = [*(self.statuses or ()), "failed"]
        is_one = isinstance(task, str | Promise | Mapping) or not isinstance(task, Iterable)
        self._items: list[Any] | None = None if task is None else [task] if is_one else [*task]  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        """For the run's own machine, where a future is no more than its keys."""
        items = self._items and [
            Promise(promised_by(each), {}, run_of(each)) if isinstance(each, Promise) else each
            for each in self._items
        ]
        return {**vars(self), "_items": items}

    @property
    def is_narrow(self) -> bool:
        """Whether it picks among the tasks of a name."""
        return self.statuses is not None or self._items is not None

    def __bool__(self) -> bool:
        return self.name is not None or self.is_narrow

    def tasks(self, connection: Connection, *, old: bool = False) -> Tasks:
        """In the order of submission. With `old`, also the results that were replaced."""
        tasks = connection.state.table.named(
            self.name, old=old or "replaced" in (self.statuses or ())
        )
        if self._items is not None:
            chosen = TaskSet()
            for item in self._items:
                chosen.update(_matching(connection, tasks, item))
            tasks = Tasks(tasks.table, chosen)
        return tasks if self.statuses is None else _with_statuses(tasks, self.statuses, old)

    def one(self, connection: Connection) -> Task:
        if len(tasks := self.tasks(connection)) != 1:
            raise UsageError(
                f"That matches {len(tasks):,} tasks, but one is needed. Give its id, which "
                f"`hpcdispatch results {connection} --columns +task` shows, or more parameters."
            )
        return tasks[0]


def _with_statuses(tasks: Tasks, words: list[str], old: bool) -> Tasks:
    table, chosen = tasks.table, TaskSet()
    running = {*table.with_keys(table.running).numbers}
    for word in words:
        if word in ("running", "waiting"):
            is_wanted = word == "running"
            chosen.update(
                [n for n in tasks.with_status(OPEN).numbers if (n in running) == is_wanted]
            )
        else:
            chosen.update(tasks.with_status(Status(word)).numbers)
        if old and word in ("done", "failed"):  # As their rows say.
            replaced = tasks.with_status(Status.REPLACED)
            chosen.update([t.number for t in replaced if t.has_result == (word == DONE.value)])
    return Tasks(table, chosen)


def _matching(connection: Connection, tasks: Tasks, item: object) -> list[int]:
    if isinstance(item, Promise):
        if run_of(item) != connection.location.id:
            raise UsageError(f"{item!r} is not of the run {connection}. Give one of its own.")
        keys = promised_by(item)
        return _among(tasks, tasks.table.index.find_all(keys if isinstance(keys, list) else [keys]))
    if isinstance(item, Mapping) and item:
        found = _with_params(connection, tasks, equal_to(item))
    elif isinstance(item, str) and item:
        found = next(filter(None, _readings(connection, tasks, item)), [])
    else:
        raise UsageTypeError(
            f"task={item!r:.60} must be an id, parameters like 'T=2.2,L=16' or a dict of them, a "
            "future, or a list of such."
        )
    if not found:
        raise UsageError(
            f"No task matches {item!r}. Give six or more digits of an id, a future's key, a name, "
            "or parameters as `results` shows them, like T=2.2,L=16."
        )
    return found


def _among(tasks: Tasks, numbers: Iterable[int]) -> list[int]:
    if type(tasks.numbers) is range:
        return [number for number in numbers if number in tasks.numbers]
    wanted = set(numbers)
    return list(filter(wanted.__contains__, tasks.numbers)) if wanted else []


def _readings(connection: Connection, tasks: Tasks, wanted: str) -> Iterator[list[int]]:
    """What the text may mean, the likeliest first."""
    submissions = connection.state.submissions
    if len(wanted) >= _SURE_ID:
        yield _with_id(tasks, wanted)
    if any(not facts.is_plain for facts in tasks.table.facts):
        detailed = tasks.with_facts(lambda facts: not facts.is_plain)
        yield [t.number for t in detailed if (d := t.details) and wanted in (d.label, d.node)]
    if named := {id_ for id_, each in submissions.items() if each.name == wanted}:
        yield [*tasks.with_facts(lambda facts: facts.submission in named).numbers]
    yield _with_id(tasks, wanted)
    name, is_pair, value = wanted.partition("=")
    alternatives = read_conditions(wanted)
    if is_pair and (name == "command" or not alternatives):  # A value may hold any sign.
        yield _with_params(connection, tasks, equal_to({name: value}))
    if alternatives:
        yield _with_params(connection, tasks, alternatives)


def _with_id(tasks: Tasks, digits: str) -> list[int]:
    found = _among(tasks, tasks.table.index.starting_with(digits)) if _ID.fullmatch(digits) else []
    if len(found) > 1:
        raise UsageError(f"The ids of {len(found)} tasks begin with {digits}. Give more digits.")
    return found


def _with_params(connection: Connection, tasks: Tasks, alternatives: Alternatives) -> list[int]:
    connection.location.check_private()
    columns, names = NamedColumns(connection, tasks), [*dict.fromkeys(columns_in(alternatives))]
    columns.check_parameters(names)
    found: list[int] = []
    for entries in in_blocks(tasks, connection.mutex):
        passes = passing(alternatives, columns.raw_cells(entries, names), len(entries.tasks))
        found += itertools.compress(entries.tasks.numbers, passes)
    check_kinds(alternatives)
    return found
