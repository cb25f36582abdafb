"""Reading a run's results as rows, with no live process."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.columns import Block, ByColumn, Row, joined
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Submission, SubmissionId
from hpcdispatch.journal.task import Tasks

_BLOCK_ROWS = 250


class Rows:
    """The rows as they stood when this was made. Each pass loads the values again.

    With `old`, also the results of code that was replaced, and a column that says which.
    """

    def __init__(
        self, run: RunDirectory, name: str | None, *, old: bool = False, status: str | None = None
    ) -> None:
        run.check_private()
        connection = Connection(run, with_unaccepted=True)
        state = connection.state
        self._old, self._outcomes = old, Outcomes(connection)
        self._tasks = state.table.named(name, old=old)
        if status:
            self._tasks = Tasks.of(
                state.table, (t for t in self._tasks if self._outcomes.status(t) == status)
            )
        used = self._tasks.submissions()
        self._traits = _distinct_traits([state.submissions[id_] for id_ in used])
        self._gangs = {id_ for id_ in used if "ranks" in state.submissions[id_].options}

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(itertools.starmap(joined, self._cells()))

    def blocks(self) -> Iterator[Block]:
        return itertools.starmap(Block, self._cells())

    def _cells(self) -> Iterator[tuple[list[Row], ByColumn]]:
        """A few megabytes of them at a time."""
        for chunk in self._tasks.chunks(_BLOCK_ROWS):
            for tasks in chunk.chunks(1) if self._may_be_large(chunk) else [chunk]:
                yield self._outcomes.cells(tasks, self._traits, with_replaced=self._old)

    def _may_be_large(self, tasks: Tasks) -> bool:
        """Whether any may have a value in a file of its own. All other values are under 64 kB."""
        table = tasks.table
        if table.argument_files and any(type(each[1]) is tuple for each in tasks.additions()):
            return True
        if self._gangs and self._gangs & tasks.submissions():
            return True
        return not table.result_files.keys().isdisjoint(tasks.numbers)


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
