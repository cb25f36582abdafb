"""Ray, with a token. Each node is a Ray node, with one actor that relays calls to its runner."""

from __future__ import annotations

import json
import logging
import os
import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdispatch.engines.base import Attachment, EngineError, relay
from hpcdispatch.journal.files import write_whole
from hpcdispatch.processes import Child, private_scratch

#: A node offers a resource with this prefix and its name, which pins its actor to it.
_MEMBER = "hpcdispatch/"
_START_TIMEOUT = 300
#: The least that Ray accepts. Nothing but our own calls passes through it.
_OBJECT_STORE_BYTES = 80 * 2**20
_THREAD_POOLS = (
    "num_server_call_thread",
    "core_worker_num_server_call_thread",
    "gcs_server_rpc_server_thread_num",
    "gcs_server_rpc_client_thread_num",
    "num_grpc_internal_threads",
    "worker_num_grpc_internal_threads",
    "object_manager_rpc_threads_num",
)


def closed_environment(credential: object) -> dict[str, str]:
    """What makes Ray demand a token and contact no outside address."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(credential),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        # Otherwise each process looks up the route to a public address, to learn its own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_START_HOOK": f"{__name__}.start_hook",
    }


def _environment(credential: object) -> dict[str, str]:
    """Ray reads these as it is imported, so that happens only after they are set."""
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
        **closed_environment(credential),
        "RAY_worker_niceness": "0",
        # It judges by the whole machine's memory, and would kill our actor for other users' jobs.
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_enable_worker_prestart": "0",
        # Threads count against `ulimit -u`, and these pools grow with the machine's cores.
        **{f"RAY_{pool}": "1" for pool in _THREAD_POOLS},
        "OMP_NUM_THREADS": "1",
    }


def start_hook(params: Any, is_head: bool) -> None:
    """`ray start` calls this first. It reaches into Ray, so tests/test_ray.py pins each name."""
    from ray._private import node, ray_constants, services

    # The API server probes cloud metadata addresses, even with no dashboard and no usage report.
    node.Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]
    services.node_ip_address_from_perspective = lambda *_: params.node_ip_address  # type: ignore[attr-defined]
    ray_constants.ENABLE_RAY_CLUSTER = True


def _start_command(host: str, scratch: object, resources: dict[str, int], *flags: str) -> list[str]:
    return [
        *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags),
        f"--node-ip-address={host}",
        f"--temp-dir={scratch}",
        f"--object-store-memory={_OBJECT_STORE_BYTES}",
        # Naming the TPUs keeps Ray from asking a cloud's metadata server about them.
        f"--resources={json.dumps({'TPU': 0, **resources})}",
        # Any free port, so that nodes on one host do not clash.
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
        *("--disable-usage-stats", "--include-log-monitor=false"),
    ]


class _Relay:
    def call(self, request: bytes) -> bytes:
        return relay(request)


class RayHead:
    """Ray's ports are open on every interface, so any of `hosts` leads here."""

    def __init__(self, hosts: list[str], credential: Path) -> None:
        write_whole(credential, secrets.token_hex(32).encode())
        self._scratch = private_scratch()
        self._members: dict[str, Any] = {}
        environment = _environment(credential)
        # Nodes take the head's own word for its address, so it had better not be loopback.
        host = next((host for host in hosts if not host.startswith("127.")), hosts[0])
        flags = "--head --port=0 --num-cpus=0 --num-gpus=0 --include-dashboard=false --no-monitor"
        command = _start_command(host, self._scratch.name, {}, *flags.split())
        self._process = Child(command, env=environment, stdout=subprocess.DEVNULL)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        import ray

        self._ray: Any = ray
        address = self._await_address()
        ray.init(address, _node_ip_address=host, logging_level=logging.ERROR, log_to_driver=False)
        self.addresses = [(each, int(address.rpartition(":")[2])) for each in hosts]
        threading.Thread(target=self._follow_members, name="ray members", daemon=True).start()

    def _await_address(self) -> str:
        announcement = Path(self._scratch.name, "ray_current_cluster")
        deadline = time.monotonic() + _START_TIMEOUT
        while not (announcement.exists() and (address := announcement.read_text().strip())):
            if self._process.process.poll() is not None or time.monotonic() > deadline:
                self.close()
                raise EngineError("`ray start --head` failed.")
            time.sleep(0.05)
        return address

    def _follow_members(self) -> None:
        actor = self._ray.remote(num_cpus=0, max_concurrency=4, max_restarts=-1)(_Relay)
        while self._process.process.returncode is None:
            with suppress(self._ray.exceptions.RayError):  # `members` tells if the head is dead.
                offered = (
                    name
                    for node in self._ray.nodes()
                    if node["Alive"]
                    for name in node["Resources"]
                )
                self._members = {
                    name: self._members.get(name) or actor.options(resources={name: 1}).remote()
                    for name in offered
                    if name.startswith(_MEMBER)
                }
            time.sleep(max(0.25, len(self._members) / 200))

    def members(self) -> set[str]:
        if self._process.process.poll() is not None:
            raise EngineError("Ray's head has died.")
        return {name.removeprefix(_MEMBER) for name in self._members}

    def call(self, member: str, request: bytes) -> Future[bytes]:
        if actor := self._members.get(_MEMBER + member):
            reply: Future[bytes] = actor.call.remote(request).future()
        else:
            reply = Future()
            reply.set_exception(EngineError(f"{member} has left."))
        return reply

    def close(self) -> None:
        self._process.kill()
        self._scratch.cleanup()


def start_head(hosts: list[str], credential: Path) -> RayHead:
    return RayHead(hosts, credential)


def run_worker(attachment: Attachment) -> None:
    flags = [
        "--address={}:{}".format(*attachment.head),
        f"--num-cpus={attachment.size.cores}",
        f"--num-gpus={attachment.size.gpus}",
        *([f"--memory={attachment.size.memory * 2**20}"] if attachment.size.memory else []),
    ]
    resources = {_MEMBER + attachment.member: 1}
    command = _start_command(attachment.host, attachment.scratch, resources, *flags)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Its greeting tells users to run `ray stop`.
    os.execve(command[0], command, _environment(attachment.credential))
