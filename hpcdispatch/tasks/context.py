"""What a task can ask of its run: `current_task`, `checkpoint` and `restore`."""

import atexit
import math
import shutil
import sys
import tempfile
import traceback
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import psutil

from hpcdispatch.journal.records import Key, Verdict
from hpcdispatch.options import checked
from hpcdispatch.units import Duration, parse_interval

if TYPE_CHECKING:
    from hpcdispatch.client.dispatcher import Dispatcher
    from hpcdispatch.tasks.parent import Children, Parent

#: Batch systems signal a job's processes one by one, children first. So a signal that has ended a
#: program may take this long to reach us.
MAX_SIGNAL_DELAY = 2.0


def seed_of(key: bytes) -> int:
    return int.from_bytes(key[:4], "big")


class EndAttempt(BaseException):
    """The task goes on in another attempt. `except Exception` must not catch this."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class CurrentTask:
    """The running task. This is how it looks outside a run, where a call is all there is."""

    attempt = 0
    seed = 0
    cores = 1
    rank = 0
    world_size = 1

    @cached_property
    def dir(self) -> Path:
        """A folder of the task's own, made on first use, that survives its attempts."""
        return _folder_of_call(sys._getframe(2))

    @property
    def time_left(self) -> float:
        """Seconds until the task will be ended."""
        return math.inf

    @property
    def stopping(self) -> bool:
        """Whether the job has been warned of its end."""
        return False

    @property
    def dispatcher(self) -> "Dispatcher":
        """Submits children of this task into its run. Outside a run, into a temporary local one."""
        from hpcdispatch.client.dispatcher import dispatcher_for_children

        return dispatcher_for_children()

    def report(self, /, **values: object) -> None:
        """Show how far the task has come, as in `report(step=3, loss=0.1)`. The latest value of
        each name is kept. It takes microseconds, and outside a run it does nothing."""


class TaskRuntime(CurrentTask):
    """What our own code may also ask of the running task. Outside a run, it does nothing."""

    options: Mapping[str, Any] = {}
    submission, round = (0, 0), 0
    #: A folder on this node that is removed with the slot. It may not exist yet.
    scratch: str | None = None
    #: Under `debug`, a command runs in the terminal and none of its output goes to a file.
    is_debugged = False
    #: The tasks that it has submitted, once it has a dispatcher.
    children: "Children | None" = None

    @property
    def as_parent(self) -> "Parent | None":
        return None

    def restore_call_counts(self, counts: dict[Key, int]) -> None:
        """Take the counts of the calls that it had submitted by its checkpoint."""

    def restore(self, default: Any) -> Any:
        return default

    def checkpoint(self, state: Any, every: float) -> None:
        pass

    def note_progress(self) -> None:
        """Let the run know that the next attempt will not start from the beginning."""

    @property
    def is_warned(self) -> bool:
        """As `stopping`, which also has the task outlive a TERM."""
        return False

    @property
    def is_terminated(self) -> bool:
        """Whether the job has had a TERM, and not just a warning."""
        return False

    def reached_all(self, number: int) -> bool:
        """Once it is warned: whether the scheduler has sent this signal to every process."""
        return False

    def outliving_termination(self) -> AbstractContextManager[None]:
        return nullcontext()

    @property
    def is_signalled(self) -> bool:
        """Whether a signal for the whole job has come."""
        return False

    def wait_for_signal(self, seconds: float, *, was_killed: bool = False) -> bool:
        """`is_signalled`, after a wait for one that may have ended a program of so many seconds."""
        return False

    def note_variable(self, name: str) -> None:
        """Count a variable as read, though a library reads it."""

    def note_memory(self, peak: int) -> None:
        """The most bytes that a program of this task has held."""

    def deliver(self, process: psutil.Process, number: int) -> None:
        """Pass the job's warning on to a program."""

    def note_output_files(self, paths: list[str]) -> None:
        """Let `logs` know where a program prints."""

    def echo(self, output: bytes) -> None:
        """Copy a program's output to the job's log."""


_current: TaskRuntime | None = None
_last_call: tuple[FrameType, Path] | None = None


def _folder_of_call(caller: FrameType) -> Path:
    """The task's folder outside a run, where the call that first asks stands for the task."""
    global _last_call
    if not (_last_call and _last_call[0] in dict(traceback.walk_stack(caller))):
        _last_call = caller, Path(tempfile.mkdtemp(prefix="hpcdispatch-task-"))
        atexit.register(shutil.rmtree, _last_call[1], ignore_errors=True)
    return _last_call[1]


def set_current(task: TaskRuntime | None) -> None:
    global _current
    _current = task


def current_task() -> CurrentTask:
    """The running task: its `dir`, `attempt`, `seed`, `time_left`, `cores`, `report` and more."""
    return _current or CurrentTask()


def task_runtime() -> TaskRuntime:
    return _current or TaskRuntime()


def state_of_parent(state: Any, call_counts: dict[Key, int]) -> Any:
    """Loads the checkpoint of a task that has children. Part of the run format."""
    task_runtime().restore_call_counts(call_counts)
    return state


def restore(default: Any = None) -> Any:
    """The state of this task's last `checkpoint`, or `default` if it has none."""
    return task_runtime().restore(default)


def checkpoint(state: Any, every: Duration | None = None) -> None:
    """Save the state from which this task can go on. It is on disk when this returns.

    With `every`, saves that come sooner than that are skipped. Once the job has been warned of
    its end the state is always saved, and the call does not return: the task goes on in a new job.
    """
    interval = 0 if every is None else checked("every", parse_interval, every)
    task_runtime().checkpoint(state, interval)
