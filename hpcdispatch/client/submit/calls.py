"""The ways to submit calls, for a Dispatcher and for the command line."""

from __future__ import annotations

import functools
import itertools
import os
import time
import traceback
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from hpcdispatch.client.futures import Results, Sweep, TaskFuture
from hpcdispatch.client.graph import GraphFutures, GraphPlan, Targets, TaskGraph
from hpcdispatch.client.submit.checks import check_calls
from hpcdispatch.client.submit.row_options import for_parameters, texts_of
from hpcdispatch.client.submit.submitter import Submitter
from hpcdispatch.client.submit.task_files import files_of
from hpcdispatch.client.submit.templates import CallOptions, Prepared, TaskTemplate
from hpcdispatch.errors import DispatchError, UsageError, UsageTypeError
from hpcdispatch.journal.records import InputProgress, Key, size_of
from hpcdispatch.journal.task import Tasks
from hpcdispatch.limits import limits_behind
from hpcdispatch.options import changed, stored
from hpcdispatch.resources import Demand
from hpcdispatch.schedulers import limits_of
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.command import Command, spec_of
from hpcdispatch.tasks.function import AnyCallable, Args, name_arguments, shared
from hpcdispatch.tasks.grid import Grid, points
from hpcdispatch.tasks.placeholders import names_in
from hpcdispatch.tasks.site import Site
from hpcdispatch.tasks.values import Promise

T = TypeVar("T")
After = Iterable[Promise | str] | Promise | str
_MAX_CHECKED_RANGE = 100_000
#: Calls are held from their check until they are added. Beyond this size, they are prepared twice.
_MAX_HELD_BYTES, _CALL_BYTES = 2**25, 500
_KEYS_AT_ONCE = 1500


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # They hold what has filled the memory.
        raise DispatchError(
            f"This process ran out of memory while it submitted calls.{limits_behind(repr(error))} "
            "Those that it had submitted are kept. Give a sweep a dict of lists and `map` a "
            "generator, which are never held whole, or let each task cover several points."
        ) from None


class Calls:
    """Submits calls with one set of options. `Dispatcher` documents the methods."""

    def __init__(self, submitter: Submitter, results: Results, call_options: CallOptions) -> None:
        self.submitter, self.results, self.call_options = submitter, results, call_options
        self._connection, self._watcher = results.connection, results.watcher
        self._site = results.connection.site

    def with_options(self, after: After = (), /, **options: Any) -> Calls:
        after = after.values() if isinstance(after, GraphFutures) else after
        is_one = isinstance(after, Promise | str) or not isinstance(after, Iterable)
        earlier: list[Any] = [after] if is_one else list(cast(Iterable[Any], after))
        for each in earlier:
            if not isinstance(each, Promise | str):
                raise UsageTypeError(
                    f"after takes futures, sweeps and names of tasks of this run, not {each!r:.60}."
                )
        submitter, own = self.submitter, self.call_options
        keys = submitter.keys_of(each for each in earlier if isinstance(each, Promise))
        stages = {each: submitter.tasks_named(each) for each in earlier if isinstance(each, str)}
        merged = own.extended(changed(own.options, **options), keys, stages)
        return Calls(submitter, self.results, merged)

    def with_all(self, options: TaskOptions) -> Calls:
        return Calls(self.submitter, self.results, self.call_options.extended(options))

    def submit(self, fn: AnyCallable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TaskFuture:
        self.check_open()
        call_options = self.call_options
        fn, options = for_parameters(fn, call_options.options, [kwargs])
        if options is not call_options.options:
            call_options = call_options.extended(options)
        if isinstance(fn, Command):
            self.submitter.check_programs(fn, [kwargs], options)
            fn, kwargs, options = _as_shared_function(self._site, fn, args, kwargs, options)
        return self._submit(self.submitter.template(fn, options), call_options, args, kwargs)

    def submitting(self, fn: AnyCallable) -> Callable[[Args, dict[str, Any]], TaskFuture]:
        """`submit` for many calls of one function, which is pickled only once."""
        self._check_open_for_many()
        template = self.submitter.template(fn, self.call_options.options)
        return functools.partial(self._submit, template, self.call_options)

    def _submit(
        self, template: TaskTemplate, call_options: CallOptions, args: Args, kwargs: dict[str, Any]
    ) -> TaskFuture:
        with self._connection.mutex:
            self.submitter.begin_batch(is_single=True)
        self._prefetch(template, call_options, [(args, kwargs)])
        prepared = self.submitter.prepare(template, call_options, args, kwargs)
        with self._connection.mutex:
            key = self.submitter.add(*prepared)
            self.submitter.flush()
            self.submitter.order.end_batch()
            return self.results.future(self._connection.state.table[key])

    def _prefetch(
        self,
        template: TaskTemplate,
        call_options: CallOptions,
        calls: Iterable[tuple[Args, dict[str, Any]]],
    ) -> None:
        function, options = template.function, call_options.options
        if call_options.has_details or function.has_stdout:
            params = (name_arguments(function.parameters, *call) for call in calls)
            self._site.prefetch(files_of(self._site, function.callable, options, p) for p in params)

    def capacity(self) -> int:
        """How many such tasks the run's pools hold at once, when they have all their jobs."""
        demand, pools = Demand.of(stored(self.call_options.options)), self.submitter.config.pools
        return max(1, sum(pool.size.count(demand) * limits_of(pool).max_jobs for pool in pools))

    def run_graph(self, graph: TaskGraph, targets: Targets, keep_going: bool) -> GraphFutures:
        self._check_open_for_many()
        submitter = self.submitter
        self._site.clear_cache()
        plan = GraphPlan(graph, targets, self.call_options.options, self._site)
        halt_group = "" if keep_going else os.urandom(8).hex()
        templates: dict[tuple[int, str], TaskTemplate] = {}
        options = plan.options
        calls = []
        for node in plan.nodes:
            try:
                submitter.keys_of(plan.futures.get(node, ()))
                fn, options[node] = for_parameters(node.fn, options[node], [node.kwargs])
                kwargs, common = node.kwargs, options[node]
                if isinstance(fn, Command):
                    if plan.is_root(node):
                        submitter.check_programs(fn, [kwargs], common)
                    fn, kwargs, common = _as_shared_function(
                        self._site, fn, node.args, kwargs, common
                    )
                if (like := (id(fn), repr(common))) not in templates or fn is not node.fn:
                    templates[like] = submitter.template(fn, common, halt_group=halt_group)
            except UsageError as error:
                raise type(error)(f"In the node {node.name!r}: {error}") from None
            calls.append((node, templates[like], kwargs))
        submitter.begin_batch()
        plan.check_inputs(submitter.order.files)

        def prepared() -> Iterator[Prepared]:
            for node, template, kwargs in calls:
                after = submitter.keys_of(plan.after[node])
                call_options = self.call_options.extended(options[node], after, node=node.name)
                yield submitter.prepare(template, call_options, node.args, kwargs)

        keys = []
        try:
            for place, key in enumerate(self._add_all(prepared())):
                plan.nodes[place].bind(key, self._connection.state.first_keys)
                keys.append(key)
        finally:
            submitter.flush()
            for node in plan.nodes:
                node.bind(Key())
        tasks, future = self._connection.state.table, self.results.future
        pairs = zip(plan.nodes, keys, strict=True)
        return GraphFutures((node.name, future(tasks[key])) for node, key in pairs)

    @_explaining_lack_of_memory()
    def map(
        self,
        fn: Callable[..., T],
        iterables: Sequence[Iterable[Any]],
        timeout: float | None,
        buffersize: int | None,
    ) -> Iterator[T]:
        if buffersize is not None and (not isinstance(buffersize, int) or buffersize < 1):
            kind = UsageError if isinstance(buffersize, int) else UsageTypeError
            raise kind(f"buffersize={buffersize!r} must be None, or a whole number above 0.")
        deadline = None if timeout is None else time.monotonic() + timeout
        is_repeatable = all(map(_is_repeatable, iterables))
        is_lazy = bool(buffersize) or not is_repeatable
        template = self._open_template(fn, self.call_options.options, is_lazy=is_lazy)
        prepare, call_options = self.submitter.prepare, self.call_options
        if not is_lazy:
            self._prefetch(template, call_options, ((a, {}) for a in zip(*iterables, strict=False)))

        def prepared() -> Iterator[Prepared]:
            for args in zip(*iterables, strict=False):
                yield prepare(template, call_options, args, {})

        # What is in memory anyway is checked whole, so that a bad item submits nothing.
        if not buffersize and any(map(self._is_checked_whole, iterables)):
            keys = self._add_all(self._checked(prepared, is_repeatable=is_repeatable))
        else:
            keys = self._add_all(prepared())
        first = self._take(keys, buffersize)

        def results() -> Iterator[T]:
            value, tasks = self.results.value, first
            while buffersize and tasks:
                ahead = array("I")
                for task in tasks:
                    self.results.settled(task, deadline)
                    ahead.extend(self._take(keys, 1).numbers)
                    yield value(task)
                tasks = Tasks(tasks.table, ahead)
            yield from self.results.values(tasks, deadline)

        return results()

    def _is_checked_whole(self, iterable: object) -> bool:
        if isinstance(iterable, range):  # No item is bad, but a stored task may be outdated.
            return bool(self._connection.state.table) and not iterable[_MAX_CHECKED_RANGE:]
        return isinstance(iterable, Sized)

    @_explaining_lack_of_memory()
    def parameter_sweep(
        self, fn: AnyCallable, grid: Grid, constants: Mapping[str, Any] = {}
    ) -> Sweep:
        rows = points(grid).with_constants(constants)
        fn, options = for_parameters(fn, self.call_options.options, rows)
        template = self._open_template(fn, options)
        call_options = self.call_options.extended(options)
        check_calls(fn, rows, options)
        self.submitter.check_programs(fn, rows, options)
        self._prefetch(template, call_options, (((), row) for row in rows))
        prepare, blobs = self.submitter.prepare, self._connection.blobs
        # Placeholders need the values themselves.
        is_filled = template.function.is_command or names_in(texts_of(options), constants)
        once = {} if is_filled else {name: shared(blobs, v) for name, v in constants.items()}

        def prepared() -> Iterator[Prepared]:
            for row in rows:
                yield prepare(template, call_options, (), row | once if once else row)

        calls = self._checked(prepared, is_repeatable=True)
        return Sweep(self.results, self._take(self._add_all(calls), None))

    def _checked(
        self, prepared: Callable[[], Iterator[Prepared]], *, is_repeatable: bool
    ) -> Iterable[Prepared]:
        """The calls, once all of them have been prepared and compared with the stored tasks."""
        calls, held, size = prepared(), [], 0
        for each in calls:
            held.append(each)
            size += _CALL_BYTES + size_of(each[2].arguments)
            if size > _MAX_HELD_BYTES and is_repeatable:
                self.submitter.check_batch(itertools.chain(held, calls))
                self.submitter.order.files.forget_plans()
                return prepared()
        self.submitter.check_batch(held)
        return held

    def check_open(self) -> None:
        self.submitter.check_open()
        self._connection.check()

    def _check_open_for_many(self) -> None:
        self.check_open()
        if self.call_options.options.key is not None:
            raise UsageError("options(key=...) names one task, so use it with submit only.")

    def _open_template(
        self, fn: AnyCallable, options: TaskOptions, *, is_lazy: bool = False
    ) -> TaskTemplate:
        self._check_open_for_many()
        template = self.submitter.template(fn, options, renew=True)
        self.submitter.begin_batch(is_lazy=is_lazy)
        return template

    def _add_all(self, calls: Iterable[Prepared]) -> Iterator[Key]:
        """Add the calls, recording the input's start and end: a cut-off one is never done."""
        connection, watcher, name = self._connection, self._watcher, None
        failure, cancels = watcher.failure, connection.state.cancels
        state, add = connection.state, self.submitter.add
        for template, call_options, call in calls:
            if connection.is_closed:
                self.check_open()
            if watcher.failure and watcher.failure is not failure:
                self.results.wait_until(lambda: False, 0)
            if state.cancels > cancels:
                raise CancelledError("The run was cancelled while `map` read its input.")
            key = add(template, call_options, call)
            if name is None:
                name = template.name
                connection.append(InputProgress(name, finished=False))
                self.submitter.flush()
                watcher.wake()
            yield key
        if name is not None:
            self.submitter.flush()
            self.submitter.order.end_batch()
            connection.append(InputProgress(name, finished=True))

    def _take(self, keys: Iterator[Key], count: int | None) -> Tasks:
        keys, table = itertools.islice(keys, count), self._connection.state.table

        def numbers() -> Iterator[Sequence[int]]:
            while some := list(itertools.islice(keys, _KEYS_AT_ONCE)):
                with self._connection.mutex:
                    self.submitter.flush()
                    tasks = table.with_keys(some)
                yield tasks.numbers

        try:
            return Tasks(table, itertools.chain.from_iterable(numbers()))
        finally:
            self.submitter.flush()


def _is_repeatable(iterable: object) -> bool:
    """Whether it is known to give the same items twice."""
    kind = type(iterable)
    is_array = (kind.__module__, kind.__name__) == ("numpy", "ndarray")
    return is_array or kind in (list, tuple, range, set, frozenset, dict)


def _as_shared_function(
    site: Site, command: Command, args: Args, kwargs: dict[str, Any], options: TaskOptions
) -> tuple[AnyCallable, dict[str, Any], TaskOptions]:
    """The call as one of a function that commands without keywords share, to be batched."""
    check_calls(command, [kwargs], options)
    if args or kwargs:
        return command, kwargs, options
    function, text = spec_of(command).as_argument(site.cwd)
    return function, {"command": text}, changed(options, name=options.name or spec_of(command).name)
