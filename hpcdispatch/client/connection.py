"""A client's one way to its run: append, follow, store values, and ensure a manager."""

from __future__ import annotations

import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar

from hpcdispatch.client.location import Location
from hpcdispatch.errors import DispatchError, UsageError
from hpcdispatch.file_io import storage_advice
from hpcdispatch.journal import records as r
from hpcdispatch.journal.attempts import Attempts
from hpcdispatch.journal.directory import Blobs
from hpcdispatch.journal.live import LiveReader
from hpcdispatch.journal.replay import StateKeeper
from hpcdispatch.journal.state import RunState
from hpcdispatch.limits import limits_behind
from hpcdispatch.tasks.inputs.declared import name_of_upload

if TYPE_CHECKING:
    from hpcdispatch.client.local_connection import LocalConnection

P = ParamSpec("P")
T = TypeVar("T")


def unwritable(run: object, error: OSError) -> DispatchError:
    return DispatchError(
        f"The run {run} cannot be written: {error.strerror}.{limits_behind(error)} "
        f"{storage_advice(error)}, then run the same command again."
    )


class Supervisor(Protocol):
    """See `ManagerSupervisor`."""

    @property
    def silence(self) -> float: ...
    def look(self) -> int: ...
    def reset_starts(self) -> None: ...
    def ensure(self, *, for_work: bool, for_jobs_since: int | None = None) -> None: ...
    def start_early(self) -> None: ...
    def is_followed(self) -> bool: ...
    def has_shut_down(self, since: int) -> bool: ...
    def mark_cancelled(self, jobs: list[r.Job]) -> None: ...
    def cancel_jobs(self) -> None: ...


class Connection(ABC):
    """One client's access to a run. Hold `lock` while using `state`.

    It takes a client's number at its first write, so one that only reads leaves no trace.
    """

    blobs: Blobs
    live: LiveReader
    manager: Supervisor
    #: See `Replay.lost_code`.
    lost_code: set[r.CodeSeen]

    def __init__(self, location: Location, keeper: StateKeeper) -> None:
        self.location, self.directory, self.site = location, location.directory, location.site()
        self._keeper, self.state = keeper, keeper.state
        #: The same lock as `lock`, but quicker to take.
        self.mutex = threading.RLock()
        self.lock = threading.Condition(self.mutex)
        #: Zero until `register`.
        self.number = 0
        self.is_closed = self.is_disconnected = False
        self.written_at = time.monotonic()
        #: Called, on any thread, when the next `poll` has something new.
        self.on_news: Callable[[], None] = lambda: None
        self._has_journal, self._submission_numbers = False, itertools.count()
        self._private_blobs: dict[bytes, r.Blob] = {}

    def __str__(self) -> str:
        return str(self.location)

    def check(self) -> None:
        """Raise if the state can no longer be trusted."""
        self._keeper.check()

    @abstractmethod
    def call(
        self,
        function: Callable[Concatenate[LocalConnection, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call one of our functions on the run's machine, with this client as it is seen there."""

    # Append

    def register(self) -> int:
        """Become one of the run's clients, which any `append` also does. Returns our number."""
        if not self._has_journal:
            self.append()
        return self.number

    def next_submission_id(self) -> r.SubmissionId:
        return self.register(), next(self._submission_numbers)

    def append(self, *records: r.ClientRecord) -> None:
        with self.mutex:
            if self._keeper.lost_results:
                records = (*self._losses_among(records), *records)
            try:
                if not self._has_journal:
                    self._open_journal()
                    self._has_journal = True
                self._write(records)
                if self.is_disconnected:  # Readers stop here, so a later write begins another.
                    self._end_journal()
                    self._has_journal = False
            except OSError as error:
                raise unwritable(self.location, error) from None
            self.written_at = time.monotonic()

    def _losses_among(self, records: Iterable[r.ClientRecord]) -> list[r.Lost]:
        """A loss is journalled only for a task that is redone: its file may yet be restored."""
        lost = self._keeper.lost_results
        keys = (key for each in records if isinstance(each, r.Added) for key in each.keys)
        rounds = [(key, lost.pop(key)) for key in keys if key in lost]
        return [r.Lost(rounds)] if rounds else []

    @abstractmethod
    def _open_journal(self) -> None:
        """Take a `number`, and write the first record."""

    @abstractmethod
    def _write(self, records: tuple[r.ClientRecord, ...]) -> None:
        """Append them, and apply them to the state."""

    @abstractmethod
    def _end_journal(self) -> None:
        """Write the last record, and sync."""

    @abstractmethod
    def sync(self, *, may_lag: bool = False) -> None:
        """Put all that was appended on disk. If it `may_lag`, it waits for no other machine."""

    def close(self) -> None:
        """Record that we add no more tasks, so that jobs need not wait for any."""
        with self.lock:
            self.is_closed = True
            if self._has_journal and not self.state.clients[self.number].closed:
                self.append(r.Closed())
                self.sync()

    def disconnect(self) -> None:
        with self.lock, suppress(DispatchError, OSError):
            self.is_closed = self.is_disconnected = True
            if self._has_journal:
                self.append()
                self._tidy_up()

    @abstractmethod
    def _tidy_up(self) -> None:
        """Do what no manager may be left to do, once this client has gone."""

    def wait_for_room(self) -> None:  # noqa: B027
        """Wait while much has yet to reach another machine. `append` does so too."""

    def hurry(self) -> None:  # noqa: B027
        """The user is leaving, so wait no more than a moment for another machine."""

    # Follow

    @abstractmethod
    def refresh(self, *, may_lag: bool = False, timeout: float | None = None) -> RunState:
        """Bring the state up to date. If it `may_lag`, a moment ago may do. Another machine is
        waited for only until the time-out."""

    @abstractmethod
    def poll(self, *, new_clients: bool, new_managers: bool, of_slots: bool) -> None:
        """Take in what is new, with no wait for another machine. See `Replay.refresh`."""

    @abstractmethod
    def attempts(self) -> Attempts: ...

    @abstractmethod
    def is_read_by_manager(self) -> bool:
        """Whether a manager has seen all that we have appended."""

    # Values, beside `blobs`

    def store_private(self, data: bytes) -> r.Blob:
        """Store data that may hold a secret. It is deleted once no task needs it."""
        if data not in self._private_blobs:
            try:
                self._private_blobs[data] = self._store_private(self.register(), data)
            except OSError as error:
                raise unwritable(self.location, error) from None
        return self._private_blobs[data]

    @abstractmethod
    def _store_private(self, client: int, data: bytes) -> r.Blob: ...

    def upload(self, paths: list[Path]) -> str:
        """Copy the client's own files into the run. Returns the name of their folder there."""
        try:
            folder = self.directory.uploads / name_of_upload(paths)
            if not self.location.call(folder.exists):
                self._copy(paths, folder)
        except OSError as error:
            raise UsageError(f"upload_files cannot be copied: {error}. Check the paths.") from None
        return folder.name

    @abstractmethod
    def _copy(self, paths: list[Path], folder: Path) -> None: ...
