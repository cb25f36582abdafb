"""What an engine provides, and the last leg of a call: from an engine worker to its runner."""

import os
from abc import ABC, abstractmethod
from concurrent.futures import Future
from multiprocessing.connection import Client
from pathlib import Path
from typing import Protocol

import msgspec

from hpcdispatch.engines.messages import ClusterLoad
from hpcdispatch.resources import Size

#: Names the Unix socket on which a worker's runner listens.
RUNNER_SOCKET = "HPCDISPATCH_RUNNER_SOCKET"


class HeadConfig(msgspec.Struct):
    """A head makes a new credential, and listens on these hosts for whoever has it."""

    hosts: list[str]
    credential: Path
    #: For a `Cluster`: what its nodes are like, and whether it has a dashboard.
    size: Size
    dashboard: bool = False


class WorkerConfig(msgspec.Struct):
    """What a worker needs in order to attach to a head."""

    backend: str
    head: tuple[str, int]
    credential: str
    #: Its name at the head, which begins with its job's, and the address on which it listens.
    member: str
    host: str
    #: A private folder on a local disk, with a short path.
    scratch: str
    size: Size
    gpus: list[str]
    for_cluster: bool
    #: How many of a `Cluster`'s workers share the node, unless that is left to the engine.
    processes: int | None


class Head(Protocol):
    """The manager's end. Its methods never block, except `close`."""

    addresses: list[tuple[str, int]]

    def members(self) -> set[str]:
        """The workers attached now. Raises EngineError if the head itself has died."""

    def call(self, member: str, request: bytes) -> Future[bytes]:
        """Have that worker `relay` the request. It is never retried."""

    def close(self) -> None: ...


class ClusterHead(ABC):
    """The head of ordinary workers, which users' own clients connect to."""

    addresses: list[tuple[str, int]]
    dashboard: str | None

    @abstractmethod
    def load(self) -> ClusterLoad:
        """The load a moment ago. Raises EngineError if the head itself has died."""

    @abstractmethod
    def retire(self, job: str, timeout: float) -> None:
        """Have its workers take no new task, finish theirs within so many seconds, and end."""

    @abstractmethod
    def close(self) -> None: ...


class Engine(Protocol):
    """The functions of an engine's module."""

    def start_head(self, config: HeadConfig) -> Head | ClusterHead: ...

    def run_worker(self, config: WorkerConfig) -> None:
        """Serve a head until this process is killed, or retired."""


class EngineError(Exception):
    """The engine's head has died or cannot start."""


def job_of(member: object) -> str:
    return str(member).partition("/")[0]


def relay(request: bytes) -> bytes:
    with Client(os.environ[RUNNER_SOCKET], "AF_UNIX") as runner:
        runner.send_bytes(request)
        return runner.recv_bytes()
