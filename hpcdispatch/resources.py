"""What a task needs and what a job has. Managers and runners pack tasks by the same arithmetic."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hpcdispatch.units import count_of, format_duration, format_memory

#: GPUs are counted in thousandths, so that shares add up exactly.
WHOLE_GPU = 1000
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def own_cpus() -> list[int]:
    """The CPUs that this process may run on; none where the system cannot tell, as on macOS."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def visible_gpus(environ: Mapping[str, str], asked: int, *, may_detect: bool) -> list[str]:
    """The devices that a process with this environment has been given."""
    if (listed := next(filter(None, map(environ.get, GPU_VARIABLES)), None)) is not None:
        return [device for device in listed.split(",") if device not in ("", "-1", "NoDevFiles")]
    may_detect = may_detect and environ.keys().isdisjoint(GPU_VARIABLES)
    count = asked or (len(list(Path("/dev").glob("nvidia[0-9]*"))) if may_detect else 0)
    return [str(index) for index in range(count)]


class Demand(NamedTuple):
    """What a task needs. For a gang, cores, memory and GPUs are those of each rank."""

    whole_job: bool = False
    ranks: int = 0
    gpus: int = 0
    cores: int = 1
    #: MiB.
    memory: int = 0
    #: After kills for memory, it is given so many times its cores and memory: see `on`.
    scale: int = 1

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Demand:
        return cls(
            options.get("whole_job", False),
            options.get("ranks", 0),
            math.floor(options.get("gpus", 0) * WHOLE_GPU + 1e-6),
            options.get("cores", 1),
            options.get("memory", 0),
        )

    def on(self, node: Size) -> Demand:
        """What to set aside for it on that node: at most the whole node."""
        if self.scale == 1:
            return self
        cores, memory = min(self.cores * self.scale, node.cores), self.memory * self.scale
        if node.memory and memory >= node.memory:
            cores, memory = node.cores, node.memory
        return self._replace(cores=max(cores, self.cores), memory=max(memory, self.memory), scale=1)

    @property
    def spans_job(self) -> bool:
        return self.whole_job or self.ranks > 0


class Room(msgspec.Struct, array_like=True):
    """What is free on a node."""

    cores: int = 0
    #: MiB, or None if that is not known.
    memory: int | None = None
    #: Of each device.
    gpus: list[int] = []

    def count(self, demand: Demand) -> int:
        """How many such tasks, or ranks, it can hold."""
        count = self.cores // demand.cores
        if demand.memory and self.memory is not None:
            count = min(count, self.memory // demand.memory)
        if demand.gpus > WHOLE_GPU:
            count = min(count, self.gpus.count(WHOLE_GPU) * WHOLE_GPU // demand.gpus)
        elif demand.gpus:
            count = min(count, sum(free // demand.gpus for free in self.gpus))
        return max(count, 0)

    def choose_gpus(self, demand: Demand) -> list[int]:
        """The fullest devices that will do, which leaves whole ones for those who need them."""
        if not demand.gpus:
            return []
        share = min(demand.gpus, WHOLE_GPU)
        usable = sorted((free, index) for index, free in enumerate(self.gpus) if free >= share)
        return [index for _, index in usable[: demand.gpus // share]]

    def shared_with(self, other: Room) -> Room:
        """What is free in both views of one node."""
        memory = None if self.memory is None else min(self.memory, other.memory or 0)
        return Room(min(self.cores, other.cores), memory, list(map(min, self.gpus, other.gpus)))

    def take(self, demand: Demand, gpus: list[int]) -> None:
        self.cores = 0 if demand.whole_job else self.cores - demand.cores
        if self.memory is not None:
            self.memory -= demand.memory
        for index in gpus:
            self.gpus[index] -= min(demand.gpus, WHOLE_GPU)


class Size(msgspec.Struct, array_like=True, frozen=True):
    """The size of a job or of one node. Cores, memory and GPUs are those of each node."""

    cores: int
    memory: int | None = None
    gpus: int = 0
    nodes: int = 1
    walltime: float | None = None

    def room(self) -> Room:
        return Room(self.cores, self.memory, [WHOLE_GPU] * self.gpus)

    def count(self, demand: Demand) -> int:
        """How many such tasks it can run at once."""
        count = self.room().count(demand.on(self)) * self.nodes // max(demand.ranks, 1)
        return min(count, 1) if demand.whole_job else count

    def memory_for(self, demand: Demand) -> int:
        """A task's MiB on this node: what it asks for, or else the share of its cores."""
        if demand.whole_job or demand.cores >= self.cores:
            return self.memory or demand.memory
        return demand.memory or (self.memory or 0) * demand.cores // self.cores

    def misfit(self, demand: Demand, expected_time: float = 0) -> str | None:
        """Why it can never run such a task, if it cannot."""
        if self.walltime and expected_time > self.walltime:
            return (
                f"it is expected to take {format_duration(expected_time)}, but jobs have a "
                f"walltime of {format_duration(self.walltime)}"
            )
        if demand.cores > self.cores:
            return f"it needs {count_of(demand.cores, 'core')}, but nodes have {self.cores}"
        if demand.gpus > self.gpus * WHOLE_GPU:
            return f"it needs gpus={demand.gpus / WHOLE_GPU:g}, but nodes have {self.gpus}"
        if self.memory is not None and demand.memory > self.memory:
            needed, given = (format_memory(size * 2**20) for size in (demand.memory, self.memory))
            return f"it needs {needed} of memory, but nodes have {given}"
        if not self.count(demand):
            most = self.room().count(demand) * self.nodes
            return f"it has {demand.ranks} ranks, but a job has room for {most} of them"
        return None
