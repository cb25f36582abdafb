"""What an engine provides, and the last leg of a call: from an engine worker to its runner."""

from __future__ import annotations

import os
from concurrent.futures import Future
from multiprocessing.connection import Client
from pathlib import Path
from typing import Protocol

import msgspec

from hpcdispatch.resources import Size

#: Names the Unix socket on which a worker's runner listens.
RUNNER_SOCKET = "HPCDISPATCH_RUNNER_SOCKET"


class Attachment(msgspec.Struct):
    """What a worker needs in order to attach to a head."""

    backend: str
    head: tuple[str, int]
    credential: str
    #: Its name at the head, and the address on which it listens.
    member: str
    host: str
    #: A private folder on a local disk, with a short path.
    scratch: str
    size: Size


class Head(Protocol):
    """The manager's end. Its methods never block, except `close`."""

    addresses: list[tuple[str, int]]

    def members(self) -> set[str]:
        """The workers attached now. Raises EngineError if the head itself has died."""

    def call(self, member: str, request: bytes) -> Future[bytes]:
        """Have that worker `relay` the request. It is never retried."""

    def close(self) -> None: ...


class Engine(Protocol):
    """The functions of an engine's module."""

    def start_head(self, hosts: list[str], credential: Path) -> Head:
        """Make a new credential, and listen on these hosts for whoever has it."""

    def run_worker(self, attachment: Attachment) -> None:
        """Serve a head until this process is killed."""


class EngineError(Exception):
    pass


def relay(request: bytes) -> bytes:
    with Client(os.environ[RUNNER_SOCKET], "AF_UNIX") as runner:
        runner.send_bytes(request)
        return runner.recv_bytes()
