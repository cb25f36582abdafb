"""What made each row: its task, its place and time, and its code."""

from collections import Counter
from collections.abc import Callable
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.entries import Entries
from hpcdispatch.client.views.outcomes import Outcomes
from hpcdispatch.file_io import list_names
from hpcdispatch.journal.records import SubmissionId
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Tasks

COLUMNS = ("task", "host", "job", "started", "attempts", "cpu_seconds", "dir", "code", "progress")
#: The statuses whose own attempt is neither in a history nor among the failures.
_UNCOUNTED = ("done", "running")


class Provenance:
    """Makes the cells of those columns."""

    def __init__(self, connection: Connection, outcomes: Outcomes) -> None:
        self._state, self._outcomes, self._run = connection.state, outcomes, connection.location

    def cells(self, column: str, entries: Entries) -> list[Any]:
        make: Callable[[Entries], list[Any]] = getattr(self, f"_{column}")
        return make(entries)

    def _task(self, entries: Entries) -> list[str]:
        return [key.hex() for key in entries.tasks.keys()]  # noqa: SIM118

    def _host(self, entries: Entries) -> list[str | None]:
        hosts = (each and getattr(each[1], "host", "") for each in entries.endings)
        return [host or None for host in hosts]

    def _job(self, entries: Entries) -> list[str | None]:
        running, jobs = self._state.table.running, self._state.jobs
        both = zip(entries.endings, entries.tasks, strict=True)
        names = (ending[1].job if ending else running.get(task.key, "") for ending, task in both)
        return [jobs[name].id if name in jobs else None for name in names]

    def _started(self, entries: Entries) -> list[str | None]:
        table = self._state.table
        times = (
            outcome.started
            if outcome
            else task.key in table.running and table.running_since[task.key]
            for outcome, task in zip(entries.outcomes, entries.tasks, strict=True)
        )
        return [as_timestamp(at) if at else None for at in times]

    def _attempts(self, entries: Entries) -> list[int]:
        histories = self._state.table.histories
        return [
            len(histories.get(task.number, ())) + task.facts.failures + (status in _UNCOUNTED)
            for task, status in zip(entries.tasks, entries.statuses, strict=True)
        ]

    def _cpu_seconds(self, entries: Entries) -> list[float | None]:
        return [each.cpu_seconds if each else None for each in entries.outcomes]

    @cached_property
    def _folders(self) -> set[str]:
        return set(self._run.call(list_names, self._run.directory.tasks))

    def _dir(self, entries: Entries) -> list[str | None]:
        names, tasks = self._task(entries), self._run.directory.tasks
        known = self._folders.intersection(names)
        found = self._run.call(_with_files, tasks, known) if known else {}
        return list(map(found.get, names))

    @cached_property
    def _codes(self) -> dict[SubmissionId, str]:
        return {id_: each.short_code_id for id_, each in self._state.submissions.items()}

    def _code(self, entries: Entries) -> list[str]:
        return [self._codes[id_] for id_ in submissions_of(self._state, entries)]

    def _progress(self, entries: Entries) -> list[dict[str, Any] | None]:
        return [
            outcome.progress if outcome and status == "done" else self._outcomes.progress(task)
            for task, outcome, status in zip(
                entries.tasks, entries.outcomes, entries.statuses, strict=True
            )
        ]


def _with_files(tasks: Path, names: set[str]) -> dict[str, str]:
    return {name: str(each) for name in names if (each := tasks / name / "files").is_dir()}


def as_timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="milliseconds")


def submissions_of(state: RunState, entries: Entries) -> list[SubmissionId]:
    """The submission whose code has made each row, or is to make it."""
    facts, ids, known = state.table.facts, state.table.fact_ids, state.submissions
    return [
        each.submission if each and each.submission in known else facts[ids[number]].submission
        for each, number in zip(entries.outcomes, entries.tasks.numbers, strict=True)
    ]


def counts_by_submission(connection: Connection, tasks: Tasks) -> Counter[SubmissionId]:
    """How many of the rows each submission makes."""
    state, table = connection.state, connection.state.table
    if state.kept:  # Only then has a task run with other code than its submission's.
        chunks = (Entries(chunk, connection.mutex) for chunk in tasks.chunks())
        return Counter(id_ for entries in chunks for id_ in submissions_of(state, entries))
    counts: Counter[SubmissionId] = Counter()
    for id_, count in Counter(map(table.fact_ids.__getitem__, tasks.numbers)).items():
        counts[table.facts[id_].submission] += count
    return counts


def describe_code(connection: Connection) -> dict[str, dict[str, Any]]:
    """For each code id of the run's rows, in the order of submission, where it came from."""
    state, found = connection.state, dict[str, dict[str, Any]]()
    tasks = state.table.named(None, old=True)
    for id_, count in sorted(counts_by_submission(connection, tasks).items()):
        each = state.submissions[id_]
        new = {"names": [], "tasks": 0, "versions": each.versions, "submits": []}
        code = found.setdefault(each.short_code_id, new)
        code["tasks"] += count
        code["names"] += {each.name}.difference(code["names"])
        origin = state.clients[each.origin].origin if each.origin in state.clients else None
        submit = {
            "line": origin and origin.line,
            "directory": each.code.directory,
            "at": origin and origin.at,
            "commit": origin and origin.commit,
            "has_changes": bool(origin and origin.has_changes),
        }
        code["submits"] += [] if submit in code["submits"] else [submit]
    return found
