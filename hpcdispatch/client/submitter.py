"""Turning calls into journal records, and recognising the calls of an earlier run."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter
from collections.abc import Hashable
from typing import Any

from msgspec.structs import replace

from hpcdispatch.client import notebook
from hpcdispatch.client.checks import Points, check_fit, check_programs
from hpcdispatch.client.code_change import CodeGuard
from hpcdispatch.client.console import say
from hpcdispatch.client.session import Session
from hpcdispatch.journal.records import Added, Arguments, Asked, Key, Submission, SubmissionId
from hpcdispatch.journal.state import Status, Task
from hpcdispatch.options import restored, stored
from hpcdispatch.schedulers import scheduler_of
from hpcdispatch.settings import RunSettings, TaskOptions
from hpcdispatch.tasks.function import AnyCallable, Call, Function, pickle_function
from hpcdispatch.tasks.keys import Encoder, digest, repeat_key
from hpcdispatch.tasks.modules import OwnModules
from hpcdispatch.units import count_of

#: The most tasks, and roughly the most bytes, in one record.
CHUNK, _CHUNK_BYTES = 2000, 2**20


class Stream:
    """The calls of one function with one set of options."""

    def __init__(self, function: Function, options: TaskOptions) -> None:
        self.function = function
        self.options = options
        self.name = options.name or function.name
        #: By the user's code that a call has among its arguments, which is mostly none.
        self.submissions: dict[tuple[Any, ...], Submission] = {}


class Submitter:
    def __init__(self, session: Session, asked: Asked) -> None:
        self._session = session
        self._state = session.state
        self._asked = asked
        self._settings = restored(RunSettings, asked.settings)
        self._scheduler = scheduler_of(asked.pool)
        self._guard = CodeGuard(session, self._settings.on_code_change)
        self._modules = OwnModules()
        self._streams: dict[Hashable, Stream] = {}
        self._numbers = itertools.count()
        self._calls_made: dict[Key, int] = {}
        self._unwritten: list[tuple[SubmissionId, Key, Arguments]] = []
        self._unwritten_bytes = 0
        self._is_rerun = bool(self._state.tasks)
        self._jobs_found = len(self._state.live_jobs())
        self._tally: Counter[Status] = Counter()
        self._tallied_at = 0.0
        self._cell = notebook.cell_number()
        session.chore = self._chore

    def _notice_new_cell(self) -> None:
        """In a notebook each cell is like another run of a script."""
        if (cell := notebook.cell_number()) != self._cell:
            self.report()
            self._cell, self._is_rerun = cell, bool(self._state.tasks)
            self._jobs_found = len(self._state.live_jobs())
            self._guard = CodeGuard(self._session, self._settings.on_code_change)
            self._calls_made.clear()
            self._streams.clear()

    def stream(self, fn: AnyCallable, options: TaskOptions, *, anew: bool = False) -> Stream:
        """The function is pickled each time, since a script's globals travel inside it. Its
        modules and fingerprint are looked at again only if that pickle is new, or if `anew`."""
        self._notice_new_cell()
        pickled = pickle_function(fn)
        shared = {name: value for name, value in stored(options).items() if name != "key"}
        like = digest(pickled), getattr(fn, "__code__", None), os.getcwd(), *sorted(shared.items())  # noqa: PTH109
        if anew or like not in self._streams or not self._streams[like].function.is_current():
            check_fit(options, self._scheduler)
            options = restored(TaskOptions, {"max_retries": self._settings.max_retries, **shared})
            self._streams[like] = Stream(Function(fn, pickled, options.version), options)
        return self._streams[like]

    def check_programs(self, fn: AnyCallable, points: Points, options: TaskOptions) -> None:
        """An unfinished task may be the one that builds the program."""
        if not (self._state.totals[Status.OPEN] or self._unwritten):
            check_programs(fn, points, options, self._scheduler)

    def prepare(
        self, stream: Stream, args: tuple[Any, ...], kwargs: dict[str, Any], key: str | None = None
    ) -> Call:
        """Everything that may refuse a call, short of changed code. Nothing is submitted yet."""
        return stream.function.call(self._session.directory, args, kwargs, key)

    def add(self, stream: Stream, call: Call, label: str | None = None) -> Key:
        """Submit a call. It reaches the journal at the next `flush`, which comes by itself."""
        with self._session.lock:
            # Closures of one function share their code, and so a submission.
            kinds = (
                tuple(getattr(each, "__code__", each) for each in call.own_code)
                if call.own_code
                else ()
            )
            if (submission := stream.submissions.get(kinds)) is None:
                submission = stream.submissions[kinds] = self._submit(stream, call)
            key = call.key
            if label is not None:
                self.flush()
            else:
                earlier = self._calls_made.get(key, 0)
                self._calls_made[key] = earlier + 1
                key = repeat_key(key, earlier) if earlier else key
            key = self._guard.current_key(key, submission)
            self._unwritten.append((submission.id, key, call.arguments))
            self._unwritten_bytes += len(call.arguments)
            if (
                label is not None
                or len(self._unwritten) >= CHUNK
                or self._unwritten_bytes > _CHUNK_BYTES
            ):
                self.flush(label)
            return key

    def _submit(self, stream: Stream, call: Call) -> Submission:
        session, function = self._session, stream.function
        code, fingerprint = function.save(session.directory, self._modules, call.own_code)
        draft = Submission(
            id=(0, 0),
            name=stream.name,
            code=code,
            options=stored(stream.options),
            parameters=function.parameters(),
            lineage=function.lineage(call.own_code),
            fingerprint=fingerprint,
            traits=function.traits(),
            code_id=digest(Encoder().encode(fingerprint)),
        )
        session.check_backend(self._asked)
        self._guard.check_function(draft)
        submission = replace(draft, id=(session.number, next(self._numbers)))
        session.write(submission)
        return submission

    def flush(self, label: str | None = None) -> None:
        with self._session.lock:
            unwritten, self._unwritten, self._unwritten_bytes = self._unwritten, [], 0
            records: dict[tuple[SubmissionId, int], Added] = {}
            for submission, key, arguments in unwritten:
                task = self._state.tasks.get(key)
                status = task.status if task else Status.UNKNOWN
                self._tally[status] += 1
                if not (task and status is Status.DONE and self._is_named_alike(task, submission)):
                    round_ = task.round_to_run if task else 0
                    if (submission, round_) not in records:
                        records[submission, round_] = Added(submission, round_, [], [], label)
                    records[submission, round_].keys.append(key)
                    records[submission, round_].arguments.append(arguments)
            if records:
                if self._tally.total() > self._tally[Status.DONE]:
                    self.ask()
                self._session.write(*records.values())
                tasks = self._state.tasks
                self._session.follow(tasks[key] for added in records.values() for key in added.keys)
            if unwritten:
                self._tallied_at = time.monotonic()

    def _is_named_alike(self, task: Task, submission: SubmissionId) -> bool:
        return (
            self._state.submissions[task.submission].name
            == self._state.submissions[submission].name
        )

    def ask(self) -> None:
        if self._session.needs_to_ask:
            self._session.ask(self._asked)

    def _chore(self) -> None:
        self.flush()
        if time.monotonic() - self._tallied_at > 0.5:
            self.report()

    def report(self) -> None:
        """Say what became of the calls since the last report, if the run had a past."""
        with self._session.lock:
            tally, self._tally = self._tally, Counter()
            if not (self._is_rerun and tally):
                return
            # A later stage of the script is worth another report only if this one met old tasks.
            self._is_rerun = tally.total() > tally[Status.UNKNOWN]
            earlier = self._state.totals[Status.OPEN] - len(self._session.awaited)
            retried = tally[Status.FAILED] + tally[Status.CANCELLED]
            say(
                f"{count_of(tally[Status.DONE], 'finished task')} reused, "
                f"{tally[Status.OPEN]:,} unfinished joined, "
                f"{retried:,} failed or cancelled retried, "
                f"{tally[Status.UNKNOWN]:,} new; {count_of(self._jobs_found, 'live job')} adopted; "
                f"{count_of(max(0, earlier), 'earlier task')} still waiting."
            )
