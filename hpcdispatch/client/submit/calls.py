"""The ways to submit calls, for a Dispatcher and for the command line."""

from __future__ import annotations

import copy
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError, Executor
from typing import Any, TypeVar

from hpcdispatch.client.futures import Results, Sweep, TaskFuture
from hpcdispatch.client.graph import GraphFutures, GraphNode, Plan, TaskGraph
from hpcdispatch.client.submit.checks import check_calls
from hpcdispatch.client.submit.submitter import Stream, Submitter, Terms
from hpcdispatch.errors import UsageError, UsageTypeError
from hpcdispatch.journal.records import Feeding, Key
from hpcdispatch.options import changed
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.command import Command
from hpcdispatch.tasks.function import AnyCallable, Call
from hpcdispatch.tasks.grid import Grid, points
from hpcdispatch.tasks.values import Promise

T = TypeVar("T")
View = TypeVar("View", bound="Calls")
Prepared = tuple[Stream, Terms, Call]
_MAX_CHECKED_RANGE = 100_000


class Calls(Executor):
    def __init__(self, submitter: Submitter, results: Results, options: TaskOptions) -> None:
        self._submitter = submitter
        self._results = results
        self._session = results.session
        self._options = options
        self._terms = Terms(options, [])

    def options(self: View, *, after: Iterable[Promise] | Promise = (), **options: Any) -> View:
        """A view whose tasks wait for the futures in `after`, and have these options: see
        docs/reference.md."""
        after = after.values() if isinstance(after, GraphFutures) else after
        earlier = (
            list(after)
            if isinstance(after, Iterable) and not isinstance(after, Promise)
            else [after]
        )
        for each in earlier:
            if not isinstance(each, Promise):
                raise UsageTypeError(
                    f"after takes futures and sweeps of this run, not {each!r:.60}."
                )
        keys = [*(self._terms.after or ()), *self._submitter.keys_of(earlier)]
        view = copy.copy(self)
        view._options = changed(self._options, **options)
        view._terms = Terms(view._options, keys)
        return view

    def submit(self, fn: AnyCallable, /, *args: Any, **kwargs: Any) -> TaskFuture:
        """Have `fn(*args, **kwargs)` run, unless the run has its result already. A future among the
        arguments is waited for, and replaced by its result."""
        self._check_open()
        options = self._options
        if isinstance(fn, Command):
            self._submitter.check_programs(fn, [kwargs], options)
            fn, kwargs, options = _lowered(fn, args, kwargs, options)
        stream = self._submitter.stream(fn, options)
        with self._session.mutex:
            self._submitter.begin_batch(is_single=True)
        call = self._submitter.prepare(stream, self._terms, args, kwargs)
        with self._session.mutex:
            key = self._submitter.add(stream, self._terms, call)
            self._submitter.flush()
            self._submitter.ordering.end_batch()
            return self._results.future(self._session.state.tasks[key])

    def run_graph(
        self,
        graph: TaskGraph,
        *,
        targets: Iterable[GraphNode | str] | GraphNode | str | None = None,
        keep_going: bool = True,
    ) -> GraphFutures:
        """Submit the targets and all that they need, or else every node. Without `keep_going`, no
        task starts after one has failed."""
        self._check_open_for_many()
        plan, submitter = Plan(graph, targets, self._options), self._submitter
        halt_group = "" if keep_going else os.urandom(8).hex()
        streams: dict[tuple[int, str], Stream] = {}
        options = plan.options
        calls = []
        for node in plan.nodes:
            try:
                submitter.keys_of(plan.futures.get(node, ()))
                fn, kwargs, shared = node._fn, node._kwargs, options[node]
                if isinstance(fn, Command):
                    if plan.is_root(node):
                        submitter.check_programs(fn, [kwargs], shared)
                    fn, kwargs, shared = _lowered(fn, node._args, kwargs, shared)
                if (like := (id(fn), repr(node._options))) not in streams or fn is not node._fn:
                    streams[like] = submitter.stream(fn, shared, halt_group=halt_group)
            except UsageError as error:
                raise type(error)(f"In the node {node.name!r}: {error}") from None
            calls.append((node, streams[like], kwargs))
        submitter.begin_batch()
        plan.check_inputs(submitter.ordering.is_made)

        def prepared() -> Iterator[Prepared]:
            for node, stream, kwargs in calls:
                after = [*(self._terms.after or ()), *submitter.keys_of(plan.after[node])]
                terms = Terms(options[node], after, node.name)
                yield stream, terms, submitter.prepare(stream, terms, node._args, kwargs)

        keys = []
        try:
            for place, key in enumerate(self._feed(prepared())):
                plan.nodes[place]._key = key
                keys.append(key)
        finally:
            submitter.flush()
            for node in plan.nodes:
                node._key = Key()
        tasks, future = self._session.state.tasks, self._results.future
        return GraphFutures(
            (n.name, future(tasks[k])) for n, k in zip(plan.nodes, keys, strict=True)
        )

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
        prepare, terms = self._submitter.prepare, self._terms
        calls: Iterable[Prepared] = (
            (stream, terms, prepare(stream, terms, args, {}))
            for args in zip(*iterables, strict=False)
        )
        # What is in memory anyway is checked whole, so that a bad item submits nothing.
        if not buffersize and any(map(self._is_checked_whole, iterables)):
            calls = list(calls)
            self._submitter.check_batch(calls)
        feed = self._feed(calls)
        ahead = self._take(feed, buffersize)

        def results() -> Iterator[T]:
            settled, result = self._results.settled, self._results.outcomes.result
            while ahead:
                task = settled(ahead.popleft(), deadline)
                if buffersize:
                    ahead.extend(self._take(feed, 1))
                yield result(task)

        return results()

    def _is_checked_whole(self, iterable: object) -> bool:
        if isinstance(iterable, range):  # No item is bad, but a stored task may be outdated.
            return bool(self._session.state.tasks) and not iterable[_MAX_CHECKED_RANGE:]
        return isinstance(iterable, Sized)

    def parameter_sweep(self, fn: AnyCallable, grid: Grid) -> Sweep:
        """Call `fn` with the keywords of each point: of a dict of lists, a list of dicts, or
        a DataFrame."""
        stream, rows, terms = self._open_stream(fn), points(grid), self._terms
        check_calls(fn, rows, self._options)
        self._submitter.check_programs(fn, rows, self._options)
        calls = [(stream, terms, self._submitter.prepare(stream, terms, (), row)) for row in rows]
        self._submitter.check_batch(calls)
        return Sweep(self._results, list(self._take(self._feed(calls), None)))

    def _check_open(self) -> None:
        if self._session.is_closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _check_open_for_many(self) -> None:
        self._check_open()
        if self._options.key is not None:
            raise UsageError("options(key=...) names one task, so use it with submit only.")

    def _open_stream(self, fn: AnyCallable) -> Stream:
        self._check_open_for_many()
        stream = self._submitter.stream(fn, self._options, anew=True)
        self._submitter.begin_batch()
        return stream

    def _feed(self, calls: Iterable[Prepared]) -> Iterator[Key]:
        """The journal shows when an input begins and ends, so one that is cut off is never done."""
        session, name = self._session, None
        failure, cancels = session.failure, session.state.cancels
        state, add = session.state, self._submitter.add
        for stream, terms, call in calls:
            if session.is_closed:
                self._check_open()
            if session.failure and session.failure is not failure:
                self._results.wait_until(lambda: False, 0)
            if state.cancels > cancels:
                raise CancelledError("The run was cancelled while `map` read its input.")
            key = add(stream, terms, call)
            if name is None:
                name = stream.name
                session.write(Feeding(name, finished=False))
                self._submitter.flush()
                session.wake()
            yield key
        if name is not None:
            self._submitter.flush()
            self._submitter.ordering.end_batch()
            session.write(Feeding(name, finished=True))

    def _take(self, feed: Iterator[Key], count: int | None) -> deque[Key]:
        try:
            return deque(itertools.islice(feed, count))
        finally:
            self._submitter.flush()


def _lowered(
    command: Command, args: tuple[Any, ...], kwargs: dict[str, Any], options: TaskOptions
) -> tuple[AnyCallable, dict[str, Any], TaskOptions]:
    """Commands that take no keywords share one function, so that they can be batched."""
    check_calls(command, [kwargs], options)
    if args or kwargs:
        return command, kwargs, options
    function, text = command._as_argument()
    return function, {"command": text}, changed(options, name=options.name or command._name)
