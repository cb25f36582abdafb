"""What a task can ask of its run: `current_task`, `checkpoint` and `restore`."""

from __future__ import annotations

import math
import os
import pickle
import signal
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from hpcdispatch.errors import DispatchError, UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.files import JournalWriter, sync_directory, write_whole
from hpcdispatch.journal.records import Attempt, Checkpointed
from hpcdispatch.tasks import values
from hpcdispatch.tasks.keys import digest
from hpcdispatch.units import Duration, parse_interval


class Continue(BaseException):
    """Ends an attempt that has saved its state. `except Exception` must not catch it."""


class StorageFailed(BaseException):
    """The run directory refused a write, which is no fault of the task's."""


@dataclass(frozen=True)
class NodeContext:
    """What the tasks of one node share."""

    directory: RunDirectory
    journal: JournalWriter
    #: A pipe that the runner closes as its warning.
    warning: int
    leave_at: float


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
        return Path(tempfile.mkdtemp(prefix="hpcdispatch-task-"))

    @property
    def time_left(self) -> float:
        """Seconds until the task will be ended."""
        return math.inf

    @property
    def stopping(self) -> bool:
        """Whether the job has been warned of its end."""
        return False

    def _restore(self, default: Any) -> Any:
        return default

    def _checkpoint(self, state: Any, every: float) -> None:
        pass


class TaskInSlot(CurrentTask):
    def __init__(self, node: NodeContext, attempt: Attempt, time_limit: float | None) -> None:
        self._node = node
        self._attempt = attempt
        self._saved_at = time.monotonic()
        self._ends_at = min(node.leave_at, self._saved_at + (time_limit or math.inf))
        self._saved: bytes | None = None
        self.attempt = attempt.number
        self.seed = int.from_bytes(attempt.key[:4], "big")

    @property
    def _folder(self) -> Path:
        return self._node.directory.task(self._attempt.key)

    @cached_property
    def dir(self) -> Path:
        (self._folder / "files").mkdir(parents=True, exist_ok=True)
        return self._folder / "files"

    @property
    def time_left(self) -> float:
        return max(0.0, self._ends_at - time.monotonic())

    @property
    def stopping(self) -> bool:
        _outlive_termination()
        return bool(wait([self._node.warning], 0))

    def _checkpoints(self) -> list[Path]:
        """Newest first. Each attempt has its own file, since a "dead" one may still be running."""
        return sorted(self._folder.glob("checkpoint-*"), reverse=True)

    def _restore(self, default: Any) -> Any:
        _outlive_termination()
        paths = self._checkpoints()
        for path in paths:
            content = path.read_bytes()
            checksum, data = content[:16], content[16:]
            if digest(data) == checksum:
                self._saved = checksum
                return pickle.loads(data)
            print(f"hpcdispatch: the checkpoint {path} is damaged, and is passed over.")
        if paths:
            raise DispatchError(
                f"Every checkpoint in {self._folder} is damaged. Move them away to have the task "
                "start from its beginning, then run `hpcdispatch resume`."
            )
        return default

    def _checkpoint(self, state: Any, every: float) -> None:
        stopping = self.stopping
        if stopping or time.monotonic() - self._saved_at >= every:
            data = values.dumps(state)
            if (checksum := digest(data)) != self._saved:
                try:
                    self._save(checksum + data)
                except OSError as error:
                    raise StorageFailed(error) from None
            self._saved, self._saved_at = checksum, time.monotonic()
        if stopping:
            raise Continue

    def _save(self, content: bytes) -> None:
        path = self._folder / f"checkpoint-{self._attempt.round:06}-{self._attempt.number:06}"
        is_first = not path.exists()
        self._folder.mkdir(exist_ok=True)
        write_whole(path, content)
        if is_first:
            sync_directory(self._folder.parent)
            self._node.journal.append(Checkpointed(self._attempt.key))
            for outdated in self._checkpoints()[2:]:
                outdated.unlink(missing_ok=True)


_current: CurrentTask | None = None
_catches_termination = False


def set_current(task: CurrentTask | None = None) -> None:
    global _current
    _current = task
    _restore_termination()


def _outlive_termination() -> None:
    """TERM kills an ordinary task. One that can save its state takes it as the warning."""
    global _catches_termination
    if _catches_termination or threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda *_: None)
        _catches_termination = True


def _restore_termination() -> None:
    global _catches_termination
    if _catches_termination:
        _catches_termination = False
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


# multiprocessing ends its workers with TERM.
os.register_at_fork(after_in_child=_restore_termination)


def current_task() -> CurrentTask:
    """The running task: its `dir`, `attempt`, `seed`, `time_left`, `stopping` and `cores`."""
    return _current or CurrentTask()


def restore(default: Any = None) -> Any:
    """The state of this task's last `checkpoint`, or `default` if it has none."""
    return current_task()._restore(default)


def checkpoint(state: Any, every: Duration | None = None) -> None:
    """Save the state from which this task can go on. It is on disk when this returns.

    With `every`, saves that come sooner than that are skipped. Once the job has been warned of
    its end the state is always saved, and the call does not return: the task goes on in a new job.
    """
    try:
        interval = 0 if every is None else parse_interval(every)
    except ValueError as error:
        raise UsageError(f"every={every!r} {error}.") from None
    current_task()._checkpoint(state, interval)
