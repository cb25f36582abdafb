"""A slot: a long-lived process that runs tasks one after another on its main thread."""

from __future__ import annotations

import functools
import math
import os
import re
import signal
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from hpcdispatch.engines.messages import Work
from hpcdispatch.errors import DispatchError
from hpcdispatch.files import Buffer
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.files import JournalWriter
from hpcdispatch.journal.records import Key, Outcome, Stored, Submission, Verdict
from hpcdispatch.resources import visible_gpus
from hpcdispatch.runner import streams
from hpcdispatch.runner.loading import import_as_submitted, initialize, load_function
from hpcdispatch.runner.slot_messages import Batch, BatchDone, Broken, SlotMessage, SlotSettings
from hpcdispatch.runner.task_in_slot import NodeContext, StorageFailed, TaskInSlot, signals
from hpcdispatch.tasks import values
from hpcdispatch.tasks.context import EndAttempt, set_current
from hpcdispatch.tasks.stamps import stamp

_MAX_ERROR, _MAX_TRACEBACK = 2_000, 20_000
#: Shorter tasks are not worth the system calls that measure memory.
_MEASURED_FROM = 0.1
_DONE = Verdict.DONE


class SlotProcess:
    def __init__(self, settings: SlotSettings) -> None:
        self._settings = settings
        self._runner = Connection(settings.connection)
        self._directory = RunDirectory(settings.run_dir)
        self._journal = JournalWriter(Path(settings.journal))
        leave_at = settings.leave_at or math.inf
        self._node = NodeContext(self._directory, self._journal, settings.warning, leave_at)
        self._pid = os.getpid()
        self._function: Callable[..., Any] | None = None
        self._cpus: list[int] = []
        unpickle = functools.partial(self._directory.unpickle, latency=settings.file_latency)
        self._sources = values.Sources(unpickle, self._result_of)
        self._needed: dict[Key, Stored] = {}
        self._sees_gpus = bool(visible_gpus(os.environ, 0, may_detect=True))
        self._is_spoilt = False

    def serve(self) -> None:
        decode = msgspec.msgpack.Decoder(Batch).decode
        while True:
            batch = decode(self._runner.recv_bytes())
            self._cores = batch.cores
            if batch.cpus != self._cpus:
                self._pin(batch.cpus)
            if batch.submission:
                self._load(batch.submission)
            began, count = time.perf_counter(), 0
            for work in batch.work:
                if self._is_spoilt or not self._take_ticket():
                    break
                self._attempt(work)
                count += 1
            self._tell(BatchDone(count, time.perf_counter() - began, self._is_spoilt))

    def _pin(self, cpus: list[int]) -> None:
        self._cpus = cpus
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):
                os.sched_setaffinity(int(thread.name), cpus)

    def _load(self, submission: Submission) -> None:
        try:
            if self._function is None:
                import_as_submitted(submission.code, self._fetch, self._directory.uploads)
                self._initialized = initialize(submission.code, self._fetch)
            self._function = load_function(submission.code, self._fetch, self._initialized)
        except DispatchError as error:
            self._give_up(f"{submission.name} cannot be loaded. {error}")
        except BaseException as error:
            self._give_up(f"{submission.name} cannot be loaded:\n{_format_traceback(error)}")
        self._options = submission.options
        self._surroundings = _Surroundings(submission.code.directory)

    def _take_ticket(self) -> bool:
        try:
            return bool(os.read(self._settings.tickets, 1))
        except BlockingIOError:
            return False

    def _attempt(self, work: Work) -> None:
        assert self._function
        started, began = time.time(), time.perf_counter()
        verdict, error, trace, stamped, ended = _DONE, None, None, None, None
        parts: list[Buffer] = []
        set_current(task := TaskInSlot(self._node, work.attempt, self._options, self._cores))
        try:
            if details := work.details:
                self._needed = dict(zip(details.needs, work.values or (), strict=True))
                stamped = self._stamp(details.inputs) if details.inputs else None
            args, kwargs = values.load_arguments(work.arguments, self._sources)
            parts = _pickle_result(self._function(*args, **kwargs))
            if details and not task.rank:
                self._check_outputs(details.outputs)
        except EndAttempt as end:
            verdict = end.verdict
        except StorageFailed as failure:
            self._storage_failed(failure)
        except Exception as raised:
            ended, parts = time.perf_counter(), []
            verdict, error, trace = Verdict.RAISED, _describe(raised), _format_traceback(raised)
            with suppress(Exception):
                parts = values.dump_parts(raised)
        except BaseException as raised:
            # Raised as itself in the client, SystemExit would end the user's script without a word.
            verdict, trace = Verdict.CRASHED, _format_traceback(raised)
            error = f"The task tried to end its process, with {_describe(raised)}"
        seconds = (ended or time.perf_counter()) - began
        if os.getpid() != self._pid:
            os._exit(verdict is not Verdict.DONE)  # A fork of the task, not the slot.
        set_current(None)
        signals.restore_termination()
        output = streams.take_output()
        self._surroundings.restore()
        peak = max(_take_peak_memory(), task._programs_peak) if seconds >= _MEASURED_FROM else 0
        outcome = Outcome(work.attempt, verdict, None, started, seconds, peak or None, error, trace)
        outcome.output, outcome.stamp = output, stamped
        self._report(outcome, parts)

    def _result_of(self, key: Key) -> Any:
        return values.load(self._needed[key], self._sources)

    def _stamp(self, inputs: list[str]) -> bytes:
        """Another node's write may take a while to show."""
        deadline = time.monotonic() + self._settings.file_latency
        while not all(map(os.path.exists, inputs)) and time.monotonic() < deadline:
            time.sleep(0.2)
        return stamp(inputs)

    def _check_outputs(self, outputs: list[str]) -> None:
        for path in outputs:
            if not Path(path).exists():
                raise DispatchError(f"The task ended without making its output {path}.")

    def _report(self, outcome: Outcome, value: list[Buffer]) -> None:
        try:
            if value:
                outcome.value = self._directory.store(*value)
            if outcome.error is None:
                self._journal.append(outcome)
            else:
                self._tell(outcome)
                # After an error in a kernel, every later CUDA call of this process would fail.
                self._is_spoilt = self._sees_gpus
        except OSError as error:
            self._storage_failed(error)

    def _fetch(self, value: Stored) -> Buffer:
        return self._directory.fetch(value, self._settings.file_latency)

    def _tell(self, message: SlotMessage) -> None:
        self._runner.send_bytes(msgspec.msgpack.encode(message))

    def _storage_failed(self, error: BaseException) -> NoReturn:
        self._give_up(f"The run directory cannot be written: {error}. Free some space or quota.")

    def _give_up(self, message: str) -> NoReturn:
        self._tell(Broken(_storable(message)))
        os._exit(1)


class _Surroundings:
    """What one task may change and the next must not see."""

    def __init__(self, directory: str) -> None:
        # Going back by name would ask a shared file system after each task.
        self._directory = os.open(directory, getattr(os, "O_PATH", os.O_RDONLY))
        weakref.finalize(self, os.close, self._directory)
        self._environment = dict(os.environ)
        # Comparing the raw mapping is some fifty times quicker than comparing os.environ.
        self._raw = os.environ._data  # type: ignore[attr-defined]
        self._raw_copy = dict(self._raw)

    def restore(self) -> None:
        os.fchdir(self._directory)
        if self._raw != self._raw_copy:
            os.environ.clear()
            os.environ.update(self._environment)


def _pickle_result(result: object) -> list[Buffer]:
    try:
        return values.dump_parts(result)
    except Exception as error:
        raise DispatchError(
            f"The task's result, a {type(result).__name__}, cannot be pickled: {error}. "
            "Return plain data instead."
        ) from error


def _describe(error: BaseException) -> str:
    words = "".join(traceback.format_exception_only(error)).removeprefix("hpcdispatch.errors.")
    return _storable(words.strip()[:_MAX_ERROR])


def _format_traceback(error: BaseException) -> str:
    """From the task's first frame on. A command has no frame of the user's."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    if frames and frames.tb_frame.f_globals.get("__name__") == "hpcdispatch.tasks.command":
        frames = None
    text = "".join(traceback.format_exception(type(error), error, frames))
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[: _MAX_TRACEBACK // 2]}\n[...]\n{text[-_MAX_TRACEBACK // 2 :]}"
    return _storable(text)


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _take_peak_memory() -> int:
    """The most bytes that this process has held since the last call. Linux only."""
    with suppress(OSError):
        peak = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        Path("/proc/self/clear_refs").write_bytes(b"5")
        return int(peak[1]) * 1024 if peak else 0
    return 0


def main() -> None:
    settings = msgspec.json.decode(sys.argv.pop(), type=SlotSettings)
    for fd in (settings.connection, settings.tickets, settings.warning):
        os.set_inheritable(fd, False)
    # Bash starts background commands deaf to INT, and a warning may be sent to every process.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, signals.note)
    streams.open_streams()
    with suppress(EOFError, ConnectionError):
        SlotProcess(settings).serve()


if __name__ == "__main__":
    main()
