"""Starting Ray so that it demands a token and contacts no outside address."""

import json
import logging
import os
import secrets
import site
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from hpcdispatch.engines.addresses import outward
from hpcdispatch.engines.base import EngineError, HeadConfig, WorkerConfig
from hpcdispatch.file_io import private_scratch, write_whole
from hpcdispatch.processes import Child

#: A node offers a resource with this prefix and its name.
MEMBER = "hpcdispatch/"


def closed_environment(credential: object) -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(credential),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        # Otherwise each process looks up the route to a public address, to learn its own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_START_HOOK": f"{__name__}.start_hook",
        # Under `uv run` it would upload the project, to be installed anew for each worker.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


def _environment(credential: object, extra: Mapping[str, str]) -> dict[str, str]:
    """The variables for Ray. It reads them as it is imported, so they must be set first."""
    others = ("RAY_ADDRESS", "RAY_AUTH", "RAY_USE_TLS", "RAY_RUNTIME_ENV_HOOK", "RAY_JOB_CONFIG")
    # Ray refuses AMD's first variable without the second, which numbers the devices of the first.
    devices = os.environ.get("ROCR_VISIBLE_DEVICES")
    places = ",".join(str(place) for place, each in enumerate((devices or "").split(",")) if each)
    return {
        **({} if devices is None else {"HIP_VISIBLE_DEVICES": places}),
        "RAY_worker_niceness": "0",
        # It judges by the whole machine's memory, and would kill our tasks for other users' jobs.
        "RAY_memory_monitor_refresh_ms": "0",
        **{name: value for name, value in os.environ.items() if not name.startswith(others)},
        **closed_environment(credential),
        **extra,
    }


def start_hook(params: Any, is_head: bool) -> None:
    """Patch Ray's private names as `ray start` begins. A test in test_ray.py pins each one."""
    from ray._private import node, ray_constants, services

    # The API server probes cloud metadata addresses, even with no dashboard and no usage report.
    if not params.include_dashboard:
        node.Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]
    services.node_ip_address_from_perspective = lambda *_: params.node_ip_address  # type: ignore[attr-defined]
    ray_constants.ENABLE_RAY_CLUSTER = True


def _start_command(host: str, scratch: object, resources: dict[str, int], *flags: str) -> list[str]:
    return [
        *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags),
        f"--node-ip-address={host}",
        f"--temp-dir={scratch}",
        # Naming the TPUs keeps Ray from asking a cloud's metadata server about them.
        f"--resources={json.dumps({'TPU': 0, **resources})}",
        # Any free port, so that nodes on one host do not clash.
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
        "--disable-usage-stats",
    ]


class HostedHead:
    """A Ray head, with this process as a driver. Ray listens on every interface."""

    def __init__(self, config: HeadConfig, variables: Mapping[str, str], *flags: str) -> None:
        write_whole(config.credential, secrets.token_hex(32).encode())
        self._scratch = private_scratch()
        environment, host = _environment(config.credential, variables), outward(config.hosts)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        if config.dashboard:  # This file in its home keeps the API server from probing.
            Path(self._scratch.name, "ray_bootstrap_config.yaml").write_text("{}")
            environment |= {"HOME": self._scratch.name, "PYTHONUSERBASE": site.getuserbase()}
        flags = ("--head", "--port=0", "--num-cpus=0", "--num-gpus=0", "--no-monitor", *flags)
        flags += (f"--include-dashboard={config.dashboard}",)
        command = _start_command(host, self._scratch.name, {}, *flags)
        self._process = Child(command, env=environment, stdout=subprocess.DEVNULL)
        import ray

        self._ray: Any = ray
        address = self._await_address()
        self._context: Any = ray.init(
            address, _node_ip_address=host, logging_level=logging.ERROR, log_to_driver=False
        )
        self.addresses = [(each, int(address.rpartition(":")[2])) for each in config.hosts]

    def _await_address(self) -> str:
        announcement = Path(self._scratch.name, "ray_current_cluster")
        while not (announcement.exists() and (address := announcement.read_text().strip())):
            if self._process.process.poll() is not None:
                self.close()
                raise EngineError("`ray start --head` failed.")
            time.sleep(0.05)
        return address

    def _check_alive(self) -> None:
        if self._process.process.poll() is not None:
            raise EngineError("Ray's head has died.")

    def close(self) -> None:
        self._process.kill()
        self._scratch.cleanup()


def become_node(config: WorkerConfig, variables: Mapping[str, str], *flags: str) -> NoReturn:
    size = config.size
    flags = ("--address={}:{}".format(*config.head), *flags)
    flags += (f"--num-cpus={size.cores}", f"--num-gpus={size.gpus}")
    flags += (f"--memory={size.memory * 2**20}",) if size.memory else ()
    resources = {MEMBER + config.member: 1}
    command = _start_command(config.host, config.scratch, resources, *flags)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Its greeting tells users to run `ray stop`.
    os.execve(command[0], command, _environment(config.credential, variables))
