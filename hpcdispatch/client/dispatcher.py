"""The Dispatcher: an Executor whose work outlives it."""

from __future__ import annotations

import atexit
import copy
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from hpcdispatch.client import control
from hpcdispatch.client.client import Client
from hpcdispatch.client.extras import import_extra
from hpcdispatch.client.futures import Sweep, TaskFuture, seconds_to_wait
from hpcdispatch.client.graph import GraphFutures, Targets, TaskGraph
from hpcdispatch.client.location import Name, local_only, locate
from hpcdispatch.client.profiles import as_scheduler, resolve
from hpcdispatch.client.run_config import make_config
from hpcdispatch.client.selection import Selection, TaskChoice
from hpcdispatch.client.slot_client import ChildTasks
from hpcdispatch.client.submit.calls import After, Calls
from hpcdispatch.client.views import notebook
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import DispatchError, UsageError, UsageTypeError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.task import Status, Tasks
from hpcdispatch.options import checked, declared, list_of, stored, text, user_path
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.existing_cluster import Existing
from hpcdispatch.schedulers.local import Local
from hpcdispatch.settings import RunSettings
from hpcdispatch.tasks.code.fresh_import import IN_FRESH_IMPORT
from hpcdispatch.tasks.context import task_runtime
from hpcdispatch.tasks.function import AnyCallable, SlotSetup, pickle_function
from hpcdispatch.tasks.grid import Grid
from hpcdispatch.tasks.parent import Parent
from hpcdispatch.units import Duration, count_of

T = TypeVar("T")
_making_children = threading.Lock()


class Dispatcher(Executor):
    """Runs calls in jobs, and keeps each result in `run_dir`. Calls made again pick up from there.

    `run_dir` may be `host:path`, for a run on a cluster that is reached by ssh.
    `scheduler` may name a profile. Without one it takes the default profile, else the allocation
    that it runs in, else the batch system on PATH, else `Local`. It may also be a cluster
    object of Dask's; `address` names a cluster of Dask or Ray that is running.
    The other keywords are listed in docs/reference/api.md.
    """

    def __init__(
        self,
        run_dir: Name,
        scheduler: Scheduler | str | Sequence[Scheduler | str] | None = None,
        *,
        address: str | None = None,
        initializer: Callable[[], object] | None = None,
        upload_files: Iterable[str | os.PathLike[str]] | None = None,
        progress: bool | None = None,
        remote_python: str | None = None,
        **options: Any,
    ) -> None:
        if IN_FRESH_IMPORT in os.environ:
            raise UsageError("A Dispatcher is not made while a module is imported for comparison.")
        is_on_existing = address is not None or hasattr(scheduler, "scheduler_address")
        if is_on_existing:
            local_only(run_dir, "A Dispatcher on an existing cluster")
        profile = scheduler if isinstance(scheduler, str) else None
        self._location = location = locate(run_dir, remote_python, profile, submits=True)
        self._pid, directory = os.getpid(), location.directory
        parent = None if location.is_remote else task_runtime().as_parent
        if parent and directory.is_at(str(parent.directory.path)):
            self._client, self._calls = _for_children(parent, RunSettings(**options))
            return
        if is_on_existing:
            scheduler, options = _on_existing(directory, scheduler, address, options)
        scheduler, settings, task_options = resolve(location, scheduler, options)
        given = scheduler if isinstance(scheduler, list | tuple) and scheduler else [scheduler]
        config = make_config(location, [as_scheduler(location, each) for each in given], settings)
        if initializer is not None:
            if not callable(initializer):
                raise UsageTypeError(f"initializer={initializer!r:.60} must be a function.")
            pickle_function(initializer)
        uploads = checked("upload_files", list_of(text), upload_files or ())
        paths = [user_path(path).resolve() for path in uploads]
        for path in paths:
            if not path.exists():
                raise UsageError(f"upload_files has {path}, which does not exist. Check the path.")
            if [each.name for each in paths].count(path.name) > 1:
                raise UsageError(f"upload_files has {path.name} twice. Give their folder instead.")
        self._client = client = Client(location, progress=progress)
        client.watcher.outlasts_pause = True
        setup = SlotSetup(initializer, client.connection.upload(paths) if paths else None)
        self._calls = client.calls(config, task_options, setup)
        atexit.register(self._leave_at_exit)

    def options(self, *, after: After = (), **options: Any) -> Dispatcher:
        """A view whose tasks wait for the futures and the names of tasks in `after`, and have
        these options: see docs/reference/api.md."""
        view = copy.copy(self)
        view._calls = self._calls.with_options(after, **options)
        return view

    def submit(self, fn: AnyCallable, /, *args: Any, **kwargs: Any) -> TaskFuture:
        """Have `fn(*args, **kwargs)` run, unless the run has its result already. A future among the
        arguments is waited for, and replaced by its result."""
        return self._calls.submit(fn, args, kwargs)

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
        return self._calls.map(fn, iterables, timeout, buffersize)

    def parameter_sweep(self, fn: AnyCallable, grid: Grid, **constants: Any) -> Sweep:
        """Call `fn` with the keywords of each point: of a dict of lists, a list of dicts, or
        a DataFrame. Each call also gets the `constants`, whole."""
        return self._calls.parameter_sweep(fn, grid, constants)

    def run_graph(
        self, graph: TaskGraph, *, targets: Targets = None, keep_going: bool = True
    ) -> GraphFutures:
        """Submit the targets and all that they need, or else every node. Without `keep_going`, no
        task starts after one has failed."""
        return self._calls.run_graph(graph, targets, keep_going)

    def add_pool(self, scheduler: Scheduler | str) -> None:
        """Let the run's tasks, waiting ones too, also go to such jobs."""
        self._calls.check_open()
        location, settings = self._location, self._calls.submitter.settings
        config = make_config(location, [as_scheduler(location, scheduler)], settings)
        self._calls.submitter.add_pools(config.pools)

    def joblib(self) -> Any:
        """A backend for `joblib.parallel_config`, on which each call is a task of this run."""
        import_extra("joblib", "Dispatcher.joblib", "joblib")
        from hpcdispatch.adapters.joblib import Backend

        return Backend(self)

    @property
    def _max_workers(self) -> int:
        """By this name, `dask.compute` asks an Executor how many calls to submit ahead."""
        return 2 * self._calls.capacity()

    def futures(self, name: str | None = None) -> list[TaskFuture]:
        """Futures for the run's tasks, or those of one name, earlier Dispatchers' too."""
        return [self._calls.results.future(task) for task in self._follow(name)]

    def wait(self, name: str | None = None, timeout: Duration | None = None) -> None:
        """Wait until the run's tasks, or those of one name, have settled, well or not."""
        seconds = seconds_to_wait(timeout)
        tasks = self._follow(name, Status.OPEN, timeout=seconds)
        left = len(tasks)

        def have_settled() -> bool:
            nonlocal left
            while left and tasks[left - 1].status is not Status.OPEN:
                left -= 1
            return not left

        self._calls.results.wait_until(have_settled, seconds)

    def _follow(self, name: str | None, *statuses: Status, timeout: float | None = None) -> Tasks:
        """Await the run's tasks, leaving its pools and settings as they are."""
        with (connection := self._client.connection).lock:
            connection.refresh(timeout=timeout)
            tasks = self._calls.submitter.tasks(name, *statuses)
            if tasks.with_status(Status.OPEN) and not connection.is_closed:
                connection.register()
            self._client.watcher.follow(tasks)
            return tasks

    def cancel(self, name: str | TaskChoice = None) -> None:
        """Cancel the run's unfinished tasks, running ones too: all, those of one name, or those
        of a future, a sweep or a list of futures."""
        self._calls.submitter.flush()
        if self._client.is_in_task and isinstance(name, str | None):
            name = [future for future in self.futures(name) if not future.done()]
        control.cancel(
            self._client, Selection(name) if isinstance(name, str) else Selection(task=name)
        )
        self._client.watcher.catch_up()

    def detach(self) -> None:
        """Stop waiting, and let the run go on. Returns once a job is queued."""
        atexit.unregister(self._leave_at_exit)
        self._calls.submitter.report()
        try:
            self._client.detach()
        except DispatchError as failure:
            self._calls.results.shown = failure
            self._client.finish()
            raise

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. If the run stops, and nothing has shown why yet, this raises."""
        client = self._client
        self._calls.submitter.report()
        if cancel_futures:
            control.cancel_waiting(client)
        client.close()
        if not wait or client.connection.is_disconnected:
            return
        atexit.unregister(self._leave_at_exit)
        client.finish()
        if failed := min(client.watcher.failed, client.state.table.totals[Status.FAILED]):
            failures = count_of(failed, "task")
            say(f"{failures} failed. See why with `hpcdispatch logs {client.connection} --failed`.")
        if client.watcher.failure and client.watcher.failure is not self._calls.results.shown:
            self._calls.results.shown = client.watcher.failure
            raise client.watcher.failure

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt) or (error and self._client.is_in_task):
            self._client.interrupt()
            return False
        self._client.watcher.catch_up()
        left = len(self._client.watcher.awaited)
        if left and not (self._client.connection.is_disconnected or self._client.is_in_task):
            after = f"After {error!r:.200}, still waiting" if error else "Waiting"
            say(f"{after} for {count_of(left, 'task')}. Ctrl-C stops the waiting.")
        try:
            self.shutdown()
        except DispatchError as failure:
            if error is None:
                raise
            say(str(failure))
        return False

    def _leave_at_exit(self) -> None:
        if os.getpid() != self._pid or self._client.connection.is_disconnected:
            return
        was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        if was_interrupted and not notebook.cell_number():
            self._client.interrupt()
            return
        try:
            self.detach()
        except DispatchError as failure:
            say(str(failure))

    if not TYPE_CHECKING:  # Or type checkers would accept any attribute.

        def __getattr__(self, name: str) -> NoReturn:
            # That is the first thing that joblib asks of a backend.
            hint = " For joblib, pass backend=d.joblib()." * (name == "nesting_level")
            raise AttributeError(
                f"A Dispatcher has no attribute {name!r}.{hint}", name=name, obj=self
            )

        def __setattr__(self, name: str, value: object) -> None:
            if name in declared(RunSettings):
                raise UsageError(f"{name} cannot be changed. Make a new Dispatcher with {name}=...")
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Dispatcher({str(self._location.id)!r})"

    def _repr_html_(self) -> str:
        return notebook.status_html(repr(self), self._location.status())


def calls_of(dispatcher: Dispatcher) -> Calls:
    return dispatcher._calls


_outside_a_run: Dispatcher | None = None


def dispatcher_for_children() -> Dispatcher:
    """See `CurrentTask.dispatcher`."""
    global _outside_a_run
    if parent := task_runtime().as_parent:
        return Dispatcher(parent.directory.path)
    if not _outside_a_run or _outside_a_run._client.connection.is_closed:
        folder = tempfile.mkdtemp(prefix="hpcdispatch-run-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        _outside_a_run = Dispatcher(folder, Local(), idle_timeout="10s", progress=False)
        atexit.register(_outside_a_run.cancel)
    return _outside_a_run


def _for_children(parent: Parent, settings: RunSettings) -> tuple[Client, Calls]:
    """The parts of a Dispatcher that a task opens on its own run. All such share their children."""
    if parent.pid != os.getpid():
        raise UsageError("Only a task's own process can submit to its run, and this is a fork.")
    with _making_children:
        if not isinstance(children := (task := task_runtime()).children, ChildTasks):
            children = task.children = ChildTasks(parent)
    given = stored(settings)
    if "on_code_change" in given:
        children.calls.submitter.guard.policy = settings.on_code_change
    return children.client, children.calls.with_options(max_retries=given.get("max_retries"))


def _on_existing(
    directory: RunDirectory, cluster: Any, address: str | None, options: dict[str, Any]
) -> tuple[Scheduler, dict[str, Any]]:
    """The scheduler and options for an existing cluster. It supplies only cores, so our own traffic
    goes over Dask whatever its engine is."""
    if cluster is not None and address is not None:
        raise UsageError("A Dispatcher takes a scheduler or an address, not both. Drop one.")
    engine = RunSettings(**options).backend
    address = cluster.scheduler_address if address is None else address
    existing = Existing.found_at(address, engine, getattr(cluster, "security", None), directory)
    return existing, {"idle_timeout": "5s", **options, "backend": "dask"}
