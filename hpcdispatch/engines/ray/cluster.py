"""Ray for a `Cluster`: each node of each job is an ordinary Ray node."""

import logging
import math
import os
import shutil
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from hpcdispatch.engines.addresses import LOOPBACK
from hpcdispatch.engines.base import ClusterHead, HeadConfig, WorkerConfig, job_of
from hpcdispatch.engines.messages import ClusterLoad
from hpcdispatch.engines.ray.common import MEMBER, HostedHead, become_node, closed_environment
from hpcdispatch.errors import UsageError

#: Ray counts a lost node against a task's retries, and by default allows three.
_RETRIES = {"RAY_TASK_MAX_RETRIES": "30"}
#: What drivers put and get passes through the head's store, which spills to disk beyond this.
_HEAD_STORE = 2 * 2**30


def _store_flag(memory: float, most: float = math.inf) -> str:
    """Ray's usual share, but of the job's memory and not the machine's."""
    size = min(0.3 * memory, 0.9 * shutil.disk_usage("/dev/shm").free, most)
    return f"--object-store-memory={max(int(size), 80 * 2**20)}"


class RayClusterHead(HostedHead, ClusterHead):
    def __init__(self, config: HeadConfig) -> None:
        with socket.create_server((LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        flags = [f"--dashboard-host={LOOPBACK}", f"--dashboard-port={port}"] * config.dashboard
        store = _store_flag(psutil.virtual_memory().total, _HEAD_STORE)
        super().__init__(config, {}, store, *flags)
        self.dashboard = f"http://{LOOPBACK}:{port}" if config.dashboard else None
        self._size = config.size
        self._load = ClusterLoad()
        self._retired: set[str] = set()
        threading.Thread(target=self._keep_measuring, name="ray load", daemon=True).start()

    def load(self) -> ClusterLoad:
        self._check_alive()
        return self._load

    def retire(self, job: str, timeout: float) -> None:
        self._retired.add(job)

    def _keep_measuring(self) -> None:
        from ray.autoscaler.v2.sdk import get_cluster_resource_state
        from ray.core.generated import autoscaler_pb2

        proto: Any = autoscaler_pb2
        store = self._ray._raylet.GcsClient(address=self._context.address_info["gcs_address"])
        while self._process.process.returncode is None:
            with suppress(self._ray.exceptions.RayError):  # `load` tells if the head is dead.
                state = get_cluster_resource_state(store)
                nodes = [
                    (job_of(name.removeprefix(MEMBER)), node)
                    for node in state.node_states
                    for name in node.total_resources
                    if name.startswith(MEMBER) and node.status != proto.DEAD
                ]
                for job, node in nodes:
                    if job in self._retired and node.status != proto.DRAINING:
                        # What is lost to a preemption costs a task no retry.
                        why = proto.DRAIN_NODE_REASON_PREEMPTION
                        store.drain_node(node.node_id.hex(), why, "its job is retiring", 0)
                busy = [job for job, node in nodes if node.status == proto.RUNNING]
                wanted = len(busy) + math.ceil(self._nodes_for_backlog(state))
                self._load = ClusterLoad(Counter(job for job, _ in nodes), set(busy), wanted)
            time.sleep(0.5)

    def _nodes_for_backlog(self, state: Any) -> float:
        wishes = [(each.count, each.request) for each in state.pending_resource_requests]
        wishes += [(1, r) for gang in state.pending_gang_resource_requests for r in gang.requests]
        has = {"CPU": self._size.cores, "GPU": self._size.gpus or math.inf}
        return sum(
            count * max(0.01, *(wish.resources_bundle.get(k, 0) / n for k, n in has.items()))
            for count, wish in wishes
        )


def start_head(config: HeadConfig) -> RayClusterHead:
    return RayClusterHead(config)


def run_worker(config: WorkerConfig) -> None:
    become_node(config, _RETRIES, _store_flag((config.size.memory or 0) * 2**20))


class ClusterConnection:
    """The user's end. Ray has one connection for a whole process."""

    security = None

    def __init__(self, head: tuple[str, int], credential: Path) -> None:
        self.address = "{}:{}".format(*head)
        self._host, self._credential = head[0], credential
        self._context: Any = None
        self._undo = ExitStack()

    def open(self, cluster: object) -> Any:
        import ray
        from ray._private import ray_constants

        if self._context and ray.is_initialized():
            return self._context
        if ray.is_initialized():
            raise UsageError("This process is connected to another Ray. Call ray.shutdown() first.")
        self._undo.callback(_reread_environment)
        unset = {name: value for name, value in _RETRIES.items() if name not in os.environ}
        for name, value in (unset | closed_environment(self._credential)).items():
            self._undo.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
            self._undo.enter_context(patch.object(ray_constants, name, False))
        self._undo.callback(ray.shutdown)
        _reread_environment()
        self._context = ray.init(
            self.address, _node_ip_address=self._host, logging_level=logging.WARNING
        )
        return self._context

    def close(self) -> None:
        self._undo.close()

    @staticmethod
    def status(is_closed: bool) -> str:
        return "closed" if is_closed else "running"


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _reread_environment() -> None:
    """Make Ray read our token, although the program has probably imported it already."""
    _raylet = import_module("ray._raylet")
    _raylet.Config.initialize("")
    _raylet.AuthenticationTokenLoader.instance().reset_cache()
