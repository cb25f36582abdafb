"""Columns that the user names. Only what they need is read."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views import provenance
from hpcdispatch.client.views.columns import OUTCOME_COLUMNS, ByColumn, Row
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.entries import Entries, in_blocks
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.errors import UsageError, suggest
from hpcdispatch.journal.records import Blob, Outcome
from hpcdispatch.journal.task import DONE, Task, Tasks
from hpcdispatch.tasks.outline import MISSING, Outline, member_at, members_of, splits

#: So many tasks are looked at to tell what a name stands for, and whether ours is taken.
_MAX_SAMPLES, _MAX_SEARCHED = 100, 4000
_OF_THE_OUTCOME = {*OUTCOME_COLUMNS[1:], "replaced"}


class _Source(Enum):
    PARAMETER = auto()
    RESULT = auto()
    #: A name that no sample has: a parameter or, failing that, a member of the result.
    EITHER = auto()
    OWN = auto()


class _Column(NamedTuple):
    source: _Source
    #: With dots. For the whole result it is empty.
    path: str


class NamedColumns:
    """Makes any column of these tasks' rows, by its name."""

    def __init__(self, connection: Connection, tasks: Tasks) -> None:
        self._connection, self._tasks, self._outcomes = connection, tasks, Outcomes(connection)
        self._provenance = provenance.Provenance(connection, self._outcomes)
        self._traits = {
            id_: {"task_name": each.name, **each.traits}
            for id_, each in connection.state.submissions.items()
        }
        self._columns: dict[str, _Column] = {}
        self._has_warned = False

    # What a name stands for

    @cached_property
    def _samples(self) -> Entries:
        """A task of each submission, and a finished one."""
        tasks, ids = self._tasks, self._tasks.table.fact_ids
        numbers = [
            number
            for some in (tasks.with_status(DONE).numbers[::-1], tasks.numbers[::-1])
            for number in dict(zip(map(ids.__getitem__, some), some, strict=True)).values()
        ]
        step = len(numbers) // _MAX_SAMPLES + 1
        return self._outcomes.entries(Tasks(tasks.table, sorted({*numbers[::step]})))

    @cached_property
    def param_names(self) -> set[str]:
        return {name for row in self._params(self._samples, []) for name in row}

    @cached_property
    def _field_names(self) -> set[str]:
        return self._fields_in(self._samples)

    def _fields_in(self, entries: Entries, mentioning: bytes = b"") -> set[str]:
        names = set[str]()
        for task, outcome, value in zip(
            entries.tasks, entries.outcomes, entries.values, strict=True
        ):
            is_small = value and task.number not in task.table.result_files
            with suppress(Exception):
                if outline := self._outline(outcome):
                    names.update(outline.names)
                elif is_small and mentioning in bytes(self._connection.blobs.fetch(value or b"")):
                    names.update(members_of(self._outcomes.load_result(task, outcome)))
        return names

    def _is_users(self, name: str) -> bool:
        """For the name of one of our columns, which even a rare field keeps from us."""
        if name in self.param_names or name in self._field_names:
            return True
        done, half = self._tasks.with_status(DONE), _MAX_SEARCHED // 2
        ends = [done] if len(done) <= _MAX_SEARCHED else [done[:half], done[-half:]]
        blocks = (each for some in ends for each in in_blocks(some, self._connection.mutex))
        if is_found := any(name in self._fields_in(each, name.encode()) for each in blocks):
            self._field_names.add(name)
        return is_found

    def as_added(self, name: str) -> str | None:
        """The name under which a column follows the usual ones, or None if it is among those."""
        if name in provenance.COLUMNS:
            return f"task_{name}" if self._is_users(name) else name
        source, path = self._resolve(name)
        is_usual = name in _OF_THE_OUTCOME or (source is not _Source.OWN and "." not in path)
        is_trait = any(name in traits for traits in self._traits.values())
        return None if is_usual and not is_trait and name != "replaced" else name

    def _resolve(self, name: str) -> _Column:
        def has(names: Iterable[str], path: str) -> bool:
            return any(first in names for first, _ in splits(path))

        prefix, _, rest = name.partition("_")
        if name in _OF_THE_OUTCOME:
            return _Column(_Source.OWN, name)
        if has(["result"], name):
            return _Column(_Source.RESULT, name.partition(".")[2])
        if has(self.param_names, name):
            return _Column(_Source.PARAMETER, name)
        first = name.partition(".")[0]
        if has(self._field_names, name) or (first in provenance.COLUMNS and self._is_users(first)):
            return _Column(_Source.RESULT, name)
        if has(provenance.COLUMNS, own := rest if prefix == "task" and rest else name):
            return _Column(_Source.OWN, own)
        if prefix in ("param", "result") and rest:
            return _Column(_Source.PARAMETER if prefix == "param" else _Source.RESULT, rest)
        return _Column(_Source.EITHER, name)

    def check(self, names: Iterable[str]) -> None:
        """Refuse a name that no row has, once there are results to tell by."""
        for name in names:
            source, path = self._columns[name] = self._resolve(name)
            if source is _Source.OWN or not path or self._has_cell(name):
                continue
            if source is _Source.PARAMETER or self._tasks.with_status(DONE):
                known = {*self.param_names, *self._field_names, *OUTCOME_COLUMNS}
                raise UsageError(
                    f"No row has a column {name!r}. {suggest(name, {*known, *provenance.COLUMNS})}"
                )

    def _has_cell(self, name: str) -> bool:
        every = in_blocks(self._tasks, self._connection.mutex)
        return any(
            any(cell is not MISSING for cell in self.raw_cells(entries, [name])[name])
            for entries in itertools.chain(self._samples.singly(), every)
        )

    def check_parameters(self, names: Iterable[str]) -> None:
        for name in names:
            self._columns[name] = _Column(_Source.PARAMETER, name)
            if self._tasks and not self._has_cell(name):
                raise UsageError(
                    f"No task has a parameter {name!r}. {suggest(name, self.param_names)}"
                )

    # Cells

    def cells(self, entries: Entries, names: list[str]) -> ByColumn:
        """For names that have been checked. A missing cell is None."""
        return {
            name: [None if cell is MISSING else cell for cell in cells]
            for name, cells in self.raw_cells(entries, names).items()
        }

    def raw_cells(self, entries: Entries, names: list[str]) -> ByColumn:
        """The same, with MISSING for a missing cell."""
        columns = {name: self._columns[name] for name in names}

        def paths(*sources: _Source) -> list[str]:
            return [each.path for each in columns.values() if each.source in sources]

        of_params, found = paths(_Source.PARAMETER, _Source.EITHER), ByColumn()
        params = self._params(entries, of_params) if of_params else []
        members = self._members(entries, paths(_Source.RESULT, _Source.EITHER))
        for name, (source, path) in columns.items():
            if source is _Source.OWN:
                found[name] = self._own_cells(entries, path)
            elif source is _Source.RESULT:
                found[name] = members[path]
            else:
                cells = found[name] = [member_at(row, path) for row in params]
                for place, member in enumerate(members[path] if source is _Source.EITHER else ()):
                    cells[place] = member if cells[place] is MISSING else cells[place]
        return found

    def _own_cells(self, entries: Entries, path: str) -> list[Any]:
        name, _, rest = path.partition(".")
        if name == "status":
            return entries.statuses
        if name == "replaced":
            return [task.is_replaced for task in entries.tasks]
        if name in _OF_THE_OUTCOME:
            return [each and getattr(each, name) for each in entries.outcomes]
        cells = self._provenance.cells(name, entries)
        return [member_at(cell, rest) for cell in cells] if rest else cells

    def _params(self, entries: Entries, paths: list[str]) -> list[Row]:
        wanted = {first for path in paths for first, _ in splits(path)}
        messages: list[str | None] = [None] * len(entries.tasks)
        rows = self._outcomes.all_params(entries, self._traits, messages, wanted)
        self._warn(messages if paths else [])
        return rows

    def _members(self, entries: Entries, paths: list[str]) -> ByColumn:
        if not paths:
            return {}
        values, outlined = entries.values, {}
        for place, outcome in enumerate(entries.outcomes if all(paths) else ()):
            if outcome and outcome.outline:
                with suppress(Exception):  # The whole result then tells what is wrong, if anything.
                    outlined[place] = self._from_outline(entries.tasks[place], outcome, paths)
                    values[place] = None
        messages: list[str | None] = [None] * len(values)
        results = self._outcomes.results(entries.tasks, values, messages)
        self._warn(messages)
        found = {p: [member_at(each, p) for each in results] if p else results for p in paths}
        for place, members in outlined.items():
            for path, member in members.items():
                found[path][place] = member
        return found

    def _outline(self, outcome: Outcome | None) -> Outline | None:
        if not (outcome and outcome.outline and isinstance(outcome.value, Blob)):
            return None
        return Outline(outcome.outline, outcome.value, self._connection.blobs)

    def _from_outline(self, task: Task, outcome: Outcome, paths: list[str]) -> Row:
        outline = self._outline(outcome)
        assert outline
        return {path: self._outcomes.member(task, outline, path) for path in paths}

    def _warn(self, messages: list[str | None]) -> None:
        if not self._has_warned and (message := next(filter(None, messages), None)):
            self._has_warned = True
            say(f"Some cells are left empty. {message}")
