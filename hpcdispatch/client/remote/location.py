"""A run at `host:path`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcdispatch.client.location import Location, P, T, check_time_limit
from hpcdispatch.client.profiles import remote_python_for
from hpcdispatch.client.remote.link import open_link
from hpcdispatch.client.views.console import say
from hpcdispatch.journal.directory import RemoteName, RunDirectory
from hpcdispatch.options import checked, line, optional, user_path

if TYPE_CHECKING:
    from hpcdispatch.client.connection import Connection
    from hpcdispatch.client.remote.channel import Channel
    from hpcdispatch.client.remote.connection import RemoteConnection
    from hpcdispatch.tasks.site import Site

#: Those of this process, so that it reads what it has written by any of them.
_channels: weakref.WeakKeyDictionary[Channel, Path] = weakref.WeakKeyDictionary()


class RemoteLocation(Location):
    is_remote = True

    def __init__(
        self, name: RemoteName, python: str | None, profile: str | None, *, submits: bool
    ) -> None:
        python = python or remote_python_for(name.host, profile)
        python = checked("remote_python", optional(line), python)
        self.link = open_link(name.host, python, is_any_python=not (python or submits))
        self.folder = "/"
        path, self.folder = self.call(_resolve, name.path)
        super().__init__(RunDirectory(path, name))

    def send(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if self.link.failure:  # Only the user's own next request gets here, so it may ask again.
            self.link = open_link(self.link.host, self.link.python, is_any_python=False)
        return self.link.send(self.folder, function, *args, **kwargs)

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        reply = self.send(function, *args, **kwargs)
        try:
            while not wait([reply], 0.2).done:
                check_time_limit()
            return reply.result()
        finally:
            reply.cancel()

    def site(self) -> Site:
        from hpcdispatch.client.remote.site import RemoteSite

        return RemoteSite(self.call, self.link.host, self.folder)

    def connect(self, *, with_unaccepted: bool = False) -> RemoteConnection:
        from hpcdispatch.client.remote.channel import Channel
        from hpcdispatch.client.remote.connection import RemoteConnection

        self._finish_writes()
        _channels[channel := Channel(self)] = self.id
        return RemoteConnection(self, channel, with_unaccepted=with_unaccepted)

    def create(self) -> Connection:
        """Its calls go out together, since each would take a round trip."""
        from hpcdispatch.tasks.variables import Environment

        created = self.send(_create, self.directory)
        environment = self.send(Environment.current)
        try:
            connection = self.connect()
        finally:
            if created.done():
                created.result()  # Its error is the first.
        connection.site.login_environment = environment.result()
        return connection

    def status(self, name: str | None = None) -> dict[str, Any]:
        self._finish_writes()
        return super().status(name)

    def _finish_writes(self) -> None:
        for channel, run in [*_channels.items()]:
            if run == self.id:
                channel.finish_writes()


def _create(directory: RunDirectory) -> None:
    is_new = not directory.path.parent.exists()
    directory.create()
    if is_new:  # It may be a typing error.
        say(f"Making the folder {directory.path.parent}, in which the tasks start.")


def _resolve(name: str) -> tuple[Path, str]:
    """The run's path, and the folder that holds it. A link to scratch space counts where it is."""
    path = Path(os.path.normpath(Path.home() / user_path(name)))
    return RunDirectory(path).path, str(path.parent.resolve())
