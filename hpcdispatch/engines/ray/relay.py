"""Ray as a relay. Each node is a Ray node, with one actor that passes calls to its runner."""

import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from hpcdispatch.engines.base import EngineError, HeadConfig, WorkerConfig, relay
from hpcdispatch.engines.ray.common import MEMBER, HostedHead, become_node

#: The least store that Ray accepts. Nothing but our own calls passes through it.
_FLAGS = (f"--object-store-memory={80 * 2**20}", "--include-log-monitor=false")
#: Threads count against `ulimit -u`, and these pools grow with the machine's cores.
_THREAD_POOLS = (
    "num_server_call_thread",
    "core_worker_num_server_call_thread",
    "gcs_server_rpc_server_thread_num",
    "gcs_server_rpc_client_thread_num",
    "num_grpc_internal_threads",
    "worker_num_grpc_internal_threads",
    "object_manager_rpc_threads_num",
)
_LEAN = {
    "RAY_enable_worker_prestart": "0",
    "OMP_NUM_THREADS": "1",
    **{f"RAY_{pool}": "1" for pool in _THREAD_POOLS},
}


class _Relay:
    def call(self, request: bytes) -> bytes:
        return relay(request)


class RayHead(HostedHead):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config, _LEAN, *_FLAGS)
        self._members: dict[str, Any] = {}
        threading.Thread(target=self._follow_members, name="ray members", daemon=True).start()

    def _follow_members(self) -> None:
        actor = self._ray.remote(num_cpus=0, max_concurrency=4, max_restarts=-1)(_Relay)
        while self._process.process.returncode is None:
            with suppress(self._ray.exceptions.RayError):  # `members` tells if the head is dead.
                alive = (node for node in self._ray.nodes() if node["Alive"])
                self._members = {
                    name: self._members.get(name) or actor.options(resources={name: 1}).remote()
                    for node in alive
                    for name in node["Resources"]
                    if name.startswith(MEMBER)
                }
            time.sleep(max(0.25, len(self._members) / 200))

    def members(self) -> set[str]:
        self._check_alive()
        return {name.removeprefix(MEMBER) for name in self._members}

    def call(self, member: str, request: bytes) -> Future[bytes]:
        if actor := self._members.get(MEMBER + member):
            reply: Future[bytes] = actor.call.remote(request).future()
        else:
            reply = Future()
            reply.set_exception(EngineError(f"{member} has left."))
        return reply


def start_head(config: HeadConfig) -> RayHead:
    return RayHead(config)


def run_worker(config: WorkerConfig) -> None:
    become_node(config, _LEAN, *_FLAGS)
