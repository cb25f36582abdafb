"""The nodes of someone else's Ray cluster. A job is an actor that holds what one has free."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hpcdispatch.engines.existing_cluster import run_script
from hpcdispatch.resources import Size

_NAMESPACE = "hpcdispatch"
_TIMEOUT = 45


class _JobActor:
    def start(self, script: str, job: str, size: Size) -> None:
        import ray

        def hold() -> None:
            run_script(script, job, size)
            ray.kill(me)

        me = ray.get_runtime_context().current_actor
        threading.Thread(target=hold, daemon=True).start()


class ExistingCluster:
    def __init__(self, address: str, credentials: str) -> None:
        # Ray takes its token from the environment, as it does for the user's own drivers.
        # Otherwise it looks up the route to a public address, to learn its own.
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # See `closed_environment`.
        import ray

        self._ray: Any = ray
        ray.init(address, namespace=_NAMESPACE, logging_level=logging.ERROR, log_to_driver=False)

    def _holders(self) -> dict[str, str]:
        return dict(name.split("@") for name in self._ray.util.list_named_actors())

    def _on(self, node: str) -> object:
        return self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)

    def sizes(self, only_free: bool) -> dict[str, Size]:
        state, taken = self._ray._private.state, self._holders().values() if only_free else ()
        read = state.available_resources_per_node if only_free else state.total_resources_per_node
        return {
            node: Size(
                int(r["CPU"]), int(r.get("memory", 0)) // 2**20 or None, int(r.get("GPU", 0))
            )
            for node, r in read().items()
            if node not in taken and r.get("CPU", 0) >= 1
        }

    def jobs(self) -> set[str]:
        return set(self._holders())

    def inspect(self, worker: str, check: Callable[[], Any]) -> Any:
        remote = self._ray.remote(num_cpus=0, scheduling_strategy=self._on(worker))(check)
        return self._ray.get(remote.remote(), timeout=_TIMEOUT)

    def start(self, worker: str, job: str, script: str, size: Size) -> None:
        holder = self._ray.remote(_JobActor).options(
            name=f"{job}@{worker}",
            lifetime="detached",
            num_cpus=size.cores,
            num_gpus=size.gpus,
            scheduling_strategy=self._on(worker),
        )
        try:
            self._ray.get(holder.remote().start.remote(script, job, size), timeout=_TIMEOUT)
        except BaseException:
            self._end(job)
            raise

    def _end(self, job: str) -> None:
        with suppress(KeyError, ValueError):
            self._ray.kill(self._ray.get_actor(f"{job}@{self._holders()[job]}"))

    def request_worker(self) -> None:
        pass
