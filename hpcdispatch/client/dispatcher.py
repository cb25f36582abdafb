"""The Dispatcher: an Executor whose work outlives it."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, Literal

from hpcdispatch.client import control, leaving
from hpcdispatch.client.futures import Results, TaskFuture, seconds_to_wait
from hpcdispatch.client.profiles import resolve, usable_scheduler
from hpcdispatch.client.run_config import make_ask
from hpcdispatch.client.selection import named_tasks
from hpcdispatch.client.session import Session
from hpcdispatch.client.submit.calls import Calls
from hpcdispatch.client.submit.submitter import Submitter
from hpcdispatch.client.views import notebook
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.status import read_status
from hpcdispatch.errors import DispatchError, UsageError, UsageTypeError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.state import Status, Task
from hpcdispatch.options import checked, list_of, restored, text, user_path
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.existing import Existing
from hpcdispatch.settings import RunSettings
from hpcdispatch.tasks.code.fresh_import import IN_FRESH_IMPORT
from hpcdispatch.tasks.function import SlotSetup, pickle_function
from hpcdispatch.tasks.inputs.declared import upload
from hpcdispatch.units import Duration, count_of


class Dispatcher(Calls):
    """Runs calls in jobs, and keeps each result in `run_dir`. Calls made again pick up from there.

    `scheduler` may name a profile. Without one it takes the default profile, else the allocation
    that it runs in, else the batch system on PATH, else `Local`. It may also be a cluster
    object of Dask's; `address` names a cluster of Dask or Ray that is running.
    The other keywords are listed in docs/reference.md.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        scheduler: Scheduler | str | Sequence[Scheduler | str] | None = None,
        *,
        address: str | None = None,
        initializer: Callable[[], object] | None = None,
        upload_files: Iterable[str | os.PathLike[str]] | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> None:
        if IN_FRESH_IMPORT in os.environ:
            raise UsageError("A Dispatcher is not made while a module is imported for comparison.")
        directory = RunDirectory(run_dir)
        if address is not None or hasattr(scheduler, "scheduler_address"):
            scheduler, options = _on_existing(directory, scheduler, address, options)
        scheduler, settings, task_options = resolve(scheduler, options)
        given = scheduler if isinstance(scheduler, list | tuple) and scheduler else [scheduler]
        directory.check_usable()
        asked = make_ask(directory, list(map(usable_scheduler, given)), settings)
        if initializer is not None:
            if not callable(initializer):
                raise UsageTypeError(f"initializer={initializer!r:.60} must be a function.")
            pickle_function(initializer)
        paths = [
            user_path(path).resolve()
            for path in checked("upload_files", list_of(text), upload_files or ())
        ]
        for path in paths:
            if not path.exists():
                raise UsageError(f"upload_files has {path}, which does not exist. Check the path.")
            if [each.name for each in paths].count(path.name) > 1:
                raise UsageError(f"upload_files has {path.name} twice. Give their folder instead.")
        session = Session(directory.create(), progress)
        setup = SlotSetup(initializer, upload(paths, directory.uploads) if paths else None)
        results = Results(session, settings.file_latency)
        super().__init__(Submitter(session, asked, setup), results, task_options)
        self._pid = os.getpid()
        atexit.register(self._leave_at_exit)

    def add_pool(self, scheduler: Scheduler | str) -> None:
        """Let the run's tasks, waiting ones too, also go to such jobs."""
        self._check_open()
        settings = restored(RunSettings, self._submitter.asked.settings)
        asked = make_ask(self._session.directory, [usable_scheduler(scheduler)], settings)
        self._submitter.add_pools(asked.pools)

    def futures(self, name: str | None = None) -> list[TaskFuture]:
        """Futures for the run's tasks, or those of one name, earlier Dispatchers' too."""
        return [self._results.future(task) for task in self._follow(name)]

    def wait(self, name: str | None = None, timeout: Duration | None = None) -> None:
        """Wait until the run's tasks, or those of one name, have settled, well or not."""
        patience, unsettled = seconds_to_wait(timeout), self._follow(name)

        def have_settled() -> bool:
            while unsettled and unsettled[-1].status is not Status.OPEN:
                unsettled.pop()
            return not unsettled

        self._results.wait_until(have_settled, patience)

    def _follow(self, name: str | None) -> list[Task]:
        """The run keeps the pools and settings that it has: only submitting changes those."""
        with self._session.lock:
            tasks = named_tasks(self._session.replay.refresh().state, name)
            if any(task.status is Status.OPEN for task in tasks) and not self._session.is_closed:
                self._session.register()
            self._session.follow(tasks)
            return tasks

    def cancel(self, name: str | None = None) -> None:
        """Withdraw the run's unfinished tasks, or those of one name, running ones too."""
        control.cancel(self._session, name)
        self._session.catch_up()

    def detach(self) -> None:
        """Stop waiting, and let the run go on. Returns once a job is queued."""
        atexit.unregister(self._leave_at_exit)
        self._submitter.report()
        try:
            leaving.detach(self._session)
        except DispatchError as failure:
            self._results.shown = failure
            leaving.finish(self._session)
            raise

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. If the run stops, and nothing has shown why yet, this raises."""
        session = self._session
        self._submitter.report()
        if cancel_futures:
            control.cancel_waiting(session)
        session.close()
        if not wait or session.has_departed:
            return
        atexit.unregister(self._leave_at_exit)
        leaving.finish(session)
        if failed := min(session.failed, session.state.totals[Status.FAILED]):
            failures = count_of(failed, "task")
            say(f"{failures} failed. See why with `hpcdispatch logs {session.directory} --failed`.")
        if session.failure and session.failure is not self._results.shown:
            self._results.shown = session.failure
            raise session.failure

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt):
            leaving.interrupt(self._session)
            return False
        self._session.catch_up()
        if (left := len(self._session.awaited)) and not self._session.has_departed:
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
        if os.getpid() != self._pid or self._session.has_departed:
            return
        was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        if was_interrupted and not notebook.cell_number():
            leaving.interrupt(self._session)
            return
        try:
            self.detach()
        except DispatchError as failure:
            say(str(failure))

    def __repr__(self) -> str:
        return f"Dispatcher({str(self._session.directory.path)!r})"

    def _repr_html_(self) -> str:
        return notebook.status_html(repr(self), read_status(self._session.directory, None))


def _on_existing(
    directory: RunDirectory, cluster: Any, address: str | None, options: dict[str, Any]
) -> tuple[Scheduler, dict[str, Any]]:
    """Its workers only lend their room, so our own links go over Dask whatever its engine is."""
    if cluster is not None and address is not None:
        raise UsageError("A Dispatcher takes a scheduler or an address, not both. Drop one.")
    engine = RunSettings(**options).backend
    address = cluster.scheduler_address if address is None else address
    existing = Existing._found_at(address, engine, getattr(cluster, "security", None), directory)
    return existing, {"idle_timeout": "5s", **options, "backend": "dask"}
