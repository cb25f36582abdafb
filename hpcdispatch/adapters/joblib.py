"""A joblib backend. Each call is a task, and a batch only says how many are submitted ahead."""

import functools
import math
import multiprocessing
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import Queue, SimpleQueue
from types import MethodType
from typing import Any

from joblib import parallel_config
from joblib._parallel_backends import FallbackToBackend, ParallelBackendBase, SequentialBackend

from hpcdispatch.adapters.wrapper import Wrapper
from hpcdispatch.client.dispatcher import Dispatcher, calls_of
from hpcdispatch.client.futures import TaskFuture, task_of
from hpcdispatch.errors import TaskTimeoutError
from hpcdispatch.tasks.function import AnyCallable, Args, function_name, shared
from hpcdispatch.tasks.process_settings import adopt_settings, current_settings
from hpcdispatch.tasks.values import Keyed

#: joblib submits two batches for each worker. Each should outlast the way to a node and back.
_BATCH_SECONDS = 1.0
_MAX_CALLS_AHEAD, _MAX_FUNCTIONS = 20_000, 32
#: Arguments of scikit-learn's that are only for its messages and callbacks. They count the whole
#: search, or hold a random id, so they are no part of a key.
_BOOKKEEPING = ("candidate_progress", "split_progress", "verbose", "caller", "callback_ctx")


class Backend(ParallelBackendBase):  # type: ignore[misc]
    """What `Dispatcher.joblib` returns. Any number of `Parallel` objects may use it at once."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, dispatcher: Dispatcher, nesting_level: int | None = None) -> None:
        super().__init__(nesting_level)
        self._dispatcher, self._calls = dispatcher, calls_of(dispatcher)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 has no meaning. Give -1 for the whole pool.")
        if n_jobs and n_jobs > 0:
            return n_jobs
        # With one worker, joblib would make the calls in this process.
        return max(2, self._calls.capacity() + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int = -1, parallel: Any = None, **_: object) -> int:
        if n_jobs == 1:
            raise FallbackToBackend(SequentialBackend(self.nesting_level))
        raise FallbackToBackend(DispatcherBackend(self._dispatcher, self.nesting_level))


class DispatcherBackend(Backend):
    """The backend of one `Parallel`."""

    def configure(self, n_jobs: int = -1, parallel: Any = None, **options: Any) -> int:
        self.parallel, self._n_jobs = parallel, self.effective_n_jobs(n_jobs)
        self._large = options.get("max_nbytes") or math.inf
        return self._n_jobs

    def start_call(self) -> None:
        self._calls.check_open()
        # After an error, joblib would take the last loop's unsent batches for this one's.
        self.parallel._ready_batches = Queue()
        # joblib's own clock would count the wait in the queue.
        self._timeout, self.parallel.timeout = self.parallel.timeout, None
        is_limited = self._n_jobs < self._calls.capacity()
        self._limited = self._calls.with_options(
            time_limit=None if self._timeout is None else f"{max(self._timeout, 0.001):f}s",
            max_running=self._calls.call_options.options.max_running
            or (self._n_jobs if is_limited else None),
        )
        self._functions: dict[object, tuple[object, Callable[..., TaskFuture]]] = {}
        self._arrays: dict[int, tuple[weakref.ref[Any], object]] = {}
        self._unfinished: set[_Batch] = set()
        self._call_seconds = math.inf
        self._submitting, self._is_aborted = threading.RLock(), False
        self._callbacks = _CallbackThread()

    def stop_call(self) -> None:
        self.parallel.timeout = self._timeout
        self._callbacks.stop()

    def compute_batch_size(self) -> int:
        size = min(_BATCH_SECONDS / self._call_seconds, _MAX_CALLS_AHEAD / self._n_jobs)
        # A site may give whole nodes to jobs that have asked for less.
        jobs = [*self._calls.results.connection.state.jobs.values()]
        cores = sum(job.cores for job in jobs if not job.gone)
        return max(1, int(size), cores // self._n_jobs)

    def submit(self, func: Any, callback: Callable[["_Batch"], object]) -> "_Batch":
        batch, began = _Batch(len(func)), time.perf_counter()
        self._unfinished.add(batch)
        batch.add_done_callback(functools.partial(self._callbacks.put, callback))
        try:
            with self._submitting:
                for call in () if self._is_aborted else func.items:
                    batch.add(self._submit_call(*call))
        except Exception as error:  # On the callbacks' thread, nobody would hear of it.
            batch.end(error)
        batch.seconds_to_submit = time.perf_counter() - began
        return batch

    def _submit_call(self, function: Any, args: Args, kwargs: dict[str, Any]) -> TaskFuture:
        # scikit-learn wraps each call, to pass on its configuration and the warning filters.
        is_wrapped = type(function).__module__ == "sklearn.utils.parallel"
        inner = function.function if is_wrapped else function
        name = function_name(inner)
        if str(getattr(inner, "__module__", "")).startswith("sklearn."):
            kwargs = _without_bookkeeping(kwargs)
            name = f"{type(args[0]).__name__}.{name}" if args and hasattr(args[0], "fit") else name
        # Each look at a method makes a new object.
        place = (
            (id(inner.__self__), inner.__func__) if type(inner) is MethodType else id(inner),
            name,
        )
        if place not in self._functions:
            if len(self._functions) >= _MAX_FUNCTIONS:
                self._functions.clear()
            run = functools.partial(call_in_worker, self.get_nested_backend()[0], function)
            wrapper = Wrapper(inner, run, getattr(function, "config", None) if is_wrapped else None)
            calls = self._limited.with_options(name=self._calls.call_options.options.name or name)
            self._functions[place] = inner, calls.submitting(wrapper)
        _, submit = self._functions[place]
        return submit(tuple(map(self._share, args)), {k: self._share(v) for k, v in kwargs.items()})

    def _share(self, value: Any) -> object:
        """As with joblib's memory maps, a large array is read once in each call of `Parallel`."""
        if not (type(value).__weakrefoffset__ and _size_of(value) >= self._large):
            return value
        if (known := self._arrays.get(id(value))) and known[0]() is value:
            return known[1]
        if (stored := shared(self._calls.results.connection.blobs, value)) is not value:
            self._arrays[id(value)] = weakref.ref(value), stored
        return stored

    def retrieve_result_callback(self, out: "_Batch") -> list[Any]:
        try:
            out.result()
        except TaskTimeoutError as error:
            if self._timeout is None:
                raise
            raise multiprocessing.TimeoutError(
                f"A call ran past the timeout of {self._timeout} s."
            ) from error
        self._unfinished.discard(out)
        outcomes = (task_of(future).outcome for future in out.futures)
        seconds = sum(each.seconds or 0 for each in outcomes if each) + out.seconds_to_submit
        self._call_seconds = max(seconds / len(out.futures), 1e-6)
        return [future.result() for future in out.futures]

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if isinstance(sys.exc_info()[1], KeyboardInterrupt | SystemExit):
            return  # The run goes on, as it does for any other client.
        with self._submitting:
            self._is_aborted = True
            futures = [each for batch in [*self._unfinished] for each in batch.futures]
        if unfinished := [future for future in futures if not future.done()]:
            self._dispatcher.cancel(unfinished)


class _Batch(Future[None]):
    """Done when all its tasks are, or as soon as one has failed."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.futures: list[TaskFuture] = []
        self.seconds_to_submit = 0.0
        self._left, self._counting = size, threading.RLock()

    def add(self, future: TaskFuture) -> None:
        self.futures.append(future)
        future.add_done_callback(self._count)

    def _count(self, future: Future[Any]) -> None:
        error = _error_of(future)
        with self._counting:
            self._left -= 1
            if error or not self._left:
                self.end(error)

    def end(self, error: BaseException | None) -> None:
        with self._counting:
            if not self.done():
                self.set_exception(error) if error else self.set_result(None)


def _error_of(future: Future[Any]) -> BaseException | None:
    try:
        return future.exception()
    except Exception as cancelled:
        return cancelled


class _CallbackThread:
    """joblib's callback submits the next batch. A stored result is there at once, so on the
    caller's thread that would recurse through the whole loop."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        threading.Thread(target=self._run, args=[current_settings()], daemon=True).start()

    def put(self, callback: Callable[[Any], object], batch: object) -> None:
        self._queue.put(functools.partial(callback, batch))

    def stop(self) -> None:
        self._queue.put(None)

    def _run(self, settings: dict[str, Any]) -> None:
        adopt_settings(settings)  # Tasks get their submitter's, and some belong to a thread.
        while callback := self._queue.get():
            callback()


def call_in_worker(nested: Any, function: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
    """Part of the run format."""
    with parallel_config(backend=nested, n_jobs=None):
        return function(*args, **kwargs)


def _without_bookkeeping(kwargs: dict[str, Any]) -> dict[str, Any]:
    if not getattr(kwargs.get("callback_ctx"), "_callbacks", True):
        # Nobody listens, and each call would carry a tree with a node for every other.
        kwargs = {k: v for k, v in kwargs.items() if k not in ("caller", "callback_ctx")}
    return {k: Keyed(None, v) if k in _BOOKKEEPING else v for k, v in kwargs.items()}


def _size_of(value: object) -> float:
    """About how many bytes an array, a table or a sparse matrix has."""
    shape = getattr(value, "shape", None)
    is_array = isinstance(shape, tuple) and all(isinstance(each, int) for each in shape)
    return getattr(value, "nbytes", None) or 8 * math.prod(shape or ()) if is_array else 0
