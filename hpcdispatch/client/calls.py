"""The ways to submit calls, which a Dispatcher shares with the views that `options` gives."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError, Executor
from typing import Any, TypeVar

from hpcdispatch.client.checks import check_calls
from hpcdispatch.client.futures import Results, Sweep, TaskFuture
from hpcdispatch.client.submitter import Stream, Submitter
from hpcdispatch.errors import UsageError, UsageTypeError
from hpcdispatch.journal.records import Feeding, Key
from hpcdispatch.options import changed
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.command import Command
from hpcdispatch.tasks.function import AnyCallable, Call, function_name
from hpcdispatch.tasks.grid import Grid, points

T = TypeVar("T")


class Calls(Executor):
    def __init__(self, submitter: Submitter, results: Results, options: TaskOptions) -> None:
        self._submitter = submitter
        self._results = results
        self._session = results.session
        self._options = options

    def options(self, **options: Any) -> Calls:
        """A view whose tasks have these options: see docs/reference.md."""
        return Calls(self._submitter, self._results, changed(self._options, **options))

    def submit(self, fn: AnyCallable, /, *args: Any, **kwargs: Any) -> TaskFuture:
        """Have `fn(*args, **kwargs)` run, unless the run has its result already."""
        self._check_open()
        options = self._options
        if isinstance(fn, Command):
            check_calls(fn, [kwargs], options)
            self._submitter.check_programs(fn, [kwargs], options)
            if not (args or kwargs):
                options = changed(options, name=options.name or function_name(fn))
                fn, kwargs["command"] = fn._as_argument()
        stream, label = self._submitter.stream(fn, options), options.key
        call = self._submitter.prepare(stream, args, kwargs, label)
        with self._session.lock:
            key = self._submitter.add(stream, call, label)
            self._submitter.flush()
            return self._results.future(self._session.state.tasks[key])

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """The results of `fn` over the inputs, in order. Work starts while the inputs are read.

        With `buffersize`, only that many calls are submitted ahead of the results taken.
        `chunksize` is ignored, since tasks are batched by how long they take.
        """
        if buffersize is not None and (not isinstance(buffersize, int) or buffersize < 1):
            kind = UsageError if isinstance(buffersize, int) else UsageTypeError
            raise kind(f"buffersize={buffersize!r} must be None, or a whole number above 0.")
        deadline = None if timeout is None else time.monotonic() + timeout
        stream = self._open_stream(fn)
        calls: Iterable[Call] = (
            self._submitter.prepare(stream, args, {}) for args in zip(*iterables, strict=False)
        )
        # What is in memory anyway is checked whole, so that a bad item submits nothing.
        if not buffersize and any(
            isinstance(i, Sized) and not isinstance(i, range) for i in iterables
        ):
            calls = list(calls)
        feed = self._feed(stream, calls)
        ahead = deque(self._take(feed, buffersize))

        def results() -> Iterator[T]:
            while ahead:
                task = self._results.settled(ahead.popleft(), deadline)
                if buffersize:
                    ahead.extend(self._take(feed, 1))
                yield self._results.outcomes.result(task)

        return results()

    def parameter_sweep(self, fn: AnyCallable, grid: Grid) -> Sweep:
        """Call `fn` with the keywords of each point: of a dict of lists, a list of dicts, or
        a DataFrame."""
        stream, rows = self._open_stream(fn), points(grid)
        check_calls(fn, rows, self._options)
        self._submitter.check_programs(fn, rows, self._options)
        calls = [self._submitter.prepare(stream, (), row) for row in rows]
        return Sweep(self._results, self._take(self._feed(stream, calls), None))

    def _check_open(self) -> None:
        if self._session.is_closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _open_stream(self, fn: AnyCallable) -> Stream:
        self._check_open()
        if self._options.key is not None:
            raise UsageError("options(key=...) names one task, so use it with submit only.")
        return self._submitter.stream(fn, self._options, anew=True)

    def _feed(self, stream: Stream, calls: Iterable[Call]) -> Iterator[Key]:
        """The journal shows when an input begins and ends, so one that is cut off is never done."""
        session, is_first = self._session, True
        failure, cancels = session.failure, session.state.cancels
        for call in calls:
            self._check_open()
            if session.failure not in (None, failure):
                self._results.wait_until(lambda: False, 0)
            if session.state.cancels > cancels:
                raise CancelledError("The run was cancelled while `map` read its input.")
            key = self._submitter.add(stream, call)
            if is_first:
                is_first = False
                session.write(Feeding(stream.name, finished=False))
                self._submitter.flush()
                session.wake()
            yield key
        if not is_first:
            self._submitter.flush()
            session.write(Feeding(stream.name, finished=True))

    def _take(self, feed: Iterator[Key], count: int | None) -> list[Key]:
        try:
            return list(itertools.islice(feed, count))
        finally:
            self._submitter.flush()
