"""A run, seen from any process on any host."""

import os
from concurrent import futures
from typing import Any

from hpcdispatch.client import control
from hpcdispatch.client.client import open_client
from hpcdispatch.client.futures import seconds_to_wait
from hpcdispatch.client.views import notebook
from hpcdispatch.client.views.columns import to_dataframe
from hpcdispatch.client.views.rows import Rows
from hpcdispatch.client.views.status import read_status
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Closed
from hpcdispatch.journal.task import Status
from hpcdispatch.units import Duration


class Run:
    """A run, from any process. Reading never waits, and `name` picks the tasks of one name."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self._directory = RunDirectory(run_dir).check()

    def status(self, name: str | None = None) -> dict[str, Any]:
        """What `hpcdispatch status --json` prints."""
        return read_status(self._directory, name)

    def results(self, name: str | None = None) -> list[dict[str, Any]]:
        """A row for each task in the order of submission, unfinished ones too."""
        return list(Rows(self._directory, name))

    def to_dataframe(self, name: str | None = None) -> Any:
        return to_dataframe(Rows(self._directory, name))

    def wait(self, name: str | None = None, timeout: Duration | None = None) -> dict[str, Any]:
        """Wait for the tasks to settle, keeping a manager alive meanwhile. Returns the status."""
        seconds = seconds_to_wait(timeout)
        with open_client(self._directory) as client:
            with client.connection.lock:
                if tasks := client.state.table.named(name, Status.OPEN):
                    client.connection.append(Closed())  # So that a stand-in manager stays.
                client.watcher.follow(tasks)
            watcher = client.watcher
            if not watcher.wait_until(lambda: not (watcher.awaited or watcher.failure), seconds):
                raise futures.TimeoutError
            client.watcher.wait_for_shutdown()
        return self.status(name)

    def resume(self, name: str | None = None) -> None:
        """Retry failed tasks, undo a cancel, or go on after a stop. Returns once a job is in."""
        with open_client(self._directory) as client:
            control.resume(client, name)
            client.detach()

    def cancel(self, name: str | None = None, *, failed: bool = False) -> None:
        """Withdraw the unfinished tasks, and the jobs if that leaves them nothing to do.

        With `failed`, give up the failed tasks instead, so that `resume` skips them.
        """
        with open_client(self._directory) as client:
            (control.cancel_failed if failed else control.cancel)(client, name)

    def __repr__(self) -> str:
        return f"Run({str(self._directory.path)!r})"

    def _repr_html_(self) -> str:
        return notebook.status_html(repr(self), self.status())
