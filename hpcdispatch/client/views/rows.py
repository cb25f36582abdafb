"""Reading a run's results as rows, with no live process."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Submission, SubmissionId


class Rows:
    """The rows as they stood when this was made. Each pass loads the values again, one at a time.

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
            self._tasks = [task for task in self._tasks if self._outcomes.status(task) == status]
        used = {task.submission for task in self._tasks}
        self._traits = _distinct_traits([state.submissions[id_] for id_ in used])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for task in self._tasks:
            extra = {"replaced": task.is_replaced} if self._old else {}
            yield self._outcomes.row(task, self._traits[task.submission], extra)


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
