"""What a slot offers a task that submits others, and what it needs back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Attempt, Key, Submission
from hpcdispatch.tasks.code.module_state import ModuleStates
from hpcdispatch.tasks.function import SlotSetup
from hpcdispatch.tasks.inputs.tracker import ReadTracker
from hpcdispatch.tasks.variables import Environment


@dataclass(frozen=True)
class Inheritance:
    """What the children of a slot's tasks get from the slot's submitter."""

    submission: Submission
    setup: SlotSetup
    states: ModuleStates
    #: Under which the slot started. Children that have the same one can run in the same slots.
    base: Environment | None
    #: The submitter's variables with the running task's changes, and without the job's own.
    environment: Callable[[], Environment]


@dataclass(frozen=True)
class Parent:
    """The running task, as the client of its slot sees it."""

    directory: RunDirectory
    job: str
    attempt: Attempt
    inheritance: Inheritance
    tracker: ReadTracker
    #: Of the slot, and so not of a fork.
    pid: int
    #: These tell the runner of the client's journal, and whether the task is blocked, and idle.
    note_journal: Callable[[Path], None]
    note_blocked: Callable[[bool, bool], None]
    #: Lets the run know that its next attempt will find children done.
    note_progress: Callable[[], object]
    #: How often it has made each call, also in the attempts that led to its checkpoint.
    call_counts: dict[Key, int] = field(default_factory=dict)


class Children(Protocol):
    """The tasks that the running one has submitted."""

    def prepare_checkpoint(self) -> dict[Key, int]:
        """Returns the counts of the calls whose results the saved state may hold."""

    def join(self) -> None:
        """Wait for them all, since the task has returned."""

    def release(self) -> None:
        """The task has ended, well or not."""
