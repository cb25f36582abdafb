"""The client's copy of a remote run's state."""

import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from hpcdispatch.client.remote.blobs import no_room
from hpcdispatch.client.remote.channel import Channel
from hpcdispatch.client.remote.session import OF_CLIENTS, OF_MANAGERS, Copy, News
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import Blobs, RunDirectory
from hpcdispatch.journal.log import framer
from hpcdispatch.journal.pages import Page
from hpcdispatch.journal.replay import StateKeeper


class Replica(StateKeeper):
    """Pages from before the copy are read from the run when they are needed. Later records are
    kept in temporary files, so that none crosses the connection twice."""

    def __init__(self, directory: RunDirectory, copy: Copy, blobs: Blobs, channel: Channel) -> None:
        super().__init__(directory)
        self.state, self.cursors, self.lost_results = copy.state, copy.cursors, copy.lost_results
        self._blobs, self._channel, self._frame = blobs, channel, framer(Path(OF_CLIENTS))
        self._files: dict[str, IO[bytes]] = {}
        self._readers = {name: self._reader(name, 0) for name in (OF_CLIENTS, OF_MANAGERS)}
        self.state.table.additions.read = self.state.table.endings.read = self._read_page

    def take_own(self, client: int, records: Sequence[r.ClientRecord]) -> None:
        written = list(map(self._frame, records))
        self._keep(OF_CLIENTS, b"".join(written))
        self._take(client, self._readers[OF_CLIENTS].skip(records, written))

    def take_news(self, news: News) -> None:
        for client, data in news.parts:
            self._keep(name := OF_CLIENTS if client else OF_MANAGERS, data)
            self._take(client, self._readers[name].feed(data))
        self.cursors |= news.cursors
        for client in news.disconnected:
            if not self.state.clients[client].disconnected:  # Its process has died.
                self.state.apply_client(client, r.Disconnected())

    def _keep(self, name: str, data: bytes) -> None:
        try:
            if name not in self._files:
                self._files[name] = file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, file.close).atexit = False  # A Dispatcher leaves at exit.
            self._files[name].write(data)
            self._files[name].flush()
        except OSError as error:
            self._failure = no_room(error)
            raise self._failure from None

    def _read_page(self, page: Page) -> list[r.Record]:
        if not (file := self._files.get(page.journal)):
            return self._records_in(page, self._blobs)
        data = os.pread(file.fileno(), page.length, page.offset)
        return [frame.record for frame in self._reader(page.journal, page.offset).feed(data)]

    def _discard_snapshot(self) -> None:
        with suppress(OSError):
            self._channel.call(self.directory.snapshot.unlink)
