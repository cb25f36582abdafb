"""The far end of a `RemoteConnection`: it follows the run, and keeps a manager alive."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hpcdispatch.client.local_connection import LocalConnection
from hpcdispatch.errors import DispatchError
from hpcdispatch.file_io import sync_directory, write_at
from hpcdispatch.journal import records as r
from hpcdispatch.journal.attempts import AttemptFiles, CheckpointReads, Held
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.log import framer
from hpcdispatch.journal.replay import Cursor
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import OPEN, Status
from hpcdispatch.processes import ProcessId

T = TypeVar("T")

#: The client keeps the records that it gets in two journals of its own, by these names.
OF_CLIENTS, OF_MANAGERS = "clients/copy/journal", "leases/copy/journal"
_MAX_NEWS_BYTES, _IDLE_SESSIONS = 2**22, 2


class Handle(NamedTuple):
    """All that it takes to make a session again, after a lost connection."""

    token: bytes
    directory: RunDirectory
    with_unaccepted: bool
    client: int


class Copy(NamedTuple):
    state: RunState
    cursors: dict[str, Cursor]
    lost_results: dict[r.Key, int]
    lost_code: set[r.CodeSeen]


class Poll(NamedTuple):
    #: None stands for where the session's last answer has left them.
    cursors: dict[str, Cursor] | None
    #: The clients whose records the asker has written itself.
    own: set[int]
    #: Keywords of `Replay.refresh`, and of `ManagerSupervisor.ensure` if that is wanted.
    refresh: dict[str, bool]
    ensure: dict[str, Any] | None
    resets_starts: bool
    shutdown_since: int | None
    asks_if_read: bool


class ManagerView(NamedTuple):
    lease: int = 0
    silence: float = 0
    is_followed: bool = False
    #: The lease that was asked about, if all has shut down since.
    shut_down_since: int | None = None
    #: Of the client's journal.
    length_read: int = -1
    failure: DispatchError | None = None


class News(NamedTuple):
    #: Parts of those two journals, each with its client or zero. Larger results stay behind.
    parts: list[tuple[int, bytes]]
    cursors: dict[str, Cursor]
    disconnected: list[int]
    #: None while there are more parts to come.
    manager: ManagerView | None


class Session(LocalConnection):
    """It only reads. Its client's journal is written by the client's `Channel`."""

    def __init__(self, handle: Handle) -> None:
        super().__init__(handle.directory.check(), with_unaccepted=handle.with_unaccepted)
        self._cursors: dict[str, Cursor] | None = None
        self._told_of: set[int] = set()
        self._attempt_files = AttemptFiles(self.state, self.directory)

    def copy(self) -> Copy:
        self._cursors = self._replay.cursors()
        return Copy(self.state, self._cursors, self._replay.lost_results, self.lost_code)

    def claim(self, process: ProcessId, after: int) -> int:
        """A number for a client of that process, whose earlier ones go up to `after`."""
        for number, client in self.refresh().clients.items():
            if number > after and client.process == process and client.records == 1:
                return number  # The reply to this very call was lost.
        self.directory.prepare_for_writing()
        number = self.directory.clients.claim_next()
        journal = self.directory.clients[number] / "journal"
        write_at(journal, 0, framer(journal)(r.Opened(process)))
        sync_directory(self.directory.clients.path)
        return number

    def call_refreshed(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        self.refresh()
        return function(self, *args, **kwargs)

    def tidy_up(self) -> None:
        self.is_disconnected = True
        self.refresh()
        self._tidy_up()

    def news(self, poll: Poll) -> News | None:
        """None if this session is new, and has to be told the cursors."""
        if (known := self._cursors if poll.cursors is None else poll.cursors) is None:
            return None
        failure = self._supervise(poll)
        # Before the journals are read, so that the state is no older than this.
        since = poll.shutdown_since
        has_shut_down = since is not None and self.manager.has_shut_down(since)
        self._replay.refresh(**poll.refresh)
        self.state.notices.clear()
        self._cursors = cursors = {**known}
        parts, size = [], 0
        for client, records in self._replay.records_after(cursors, poll.own):
            frame = framer(Path(OF_CLIENTS if client else OF_MANAGERS))
            parts.append((client, data := b"".join(map(frame, records))))
            if (size := size + len(data)) > _MAX_NEWS_BYTES:
                break
        moved = dict(cursors.items() - known.items())
        if size > _MAX_NEWS_BYTES:
            return News(parts, moved, [], None)
        ended = {number for number, client in self.state.clients.items() if client.disconnected}
        ended, self._told_of = ended - self._told_of, ended
        view = ManagerView(
            self.manager.monitor.lease.number,
            self.manager.silence,
            self.manager.is_followed(),
            since if has_shut_down else None,
            self.length_read_by_manager() if poll.asks_if_read else -1,
            failure,
        )
        return News(parts, moved, sorted(ended), view)

    def _supervise(self, poll: Poll) -> DispatchError | None:
        if poll.resets_starts or not poll.refresh:
            self.manager.look()
        if poll.resets_starts:
            self.manager.reset_starts()
        try:
            if poll.ensure:
                self.manager.ensure(**poll.ensure)
        except DispatchError as error:
            return error
        return None

    def start_early(self) -> None:
        self.manager.start_early()

    def mark_cancelled(self, jobs: list[r.Job]) -> None:
        self.manager.mark_cancelled(jobs)

    def cancel_jobs(self) -> None:
        self.manager.cancel_jobs()

    def read_live(self) -> tuple[Held, CheckpointReads]:
        return self._attempt_files.read_live()

    def read_all(self) -> CheckpointReads:
        return self._attempt_files.read_all()

    def folders(self) -> tuple[set[str], set[r.Key]]:
        """The names of the tasks' folders, and the unfinished tasks that have saved into theirs."""
        names = self._attempt_files.folders()
        unfinished = (
            self.state.table.select(OPEN, Status.FAILED, Status.CANCELLED).keys() if names else []
        )
        return names, {key for key in unfinished if key.hex() in names and self.is_saved(key)}

    def is_saved(self, key: r.Key) -> bool:
        return self._attempt_files.is_saved(key)


_sessions: dict[bytes, Session] = {}


def in_session(handle: Handle, function: Callable[..., T], *args: Any) -> T:
    session = _sessions.pop(handle.token) if handle.token in _sessions else Session(handle)
    _sessions[handle.token] = session
    session.number = handle.client
    # Each holds a run's state, and a reader never says when it has finished.
    idle = [token for token, each in _sessions.items() if not each.number or each.is_disconnected]
    for token in idle[:-_IDLE_SESSIONS]:
        del _sessions[token]
    return function(session, *args)
