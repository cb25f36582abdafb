"""Storing the environments in which one client has submitted."""

from __future__ import annotations

from hpcdispatch.client.session import Session
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.environments import store_environment
from hpcdispatch.journal.records import Blob
from hpcdispatch.tasks.environment import Environment


class Environments:
    def __init__(self, session: Session) -> None:
        self._session = session
        #: That of its first call, under which slots start and import.
        self.base: Environment | None = None
        self._stored: dict[bytes, Blob] = {}

    def store(self, environment: Environment) -> tuple[Blob, Blob | None]:
        """The base, and how this one differs from it."""
        base = self.base or environment
        first = self.store_private(base.dump())
        return first, self.store_private(environment.dump(base)) if environment != base else None

    def store_private(self, data: bytes) -> Blob:
        if data not in self._stored:
            directory = self._session.directory
            try:
                self._stored[data] = store_environment(directory, self._session.number, data)
            except OSError as error:
                raise DispatchError(
                    f"The run {directory} cannot be written: {error.strerror}. "
                    "Free some space or quota, then run the same command again."
                ) from None
        return self._stored[data]
