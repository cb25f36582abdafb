"""The runner's handle on one slot process.

A slot must take a ticket, one byte from a pipe, before each task of its batch. So the runner can
tell which task is running by counting the tickets, and can take back the rest of a batch by
draining them, even from a slot that is stuck in C code.
"""

import fcntl
import itertools
import os
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import msgspec

from hpcdispatch.engines.messages import Work
from hpcdispatch.file_io import remove_tree
from hpcdispatch.journal.live import Printed
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.records import Disconnected, Outcome, Submission, Verdict, storable
from hpcdispatch.processes import START_FOLDER, Child, our_module
from hpcdispatch.resources import Demand, Size
from hpcdispatch.runner.leftovers import NODE_MARK, SLOT_MARK, kill_leftovers
from hpcdispatch.runner.output import TaskOutput
from hpcdispatch.runner.slots.binding import Binding
from hpcdispatch.runner.slots.memory import MemoryGauge
from hpcdispatch.runner.slots.messages import Batch, Connected, SlotMessage, SlotSettings
from hpcdispatch.runner.slots.reports import Report, ReportReader
from hpcdispatch.schedulers.user_script import EnvChanges

#: Every pipe holds at least this many tickets.
MAX_BATCH = 4096
_KEPT_BYTES = 4_000

_numbers = itertools.count()
_decode = msgspec.msgpack.Decoder(SlotMessage).decode


def _start_of(submission: Submission) -> object:
    """What a slot takes on for life with its first submission. Its threads are among that."""
    code, is_whole_job = submission.code, submission.options.get("whole_job", False)
    state = code.module_state, code.changed_globals, code.environment, code.tracks_imports
    initializer = code.initializer and (code.initializer, code.may_submit, bool(submission.parent))
    return code.modules, code.path, code.uploads, state, initializer, code.later_state, is_whole_job


class Slot:
    def __init__(self, settings: SlotSettings, changes: EnvChanges, output: TaskOutput) -> None:
        """Libraries read threads and devices as they load, so `changes` are for life."""
        self.changes = changes
        self.connection, theirs = Pipe()
        self._tickets, self._ticket_writer = os.pipe()
        os.set_blocking(self._tickets, False)
        self.gauge, self._reports, self._output = MemoryGauge(), ReportReader(), output.open()
        self._scratch = f"{settings.scratch}/{next(_numbers)}"
        settings = msgspec.structs.replace(
            settings,
            scratch=self._scratch,
            connection=theirs.fileno(),
            tickets=self._tickets,
            gauge=self.gauge.fd,
            reports=self._reports.fd,
            fixed=[*changes],
        )
        variables = {**os.environ, **changes, NODE_MARK: settings.journal, SLOT_MARK: self._scratch}
        self.child = Child(
            our_module("runner.slots.process", msgspec.json.encode(settings).decode()),
            settings.descriptors,
            cwd=START_FOLDER,
            env={k: v for k, v in variables.items() if v is not None},
            stdout=self._output.sink,
            stderr=self._output.sink,
        )
        theirs.close()
        os.close(self._output.sink)
        self.submission: Submission | None = None
        #: The tasks that it has started or may start. Empty when it is idle.
        self.batch: list[Work] = []
        self.is_busy = self.needs_restart = False
        self.tasks_run = 0
        #: Whether another slot was busy at any time in its batch.
        self.had_neighbours = False
        #: Its latest, which it keeps only while it is busy.
        self.binding = Binding(Demand(), [], [])
        #: How many of the batch it had started at the last `observe`, and since when.
        self.started = 0
        self.since = 0.0
        #: How long its current task has waited for late signals.
        self.waited = 0.0
        #: Since when its current task has waited for its children, and has done nothing else.
        self.blocked_since: float | None = None
        self.idle_since: float | None = None
        self._client_journal: Path | None = None

    @property
    def is_active(self) -> bool:
        return self.is_busy and self.blocked_since is None

    @property
    def depth(self) -> int:
        return self.submission.depth if self.submission else 0

    def suits(self, submission: Submission, changes: EnvChanges) -> bool:
        is_alike = not self.submission or _start_of(self.submission) == _start_of(submission)
        return changes == self.changes and is_alike

    def run(
        self, submission: Submission, batch: list[Work], binding: Binding, node: Size, now: float
    ) -> None:
        unloaded = None if submission is self.submission else submission
        cores = node.cores if binding.demand.whole_job else submission.options.get("cores", 1)
        memory = (binding.demand.memory or node.memory_for(binding.demand)) * 2**20
        message = Batch(unloaded, batch, cores, binding.cpus, memory)
        self.binding, self.had_neighbours = binding, False
        self.submission, self.batch, self.is_busy = submission, batch, True
        self.started, self.since = 0, now
        self._output.clear()
        os.write(self._ticket_writer, bytes(len(batch)))
        with suppress(ConnectionError):  # Its death is noticed where all deaths are.
            self.connection.send_bytes(msgspec.msgpack.encode(message))

    def observe(self, now: float) -> bool:
        """Whether it has moved on to another task."""
        left = int.from_bytes(fcntl.ioctl(self._tickets, termios.FIONREAD, bytes(4)), sys.byteorder)
        if (started := len(self.batch) - left) == self.started:
            return False
        self.started, self.since, self.waited = started, now, 0
        return True

    def revoke(self, now: float) -> list[Work]:
        """Take back the tasks that it has not started."""
        left = 0
        with suppress(BlockingIOError):
            left = len(os.read(self._tickets, MAX_BATCH))
        kept = len(self.batch) - left
        self.batch, revoked = self.batch[:kept], self.batch[kept:]
        self.observe(now)
        return revoked

    @property
    def current(self) -> Work | None:
        return self.batch[self.started - 1] if self.started else None

    @property
    def progress(self) -> dict[str, Any] | None:
        """What the current task has reported."""
        return self._report.progress

    @property
    def printed(self) -> Printed:
        """By the current task."""
        own = max(0, self._output.seen - self._reports.earlier_output())
        return Printed(own, self._output.tail[-own:] if own else b"", self._report.files)

    @property
    def _report(self) -> Report:
        return self._reports.read(self.current.attempt.key if self.current else b"")

    def ended(self, verdict: Verdict, error: str, now: float) -> Outcome:
        """The outcome of the current task, when the slot cannot report it."""
        assert self.current
        seconds = now - self.since
        started = time.time() - seconds
        outcome = Outcome(self.current.attempt, verdict, None, started, seconds, error=error)
        self._output.read()
        outcome.output = (printed := self.printed).text(limit=_KEPT_BYTES)
        for path in map(os.fsdecode, printed.files):
            outcome.output += storable(f"[hpcdispatch: it printed to {path}]\n")
        outcome.lent_seconds = now - (self.blocked_since or now)
        outcome.submission, outcome.progress = self.current.submission, self.progress
        return outcome

    def finish_batch(self) -> None:
        self.batch, self.is_busy, self.started = [], False, 0

    def messages(self) -> Iterator[SlotMessage]:
        with suppress(EOFError, OSError):
            while self.connection.poll():
                if isinstance(message := _decode(self.connection.recv_bytes()), Connected):
                    self._client_journal = Path(message.journal)
                else:
                    yield message

    def dismiss(self) -> None:
        """Have an idle slot end as a program does, with its exit handlers. `kill` still follows."""
        self.connection.close()

    def kill(self) -> None:
        self.child.kill()
        if self.is_busy:  # The ranks of a job step are no descendants of the task that began it.
            kill_leftovers({SLOT_MARK: self._scratch})
        remove_tree(self._scratch)
        self._disconnect()
        self.connection.close()
        os.close(self._tickets)
        os.close(self._ticket_writer)
        os.close(self.gauge.fd)
        os.close(self._reports.fd)

    def _disconnect(self) -> None:
        """End the journal of its client, which other hosts would else follow for good."""
        list(self.messages())
        if self._client_journal:
            with suppress(OSError), closing(JournalWriter(self._client_journal)) as journal:
                journal.append(Disconnected())
