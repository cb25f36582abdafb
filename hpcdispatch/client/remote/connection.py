"""The connection to a run on another machine.

The client decides every byte of its journal and where it goes. So a write can be repeated, from
any login node, and a lost connection neither loses nor doubles a record.
"""

from __future__ import annotations

import functools
import math
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, cast
from zlib import crc32

from hpcdispatch.client.connection import Connection, P, T
from hpcdispatch.client.local_connection import LocalConnection
from hpcdispatch.client.remote.blobs import CHUNK, RemoteBlobs
from hpcdispatch.client.remote.channel import Channel
from hpcdispatch.client.remote.replica import Replica
from hpcdispatch.client.remote.session import (
    Handle,
    ManagerView,
    News,
    Poll,
    Session,
    in_session,
)
from hpcdispatch.client.remote.site import RemoteSite
from hpcdispatch.journal import records as r
from hpcdispatch.journal.attempts import Attempts, CheckpointReads, Held
from hpcdispatch.journal.environments import PRIVATE_FILE
from hpcdispatch.journal.live import LiveReader, read_live_files
from hpcdispatch.journal.log import framer
from hpcdispatch.journal.state import RunState
from hpcdispatch.processes import ProcessId
from hpcdispatch.tasks.inputs.declared import finish_upload

if TYPE_CHECKING:
    from hpcdispatch.client.remote.location import RemoteLocation

_MOMENT = 0.5
#: For each run, the last client number that this process has taken.
_last_numbers: dict[Path, int] = {}
_claiming = threading.Lock()


class RemoteConnection(Connection):
    manager: _RemoteSupervisor
    site: RemoteSite

    def __init__(
        self, location: RemoteLocation, channel: Channel, *, with_unaccepted: bool
    ) -> None:
        directory, self._channel = location.directory, channel
        self._handle = Handle(os.urandom(8), directory, with_unaccepted, 0)
        copy = self._ask(Session.copy)
        self.blobs = blobs = RemoteBlobs(channel, directory, location.id)
        self._replica = Replica(directory, copy, blobs, channel)
        super().__init__(location, self._replica)
        blobs.before_storing, blobs.table = self.register, self.state.table
        self.live = LiveReader(directory, functools.partial(channel.call, read_live_files))
        self.manager, self.lost_code = _RemoteSupervisor(self._ask, self._tell), copy.lost_code
        self._own_numbers: set[int] = set()
        self._length = self._private_length = 0
        self._refreshed_at = time.time()
        self._news: Future[News | None] | None = None
        self._sends_cursors = self._asks_if_read = False

    def _ask(self, function: Callable[..., T], *args: Any) -> T:
        return cast(T, self._channel.call(in_session, self._handle, function, *args))

    def _tell(self, function: Callable[..., object], *args: Any) -> None:
        """Have it called after the writes so far, and do not wait."""
        self._channel.write(in_session, self._handle, function, *args)

    def check(self) -> None:
        super().check()
        self._channel.check()

    def call(
        self,
        function: Callable[Concatenate[LocalConnection, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        self.sync()
        return cast(T, self._ask(Session.call_refreshed, function, args, kwargs))

    # Append

    def _open_journal(self) -> None:
        process, run = ProcessId.of(os.getpid()), self.location.id
        if self._news:  # Or, if it is asked for again, it would bring our own first record.
            self._take_news()
        with _claiming:
            number = self._ask(Session.claim, process, _last_numbers.get(run, 0))
            self.number = _last_numbers[run] = number
        self._own_numbers.add(number)
        self._handle = self._handle._replace(client=number)
        self._journal = self.directory.clients[number] / "journal"
        self._frame, self._private_length = framer(self._journal), 0
        self._length = len(self._frame(first := r.Opened(process)))  # The claim has written it.
        with self._replica.changing():
            self._replica.take_own(number, [first])

    def _write(self, records: tuple[r.ClientRecord, ...]) -> None:
        self.wait_for_room()
        with self._replica.changing():
            data = b"".join(map(self._frame, records))
            if data:
                self._channel.write_at(self._journal, self._length, data)
                self._length += len(data)
                self._replica.take_own(self.number, records)

    def wait_for_room(self) -> None:
        self._channel.wait_for_room()

    def _end_journal(self) -> None:
        self._write((r.Disconnected(),))
        self.sync()

    def sync(self, *, may_lag: bool = False) -> None:
        if not may_lag:
            self._channel.finish_writes()
        self.check()

    def hurry(self) -> None:
        self._channel.hurry()

    def disconnect(self) -> None:
        super().disconnect()
        self._channel.deadline = math.inf
        with self.mutex:
            if self._news and self._news.cancel():
                self._news, self._sends_cursors = None, True

    def _tidy_up(self) -> None:
        self._ask(Session.tidy_up)

    # Follow

    def refresh(self, *, may_lag: bool = False, timeout: float | None = None) -> RunState:
        with self.mutex:
            if may_lag and time.time() - self._refreshed_at < _MOMENT:
                return self.state
            deadline = math.inf if timeout is None else time.monotonic() + max(timeout, _MOMENT)
            is_ours = False  # An earlier poll's answer may be too old.
            while True:
                if not self._news:
                    self._request_news({}, None)
                    is_ours = True
                assert self._news
                if not self._channel.wait(self._news, until=deadline):
                    return self.state
                if self._take_news() and is_ours:
                    self._refreshed_at = time.time()  # Monotonic time stops while a laptop sleeps.
                    return self.state

    def poll(self, *, new_clients: bool, new_managers: bool, of_slots: bool) -> None:
        self.check()
        if self._news and self._news.done() and (view := self._take_news()) and view.failure:
            raise view.failure
        if not (self._news or self.is_disconnected):
            flags = {"new_clients": new_clients, "new_managers": new_managers, "of_slots": of_slots}
            self._request_news(flags, self.manager.take_manager_request())

    def _request_news(self, flags: dict[str, bool], ensure: dict[str, Any] | None) -> None:
        cursors, manager = self._replica.cursors if self._sends_cursors else None, self.manager
        wishes = ensure, manager.take_reset(), manager.shutdown_since, self._asks_if_read
        poll = Poll(cursors, self._own_numbers, flags, *wishes)
        self._news = self._channel.send(in_session, self._handle, Session.news, poll)
        self._news.add_done_callback(self._announce)

    def _announce(self, reply: Future[News | None]) -> None:
        news = None if reply.cancelled() or reply.exception() else reply.result()
        if not (news and news.manager) or news.parts or news.manager.shut_down_since is not None:
            self.on_news()

    def _take_news(self) -> ManagerView | None:
        """Returns None unless that has brought the state up to date."""
        assert self._news
        self._channel.wait(self._news)
        with self._replica.changing():
            reply, self._news, self._sends_cursors = self._news, None, True
            if not (news := reply.result()):
                return None
            self._replica.take_news(news)
            self._sends_cursors = False
        self.manager.view = news.manager or self.manager.view
        return news.manager

    def attempts(self) -> Attempts:
        return Attempts(self.state, _RemoteAttemptFiles(self._ask))

    def is_read_by_manager(self) -> bool:
        self._asks_if_read = True
        return self.manager.view.length_read >= self._length

    # Values

    def _store_private(self, client: int, data: bytes) -> r.Blob:
        path = self.directory.clients[client] / PRIVATE_FILE
        with self.mutex:
            offset, self._private_length = self._private_length, self._private_length + len(data)
            self._channel.write_at(path, offset, data)
        return r.Blob(str(path.relative_to(self.directory.path)), (offset, len(data), crc32(data)))

    def upload(self, paths: list[Path]) -> str:
        name = super().upload(paths)
        folder = self.directory.uploads / name
        self.site.note_copies({path: folder / path.name for path in paths if path.is_dir()})
        return name

    def _copy(self, paths: list[Path], folder: Path) -> None:
        channel, draft = self._channel, folder.with_name(f".{os.urandom(6).hex()}")
        channel.write(_make_folder, draft)
        for own, copy in (pair for path in paths for pair in _tree(path, draft / path.name)):
            if own.is_dir():
                channel.write(_make_folder, copy)
                continue
            with own.open("rb") as file:
                status = os.fstat(file.fileno())
                mode = stat.S_IMODE(status.st_mode) | stat.S_IWUSR
                for offset in range(0, status.st_size or 1, CHUNK):
                    channel.wait_for_room()
                    channel.write_at(copy, offset, file.read(CHUNK), mode)
        self.sync()  # A repeat of earlier writes must still find the draft.
        channel.write(finish_upload, draft, folder)
        self.sync()


def _tree(own: Path, copy: Path) -> Iterator[tuple[Path, Path]]:
    yield own, copy
    for each in sorted(own.iterdir()) if own.is_dir() else ():
        yield from _tree(each, copy / each.name)


def _make_folder(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)


class _RemoteSupervisor:
    """Answers from the last news, and has the next poll pass on what it is asked to do."""

    def __init__(self, ask: Callable[..., Any], tell: Callable[..., None]) -> None:
        self._ask, self._tell, self.view = ask, tell, ManagerView()
        self.shutdown_since: int | None = None
        self._wish: dict[str, Any] | None = None
        self._resets_starts = False

    def take_manager_request(self) -> dict[str, Any] | None:
        """The keywords of a call of `ensure` that has yet to be passed on."""
        wish, self._wish = self._wish, None
        return wish

    def take_reset(self) -> bool:
        resets, self._resets_starts = self._resets_starts, False
        return resets

    @property
    def silence(self) -> float:
        return self.view.silence

    def look(self) -> int:
        """As of the `refresh` that comes before."""
        self.shutdown_since, self.view = None, self.view._replace(shut_down_since=None)
        return self.view.lease

    def reset_starts(self) -> None:
        self._resets_starts = True

    def ensure(self, *, for_work: bool, for_jobs_since: int | None = None) -> None:
        self._wish = {"for_work": for_work, "for_jobs_since": for_jobs_since}
        self.shutdown_since = for_jobs_since

    def start_early(self) -> None:
        if not self.view.is_followed:
            self._tell(Session.start_early)

    def is_followed(self) -> bool:
        return self.view.is_followed

    def has_shut_down(self, since: int) -> bool:
        self.shutdown_since = since
        return self.view.shut_down_since == since

    def mark_cancelled(self, jobs: list[r.Job]) -> None:
        self._ask(Session.mark_cancelled, jobs)

    def cancel_jobs(self) -> None:
        self._ask(Session.cancel_jobs)


class _RemoteAttemptFiles:
    def __init__(self, ask: Callable[..., T]) -> None:
        self._ask: Callable[..., Any] = ask
        self._saved: set[r.Key] = set()

    def read_live(self) -> tuple[Held, CheckpointReads]:
        found: tuple[Held, CheckpointReads] = self._ask(Session.read_live)
        return found

    def read_all(self) -> CheckpointReads:
        found: CheckpointReads = self._ask(Session.read_all)
        return found

    def folders(self) -> set[str]:
        names, self._saved = self._ask(Session.folders)
        return set(names)

    def is_saved(self, key: r.Key) -> bool:
        return key in self._saved or self._ask(Session.is_saved, key)
