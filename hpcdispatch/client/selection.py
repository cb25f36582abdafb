"""Picking a run's tasks by their name."""

from __future__ import annotations

from hpcdispatch.errors import UsageError, suggest
from hpcdispatch.journal.state import RunState, Task


def check_name(name: str | None, known: set[str]) -> None:
    if name is not None and name not in known:
        raise UsageError(f"The run has no tasks named {name!r}. {suggest(name, known)}")


def named_tasks(state: RunState, name: str | None, *, old: bool = False) -> list[Task]:
    check_name(name, {submission.name for submission in state.submissions.values()})
    return state.tasks_named(name, old=old)
