"""Reading a run's results as rows, with no live process."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from hpcdispatch.client.location import Location
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.views.columns import Block, ByColumn, Row, joined
from hpcdispatch.client.views.conditions import (
    Alternatives,
    Where,
    check_kinds,
    columns_in,
    passing,
    read_where,
)
from hpcdispatch.client.views.entries import Entries, in_blocks
from hpcdispatch.client.views.named_columns import NamedColumns
from hpcdispatch.client.views.order import Order
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.client.views.provenance import counts_by_submission
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.records import Submission, SubmissionId
from hpcdispatch.journal.task import OPEN, Tasks
from hpcdispatch.options import at_least, checked, list_of, optional, text

Names = str | Iterable[str] | None
_RUNNING_LOOKED_AT = 200


@dataclass(frozen=True)
class Query:
    """Which rows and columns are wanted. docs/how-to/watching.md has the syntax."""

    columns: Names = None
    where: Where = None
    sort: Names = None
    limit: int | None = None


class Rows:
    """The rows as they stood when this was made. Each pass loads the values again.

    With `old`, also the results of code that was replaced, and a column that says which.
    """

    def __init__(
        self,
        run: Location,
        selection: Selection,
        query: Query = Query(),
        *,
        old: bool = False,
    ) -> None:
        run.check_private()
        tests, keys = read_where(query.where), _listed("sort", query.sort)
        limit = checked("limit", optional(at_least(0)), query.limit)
        columns = _listed("columns", query.columns)
        self._connection = connection = run.connect(with_unaccepted=True)
        self._outcomes, tasks = Outcomes(connection), selection.tasks(connection, old=old)
        used = [connection.state.submissions[id_] for id_ in tasks.submissions()]
        self._traits, self._named = _distinct_traits(used), NamedColumns(connection, tasks)
        #: Whether `columns` are the only ones, and do not follow the usual ones.
        self.is_chosen = bool(columns) and not columns[0].startswith("+")
        self.columns = [*dict.fromkeys(name.removeprefix("+") for name in columns)]
        tested = [name for each in tests for name in columns_in(each)]
        self._named.check([*self.columns, *tested, *(key.removeprefix("-") for key in keys)])
        if not self.is_chosen:
            added = map(
                self._named.as_added, [*self._automatic_columns(tasks, used, old), *self.columns]
            )
            self.columns = [*dict.fromkeys(filter(None, added))]
            self._named.check(self.columns)
        if tests or keys:
            tasks = Tasks(tasks.table, self._found(tasks, tests, keys, limit))
        self._tasks, self._is_in_order = tasks if limit is None else tasks[:limit], not keys

    def _automatic_columns(self, tasks: Tasks, used: list[Submission], old: bool) -> list[str]:
        """Those of ours that a row has only where they tell something."""
        state, codes = self._connection.state, defaultdict(set)
        ids = counts_by_submission(self._connection, tasks) if state.kept else [e.id for e in used]
        for each in map(state.submissions.__getitem__, ids):
            codes[each.name, each.traits.get("command")].add(each.code_id)
        names = {each.name for each in used}
        running = itertools.islice(state.table.running.items(), _RUNNING_LOOKED_AT)
        begun = tasks.with_status(OPEN).with_facts(lambda facts: facts.has_history)
        reports = any(
            self._connection.live.progress(job, key)
            for key, job in running
            if state.submissions[state.table[key].submission].name in names
        ) or any(attempt.progress for t in begun[:_RUNNING_LOOKED_AT] for _, attempt in t.history)
        wanted = {
            "replaced": old,
            "code": max(map(len, codes.values()), default=0) > 1,
            "progress": reports,
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def _found(
        self, tasks: Tasks, tests: list[Alternatives], keys: list[str], limit: int | None
    ) -> Iterable[int]:
        """The numbers of the tasks that pass the tests, in order."""
        names = [key.removeprefix("-") for key in keys]
        needed = [*dict.fromkeys([*names, *(name for each in tests for name in columns_in(each))])]
        order = Order(keys, limit)
        for entries in in_blocks(tasks, self._connection.mutex):
            cells, rows = self._named.cells(entries, needed), len(entries.tasks)
            passes = [True] * rows
            for each in tests:
                passes = list(map(min, passes, passing(each, cells, rows)))
            numbers = itertools.compress(entries.tasks.numbers, passes)
            if order.add(numbers, [itertools.compress(cells[name], passes) for name in names]):
                break
        for each in tests:
            check_kinds(each)
        return order.numbers()

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(itertools.starmap(joined, self._cells()))

    def blocks(self) -> Iterator[Block]:
        if not self._tasks:
            return iter([Block([], {name: [] for name in self.columns}, is_chosen=self.is_chosen)])
        return (Block(*cells, is_chosen=self.is_chosen) for cells in self._cells())

    def _cells(self) -> Iterator[tuple[list[Row], ByColumn]]:
        blocks = in_blocks(self._tasks, self._connection.mutex, is_in_order=self._is_in_order)
        return map(self._cells_of, blocks)

    def _cells_of(self, entries: Entries) -> tuple[list[Row], ByColumn]:
        named = self._named.cells(entries, self.columns)
        if self.is_chosen:
            return [{}] * len(entries.tasks), named
        params, outcomes = self._outcomes.cells(entries, self._traits)
        for name in (
            (named.keys() - {"replaced"}).intersection(itertools.chain(*params)) if named else ()
        ):
            del named[name]  # A trait in which the rows differ is there already.
        return params, outcomes | named


def _listed(option: str, names: Names) -> list[str]:
    parts = (
        part for each in checked(option, list_of(text), names or ()) for part in each.split(",")
    )
    found = [part.strip() for part in parts]
    if not all(name.strip("+-") for name in found):
        raise UsageError(f"{option}={names!r} has an empty name. Write it like T,loss.")
    return found


def _distinct_traits(submissions: list[Submission]) -> dict[SubmissionId, dict[str, Any]]:
    """For each submission, what tells its rows from the others': its name, and those of its traits
    in which tasks of that name differ."""
    seen = defaultdict(set)
    for each in submissions:
        for trait, value in each.traits.items():
            seen[each.name, trait].add(repr(value))
    has_several_names = len({each.name for each in submissions}) > 1
    return {
        each.id: ({"task_name": each.name} if has_several_names else {})
        | {trait: value for trait, value in each.traits.items() if len(seen[each.name, trait]) > 1}
        for each in submissions
    }
