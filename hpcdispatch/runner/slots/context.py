"""`current_task()` as it is within a run: its checkpoints, its deadline and its warning."""

import itertools
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from hpcdispatch.engines.messages import Work
from hpcdispatch.errors import DispatchError
from hpcdispatch.file_io import is_absent, make_folder, sync_directory, write_whole
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.records import Attempt, Checkpointed, Key, Verdict, split_key
from hpcdispatch.processes import has_children, has_ended
from hpcdispatch.retries import retried
from hpcdispatch.runner.leftovers import take_step_mark
from hpcdispatch.runner.slots import streams
from hpcdispatch.runner.slots.job_status import JobStatus
from hpcdispatch.runner.slots.loader import Loader
from hpcdispatch.runner.slots.messages import Connected, Lending, SlotMessage, Waiting
from hpcdispatch.runner.slots.reports import Report, ReportWriter
from hpcdispatch.runner.slots.signals import is_in_batch_job, signal_wait, signals, wait_for_daemon
from hpcdispatch.schedulers import BATCH_SYSTEMS
from hpcdispatch.tasks import checkpoints, values
from hpcdispatch.tasks.context import (
    MAX_SIGNAL_DELAY,
    EndAttempt,
    TaskRuntime,
    seed_of,
    state_of_parent,
)
from hpcdispatch.tasks.keys import digest
from hpcdispatch.tasks.parent import Parent

_SHORTEST_SLEEP = 0.001


class StorageFailed(BaseException):
    """The run directory refused a write, which is no fault of the task's."""


@dataclass(frozen=True)
class NodeContext:
    """What the tasks of one node share."""

    directory: RunDirectory
    journal: JournalWriter
    job: JobStatus
    #: See `JobSignals`.
    idle_step: Mapping[int, int]
    loader: Loader
    pid: int
    tell_runner: Callable[[SlotMessage], None]
    scratch: str
    reports: ReportWriter


class SlotTask(TaskRuntime):
    """The task that a slot is running."""

    programs_peak = 0
    #: How long it has been blocked, waiting for its children.
    lent_seconds = 0.0
    _blocked_since: float | None = None
    #: Whether it has started job steps. Their processes are none of the slot's.
    has_steps = False
    latest: Report | None = None
    _saved: bytes | None = None
    _has_pickled = _has_restored = False
    _call_counts: dict[Key, int] | None = None

    def __init__(
        self, node: NodeContext, work: Work, options: Mapping[str, Any], cores: int
    ) -> None:
        self._node, self._work = node, work
        self._attempt = attempt = work.attempt
        self.options = options
        self._began = self._saved_at = time.monotonic() - node.job.suspended
        self.attempt, self.cores = attempt.number, cores
        self.submission, self.round, self.scratch = work.submission, attempt.round, node.scratch
        if "ranks" in options:
            self.rank, self.world_size = split_key(attempt.key)[1], options["ranks"]

    @cached_property
    def seed(self) -> int:  # type: ignore[override]
        return seed_of(self._attempt.key)

    @property
    def _folder(self) -> Path:
        return self._node.directory.task(split_key(self._attempt.key)[0])

    @cached_property
    def dir(self) -> Path:
        retried((self._folder / "files").mkdir)(parents=True, exist_ok=True)
        return self._folder / "files"

    @cached_property
    def as_parent(self) -> Parent:
        node, tell = self._node, self._node.tell_runner
        return Parent(
            node.directory,
            node.journal.path.parent.name,
            self._attempt,
            node.loader.inheritance(),
            node.loader.tracker,
            node.pid,
            note_journal=lambda path: tell(Connected(str(path))),
            note_blocked=self._note_blocked,
            note_progress=lambda: node.journal.append(Checkpointed(self._attempt.key)),
        )

    def _note_blocked(self, is_blocked: bool, is_idle: bool) -> None:
        now = time.monotonic()
        self.lent_seconds += now - (self._blocked_since or now)
        self._blocked_since = now if is_blocked else None
        self._node.tell_runner(Lending(is_blocked, is_idle))

    def restore_call_counts(self, counts: dict[Key, int]) -> None:
        known = self.as_parent.call_counts
        known |= {call: max(count, known.get(call, 0)) for call, count in counts.items()}
        self._call_counts = counts

    @property
    def time_left(self) -> float:
        limit = self.options.get("time_limit", math.inf)
        return max(0.0, min(float(self._node.job.leave_at), self._began + limit) - self._now())

    def _now(self) -> float:
        return time.monotonic() - float(self._node.job.suspended)

    @property
    def stopping(self) -> bool:
        signals.outlive_termination()
        return self.is_warned

    @property
    def is_warned(self) -> bool:
        return bool(self._node.job.is_warned)

    @property
    def is_terminated(self) -> bool:
        return bool(self._node.job.is_terminated)

    def reached_all(self, number: int) -> bool:
        return bool(self._node.job.reached_all >> number & 1)

    @contextmanager
    def outliving_termination(self) -> Iterator[None]:
        is_ours = signals.outlive_termination()
        try:
            yield
        finally:
            if is_ours:
                signals.restore_termination()

    @property
    def is_signalled(self) -> bool:
        return self._is_signalled(self._node.idle_step.values())

    def _is_signalled(self, idle_steps: Iterable[int | None]) -> bool:
        idle = filter(None, (*idle_steps, self._node.job.idle_child))
        has_died = any(has_ended(pid, timeout=MAX_SIGNAL_DELAY) for pid in idle)
        return has_died or bool(self._node.job.has_had_term)

    def wait_for_signal(self, seconds: float, *, was_killed: bool = False) -> bool:
        is_late = self.look_for_steps() or self._may_hide_steps or was_killed
        self._wait(MAX_SIGNAL_DELAY if is_late else signal_wait(seconds))
        return self.is_signalled

    def was_cut_short(self, seconds: float, *, has_set_handler: bool) -> bool:
        """Whether a function that has ended after so long may have done so for a signal."""
        term_step = self._node.idle_step.get(signal.SIGTERM)
        is_unseen = signals.may_have_gone_unseen() or has_set_handler
        if not (is_unseen or has_children()):
            return bool(self._node.job.has_had_term or (term_step and has_ended(term_step)))
        had_steps = self.look_for_steps() or self.has_steps or self._may_hide_steps
        self._wait(MAX_SIGNAL_DELAY if had_steps else signal_wait(seconds))
        # A warning for steps does not reach a child that stays, such as a pool's worker.
        return self.is_signalled if is_unseen or had_steps else self._is_signalled([term_step])

    def _wait(self, seconds: float) -> None:
        if seconds > _SHORTEST_SLEEP and not self.is_signalled:
            if "time_limit" in self.options:
                self._node.tell_runner(Waiting(seconds))
            time.sleep(seconds)
        wait_for_daemon()

    def look_for_steps(self) -> bool:
        """Whether it has started job steps since the last call. Each has a daemon of its own."""
        found = take_step_mark(self._node.scratch)
        self.has_steps |= found
        return found

    @property
    def _may_hide_steps(self) -> bool:
        """A whole job's steps start without our srun wrapper."""
        return bool(self.options.get("whole_job")) and is_in_batch_job()

    def note_progress(self) -> None:
        self._node.loader.reads.publish_so_far()
        self._node.journal.append(Checkpointed(self._attempt.key))

    def note_variable(self, name: str) -> None:
        self._node.loader.tracker.variable(name, os.environ.get(name))

    def note_memory(self, peak: int) -> None:
        self.programs_peak = max(self.programs_peak, peak)

    def deliver(self, process: psutil.Process, number: int) -> None:
        batch = next((each for each in BATCH_SYSTEMS if each.launcher == process.name()), None)
        if not batch:
            process.send_signal(number)
        elif not self._node.job.reached_steps >> number & 1:
            batch.signal_steps(process, number)

    def echo(self, output: bytes) -> None:
        streams.echo(output)

    def report(self, /, **values: object) -> None:
        (report := self._report).add(values)
        self._node.reports.write(report)

    def note_output_files(self, paths: list[str]) -> None:
        self._report.files = [os.fsencode(Path(path).absolute()) for path in paths]
        self._node.reports.write(self._report)

    @property
    def _report(self) -> Report:
        self.latest = self.latest or Report(self._attempt.key)
        return self.latest

    def restore(self, default: Any) -> Any:
        signals.outlive_termination()
        self._has_restored = True
        known = [self._checkpoint_of(self._work.saved_by)] if self._work.saved_by else []
        # A listing may lack the one that another node has just saved.
        paths = sorted(
            {*itertools.filterfalse(is_absent, known), *checkpoints.found_in(self._folder)}
        )[::-1]
        if self.world_size > 1:  # Rank 0 may have gone on and saved, before this rank has begun.
            paths = [path for path in paths if path != self._own_checkpoint]
        self._saved, state = checkpoints.load_newest(paths, default)
        return state

    def checkpoint(self, state: Any, every: float) -> None:
        stopping = self.stopping
        if self.rank:  # It must go on until rank 0 has saved, which may need it to.
            return
        is_due = stopping or self._now() - self._saved_at >= every
        # A state that cannot be saved should fail now, not at the end of the job.
        data = self._pickle(state) if is_due or not self._has_pickled else b""
        self._has_pickled = True
        if is_due:
            if (checksum := digest(data)) != self._saved:
                try:
                    self._save(checksum + data, has_state=state is not None)
                except OSError as error:
                    raise StorageFailed(error) from None
            self._saved, self._saved_at = checksum, self._now()
        if stopping:
            raise EndAttempt(Verdict.CONTINUED)

    def _pickle(self, state: Any) -> bytes:
        counts = self.children.prepare_checkpoint() if self.children else self._call_counts
        return _pickle_state(_ParentState(state, counts) if counts else state)

    @property
    def _own_checkpoint(self) -> Path:
        return self._checkpoint_of(self._attempt)

    def _checkpoint_of(self, attempt: Attempt) -> Path:
        return checkpoints.path_of(self._folder, attempt)

    def _save(self, content: bytes, *, has_state: bool) -> None:
        path = self._own_checkpoint
        is_first = not retried(path.exists)()
        make_folder(self._folder)
        self._node.loader.reads.publish_so_far()
        write_whole(path, content)
        if is_first:
            sync_directory(self._folder.parent)
            saved = checkpoints.found_in(self._folder)
            is_unrestored = has_state and len(saved) > 1 and not self._has_restored
            self._node.journal.append(Checkpointed(self._attempt.key, is_unrestored))
            for outdated in saved[2:]:
                retried(outdated.unlink)(missing_ok=True)


@dataclass(frozen=True)
class _ParentState:
    """With the counts, a call that is repeated after a restart does not get an earlier result."""

    state: Any
    call_counts: dict[Key, int]

    def __reduce__(self) -> tuple[Any, ...]:
        return state_of_parent, (self.state, self.call_counts)


def _pickle_state(state: object) -> bytes:
    try:
        return values.dumps(state)
    except Exception as error:
        raise DispatchError(
            f"The checkpoint cannot be pickled: {error}. Save plain data, and make that object "
            "again after `restore`."
        ) from error
