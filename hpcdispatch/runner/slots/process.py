"""A slot: a long-lived process that runs tasks one after another on its main thread."""

import atexit
import functools
import gc
import io
import math
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any, NoReturn

import msgspec

from hpcdispatch.engines.messages import Work
from hpcdispatch.errors import CommandError, DispatchError
from hpcdispatch.file_io import Buffer, is_absent, storage_advice
from hpcdispatch.journal.directory import INLINE_LIMIT, BadBlobError, RunDirectory
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.records import (
    Key,
    Observed,
    Outcome,
    Stored,
    Submission,
    SubmissionId,
    Verdict,
    storable,
)
from hpcdispatch.limits import limits_behind
from hpcdispatch.resources import visible_gpus
from hpcdispatch.retries import PersistentError, is_transient, retried
from hpcdispatch.runner.leftovers import end_steps
from hpcdispatch.runner.slots import streams
from hpcdispatch.runner.slots.context import NodeContext, SlotTask, StorageFailed
from hpcdispatch.runner.slots.cpu import RESOLUTION, CpuClock
from hpcdispatch.runner.slots.job_status import JobStatus
from hpcdispatch.runner.slots.loader import Loader
from hpcdispatch.runner.slots.memory import MemoryGauge, SlotMemory
from hpcdispatch.runner.slots.messages import (
    Batch,
    BatchDone,
    Broken,
    Exhausted,
    Failed,
    SlotMessage,
    SlotSettings,
)
from hpcdispatch.runner.slots.reports import ReportWriter
from hpcdispatch.runner.slots.signals import outlive, signals
from hpcdispatch.tasks import values
from hpcdispatch.tasks.command import spec_in
from hpcdispatch.tasks.context import EndAttempt, set_current
from hpcdispatch.tasks.function import awaited
from hpcdispatch.tasks.inputs.declared import stamp
from hpcdispatch.tasks.outline import outline_of
from hpcdispatch.units import format_duration

_MAX_ERROR, _MAX_TRACEBACK = 2_000, 20_000
#: Shorter tasks are not worth the system calls that measure memory.
_MEASURED_FROM = 0.1
#: Shorter tasks cannot have waited for a program, or for a signal.
_DOUBTED_FROM = 0.002
#: Seconds of tasks after which the slot looks at what they have left behind.
_LEAK_PERIOD = 0.005
_EXHAUSTION = re.compile("Too many open files|MemoryError|Cannot allocate memory|start new thread")
_NOT_STARTED, _KILLED = 127, (-signal.SIGKILL, 128 + signal.SIGKILL)
_DONE = Verdict.DONE
_NUMBERS = frozenset({int, float, bool}).issuperset


class SlotProcess:
    def __init__(self, settings: SlotSettings) -> None:
        self._settings = settings
        self._runner = Connection(settings.connection)
        self._directory = RunDirectory(settings.run_dir)
        self._journal = JournalWriter(Path(settings.journal), is_shared=True)
        self._pid = os.getpid()
        self._function: Callable[..., Any] | None = None
        self._cpus: list[int] = []
        unpickle = functools.partial(self._directory.unpickle, latency=settings.file_latency)
        self._sources = values.Sources(unpickle, self._result_of)
        self._needed: dict[Key, Stored] = {}
        self._sees_gpus = bool(visible_gpus(os.environ, 0, may_detect=True))
        self._needs_restart = False
        self._loader = Loader(settings, self._directory, self._fetch)
        self._reads, self._cleanup = self._loader.reads, self._loader.cleanup
        job = JobStatus.open(settings.job_status)
        self._node = NodeContext(
            self._directory,
            self._journal,
            job,
            settings.idle_step,
            self._loader,
            self._pid,
            self._tell,
            settings.scratch,
            ReportWriter(settings.reports),
        )
        self._cpu = CpuClock()
        self._reads.publish = self._publish
        self._running: Key | None = None
        self._memory = SlotMemory(MemoryGauge(settings.gauge))
        self._tasks_run, self._unmeasured = 0, math.inf
        #: Why the submission's tasks cannot run, if that is no fault of this node.
        self._load_error: str | None = None

    def serve(self) -> None:
        try:
            self._serve()
        except (MemoryError, OSError) as error:
            self._leave_if_exhausted(repr(error))
            raise

    def _leave_if_exhausted(self, error: str) -> None:
        if _EXHAUSTION.search(error):
            self._needs_restart = True
            if self._tasks_run and os.getpid() == self._pid:
                self._tell(Exhausted())
                raise SystemExit

    def _serve(self) -> None:
        decode = msgspec.msgpack.Decoder(Batch).decode
        while True:
            message = self._loader.take_handover() or self._runner.recv_bytes()
            batch = decode(message)
            self._cores = batch.cores
            if batch.cpus != self._cpus:
                self._pin(batch.cpus)
            if batch.submission:
                self._load(batch.submission, message)
            began, count, printed_before = time.perf_counter(), 0, streams.total
            most = self._options.get("max_tasks_per_child", math.inf)
            for work in batch.work:
                if not count or streams.total > printed_before:
                    self._node.reports.begin_task(streams.total - printed_before)
                if self._needs_restart or not self._take_ticket():
                    break
                self._unmeasured += self._attempt(work)
                count += 1
                self._tasks_run += 1
                if self._unmeasured >= _LEAK_PERIOD:
                    self._unmeasured = 0
                    self._memory.reset(after_task=True)
                    self._needs_restart |= self._memory.has_outgrown(batch.memory)
                if self._tasks_run >= most:
                    self._needs_restart = True
            self._tell(BatchDone(count, time.perf_counter() - began, self._needs_restart))

    def _pin(self, cpus: list[int]) -> None:
        self._cpus = cpus
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):
                os.sched_setaffinity(int(thread.name), cpus)

    def _load(self, submission: Submission, message: bytes) -> None:
        self._options, self._code, self._load_error = submission.options, submission.code, None
        #: Parameters that are there only to fill the task's options.
        self._unpassed = submission.options.get("unpassed")
        try:
            self._function = self._loader.load(submission, message)
        except BadBlobError as error:
            self._load_error = f"{error} Submit the same work again, which stores it anew."
            return
        except DispatchError as error:
            self._give_up(f"{submission.name} cannot be loaded. {error}", submission.id)
        except BaseException as error:
            self._leave_if_exhausted(trace := _format_traceback(error))
            if is_transient(error):  # An import met it, so it takes another process.
                raise
            why = f"{submission.name} cannot be loaded:\n{trace}{limits_behind(trace)}"
            self._give_up(why, submission.id)
        self._memory.reset(after_task=False)
        self._cpu.take_children(may_look=True)
        # A command's words are looked at as it starts, and its other keywords name nothing.
        self._is_command = spec_in(self._function) is not None

    def _publish(self, reads: list[Stored]) -> None:
        if self._running:
            self._journal.append(Observed(self._running, reads))

    def _take_ticket(self) -> bool:
        try:
            return bool(os.read(self._settings.tickets, 1))
        except BlockingIOError:
            return False

    def _attempt(self, work: Work) -> float:
        """Run a task and report how it ended. Returns how long it took."""
        if self._load_error:
            lost = Outcome(work.attempt, Verdict.RAISED, error=storable(self._load_error))
            self._tell(Failed(lost, was_killed=False))
            return 0
        assert self._function
        started, began = time.time(), time.perf_counter()
        self._cpu.begin(began)
        verdict, error, trace, stamped, ended = _DONE, None, None, None, None
        parts: list[Buffer] = []
        returncode = outline = None
        set_current(task := SlotTask(self._node, work, self._options, self._cores))
        try:
            if details := work.details:
                self._needed = dict(zip(details.needs, work.values or (), strict=True))
                stamped = self._stamp(details.inputs) if details.inputs else None
                self._loader.tracker.declare(details.inputs, details.outputs)
                _make_folders_for(details.outputs)
            args, kwargs = values.load_arguments(work.arguments, self._sources)
            if self._unpassed:
                kwargs = {k: v for k, v in kwargs.items() if k not in self._unpassed}
            self._running = work.attempt.key
            self._reads.begin(self._code.directory)
            may_name_files = kwargs or self._loader.named or not _NUMBERS(map(type, args))
            if may_name_files and not self._is_command:
                self._loader.tracker.name_files((args, kwargs, self._loader.named))
            parts, outline = _pickle_result(_joined(task, self._function(*args, **kwargs)))
            if details and not task.rank:
                self._check_outputs(details.outputs)
        except EndAttempt as end:
            verdict = end.verdict
        except (StorageFailed, PersistentError) as failure:
            self._storage_failed(failure)
        except Exception as raised:
            ended, parts = time.perf_counter(), []
            verdict, error, trace = Verdict.RAISED, _describe(raised), _format_traceback(raised)
            if type(raised) in (CommandError, CalledProcessError):
                returncode = vars(raised).get("returncode")
            if returncode in (None, _NOT_STARTED):  # A program has limits of its own.
                self._leave_if_exhausted(trace)
                if self._needs_restart and (limits := limits_behind(error)):
                    error += f".{limits}"
            with suppress(Exception):
                parts = values.dump_parts(raised)
        except BaseException as raised:
            # Raised as itself in the client, SystemExit would end the user's script without a word.
            verdict, trace = Verdict.CRASHED, _format_traceback(raised)
            error = f"The task tried to end its process, with {_describe(raised)}"
        seconds = (ended or time.perf_counter()) - began
        if os.getpid() != self._pid:
            os._exit(verdict is not Verdict.DONE)  # A fork of the task, not the slot.
        if task.children:
            task.children.release()
        if self._is_command:
            task.look_for_steps()  # A warned command skips the wait that would have done so.
        elif seconds >= _DOUBTED_FROM and verdict in (_DONE, Verdict.RAISED):
            # A failure needs only the wait: once the runner has had a signal, it drops failures.
            is_partial = task.was_cut_short(seconds, has_set_handler=self._cleanup.saw_handler())
            if is_partial and verdict is _DONE:
                verdict, parts = Verdict.INTERRUPTED, []
        set_current(None)
        cpu_seconds = seconds if seconds < RESOLUTION else self._cpu_seconds(task, began, seconds)
        if self._is_command and task.has_steps:
            end_steps(self._settings.scratch)
        self._cleanup.remove()
        signals.restore_termination()
        output = streams.take_output()
        is_measured = seconds >= _MEASURED_FROM or returncode
        peak = self._memory.peak(task.programs_peak) if is_measured else 0
        outcome = Outcome(work.attempt, verdict, None, started, seconds, peak or None, error, trace)
        outcome.output, outcome.stamp, outcome.submission = output, stamped, work.submission
        outcome.cpu_seconds = cpu_seconds
        if task.children:
            outcome.lent_seconds = min(task.lent_seconds, seconds)
        if task.latest:
            outcome.progress = task.latest.progress
        if outline and verdict is _DONE:
            outcome.outline = outline
        self._report(outcome, parts, seconds, returncode)
        return seconds

    def _cpu_seconds(self, task: SlotTask, began: float, seconds: float) -> float | None:
        measured = self._cpu.take(began, seconds)
        return None if task.has_steps or self._options.get("whole_job") else measured

    def _result_of(self, key: Key) -> Any:
        return values.load(self._needed[key], self._sources)

    def _stamp(self, inputs: list[str]) -> bytes:
        """A digest of the inputs, waiting a while for another node's write to show."""
        deadline = time.monotonic() + self._settings.file_latency
        if late := next(filter(is_absent, map(Path, inputs)), None):
            limit = format_duration(self._settings.file_latency)
            print(f"hpcdispatch: Waiting up to {limit} for {late} to show here.", file=sys.stderr)
            while any(map(is_absent, map(Path, inputs))) and time.monotonic() < deadline:
                time.sleep(0.2)
        return stamp(inputs)

    def _check_outputs(self, outputs: list[str]) -> None:
        for path in outputs:
            if is_absent(Path(path)):
                raise DispatchError(f"The task ended without making its output {path}.")

    def _report(
        self, outcome: Outcome, value: list[Buffer], seconds: float, returncode: int | None
    ) -> None:
        try:
            self._running = None
            if reads := self._reads.end(seconds):
                outcome.reads = reads
                self._needs_restart |= self._reads.is_full
            if value:
                outcome.value = self._directory.store(*value)
            if outcome.error is None:
                self._journal.append(outcome)
            else:
                self._tell(Failed(outcome, was_killed=returncode in _KILLED))
                # After an error in a kernel, every later CUDA call of this process would fail.
                self._needs_restart |= self._sees_gpus
        except OSError as error:
            self._storage_failed(error)

    def _fetch(self, value: Stored) -> Buffer:
        return self._directory.fetch(value, self._settings.file_latency)

    def _tell(self, message: SlotMessage) -> None:
        self._runner.send_bytes(msgspec.msgpack.encode(message))

    def _storage_failed(self, error: BaseException) -> NoReturn:
        self._leave_if_exhausted(str(error))
        advice = storage_advice(error.args[0] if isinstance(error, StorageFailed) else error)
        self._give_up(
            f"The run directory cannot be written: {error}.{limits_behind(error)} {advice}."
        )

    def _give_up(self, message: str, unloadable: SubmissionId | None = None) -> NoReturn:
        self._tell(Broken(storable(message), unloadable))
        os._exit(1)


def _make_folders_for(outputs: list[str]) -> None:
    for path in map(Path, outputs):
        retried(path.parent.mkdir, for_task=True)(parents=True, exist_ok=True)


def _joined(task: SlotTask, returned: object) -> object:
    """The task's result, once its children have ended too."""
    result = awaited(returned)
    if task.children and os.getpid() == task.as_parent.pid:
        task.children.join()
    return result


def _pickle_result(result: object) -> tuple[list[Buffer], bytes | None]:
    """Its parts and, if they need a file, its outline."""
    try:
        parts = values.dump_result(result)
    except Exception as error:
        raise DispatchError(
            f"The task's result, a {type(result).__name__}, cannot be pickled: {error}. "
            "Return plain data instead."
        ) from error
    is_large = len(parts) > 1 or len(parts[0]) > INLINE_LIMIT
    return parts, outline_of(result, parts) if is_large else None


def _describe(error: BaseException) -> str:
    words = "".join(traceback.format_exception_only(error)).removeprefix("hpcdispatch.errors.")
    return storable(words.strip()[:_MAX_ERROR])


def _format_traceback(error: BaseException) -> str:
    """The traceback from the task's first frame on. A command has no frame of the user's."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    if frames and frames.tb_frame.f_globals.get("__name__") == "hpcdispatch.tasks.command":
        frames = None
    text = "".join(traceback.format_exception(type(error), error, frames))
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[: _MAX_TRACEBACK // 2]}\n[...]\n{text[-_MAX_TRACEBACK // 2 :]}"
    return storable(text)


def _flush_files() -> None:
    """Flush open files. Python may not, for one that a cache or a cycle still holds."""
    for each in gc.get_objects():
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError):
                each.flush()


def main() -> None:
    atexit.register(_flush_files)  # The first to be registered runs last.
    settings = msgspec.json.decode(sys.argv.pop(), type=SlotSettings)
    for fd in settings.descriptors:
        os.set_inheritable(fd, False)
    # Bash starts background commands with INT ignored, and a warning may be sent to every process.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, outlive)
    streams.open_streams()
    with suppress(EOFError, ConnectionError):
        SlotProcess(settings).serve()


if __name__ == "__main__":
    main()
