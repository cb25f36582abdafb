"""The part of a node that each task gets, and the environment that tells it so."""

import os
import random
import socket
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hpcdispatch.engines.addresses import LOOPBACK
from hpcdispatch.engines.messages import Rank
from hpcdispatch.resources import GPU_VARIABLES, Demand, Room, own_cpus
from hpcdispatch.runner.allocation import Allocation
from hpcdispatch.schedulers import BATCH_SYSTEMS
from hpcdispatch.schedulers.user_script import EnvChanges
from hpcdispatch.tasks.variables import THREAD_SETTINGS, describes_job, mpi_slots

#: Begins the names of variables that the job script has set aside for tasks with the whole job.
_BATCH = "HPCDISPATCH_BATCH_"
#: Below those that Linux hands out, or another process might get one before rank 0 listens on it.
_GANG_PORTS = range(20_000, 32_768)

#: They keep `mpirun` on this host, and its ranks on the CPUs that they inherit. By itself, each
#: `mpirun` of Open MPI would count the whole job's slots, and bind its ranks to the same cores.
_LOCAL_MPI = {
    **dict.fromkeys(("OMPI_MCA_ras", "PRTE_MCA_ras"), "^slurm,tm,pbs"),
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


class Binding(NamedTuple):
    """The CPUs and GPUs of one running task."""

    demand: Demand
    #: Empty where tasks are not pinned.
    cpus: list[int]
    #: Places in the allocation's list.
    gpus: list[int]


class Binder:
    """Hands out the node's CPUs and GPUs."""

    def __init__(self, allocation: Allocation, scratch: str) -> None:
        self._allocation, self._scratch = allocation, scratch
        self._parts: dict[int, EnvChanges] = {}
        self.size = allocation.size
        mask = own_cpus()
        # A wider mask is shared with other jobs, and we cannot know which CPUs those use.
        self._cpus = mask if len(mask) == allocation.size.cores else []
        if not allocation.settings.queued and self._cpus:  # Or all runs would begin on CPU 0.
            shift = random.randrange(len(mask))
            self._cpus = mask[shift:] + mask[:shift]
        self._port = _bind_free_port()

    def capacity(self, demand: Demand) -> int:
        return self._allocation.size.room().count(demand)

    def unused(self, taken: Iterable[Binding]) -> tuple[Room, list[int]]:
        room, busy = self._allocation.size.room(), set()
        for binding in taken:
            room.take(binding.demand, binding.gpus)
            busy.update(binding.cpus)
        return room, [cpu for cpu in self._cpus if cpu not in busy]

    def take(self, demand: Demand, room: Room, cpus: list[int]) -> Binding:
        """Bind a task, out of the room and the CPUs that `unused` gave."""
        count = len(cpus) if demand.whole_job else demand.cores
        binding = Binding(demand, cpus[:count], room.choose_gpus(demand))
        room.take(demand, binding.gpus)
        del cpus[:count]
        return binding

    @property
    def rendezvous(self) -> tuple[str, int]:
        return self._allocation.address, self._port.getsockname()[1]

    def free_port(self, port: int) -> None:
        if port == self.rendezvous[1]:
            held, self._port = self._port, _bind_free_port()
            held.close()

    def changes(
        self, options: Mapping[str, Any], bindings: Sequence[Binding], rank: Rank | None
    ) -> EnvChanges:
        """How a slot's environment differs from ours. `bindings` are the task's on this node."""
        demand = bindings[0].demand
        if demand.whole_job:
            return {**_batch_environment(), **options.get("env", {})}
        changes: EnvChanges = {}
        if (cores := options.get("cores", 1)) > 1:  # Any more are set aside only for their memory.
            changes |= dict.fromkeys(THREAD_SETTINGS, str(cores))
        if demand.gpus or (self._allocation.gpus and not self._allocation.settings.shares_gpus):
            changes |= self._show_only(sorted({index for each in bindings for index in each.gpus}))
        if rank:
            numbers = {"RANK": rank.rank, "WORLD_SIZE": demand.ranks, "MASTER_PORT": rank.port}
            numbers |= {"LOCAL_RANK": rank.local, "LOCAL_WORLD_SIZE": rank.local_size}
            changes |= {name: str(number) for name, number in numbers.items()}
            changes["MASTER_ADDR"] = rank.host or LOOPBACK
        else:
            changes |= self._part_of_job(cores)
        return {**changes, **options.get("env", {})}

    def _part_of_job(self, cores: int) -> EnvChanges:
        """Show a task its own cores as if they were its job, for `mpirun` and `srun`."""
        if cores not in self._parts:
            for_mpi, part = {**_LOCAL_MPI, **mpi_slots(cores)}, EnvChanges()
            settings = self._allocation.settings
            for batch in BATCH_SYSTEMS if settings.queued or settings.in_allocation else ():
                if batch.job_id_variable in os.environ:
                    dialect = batch.dialect_of_scripts
                    part = dialect.for_part_of_job(os.environ, cores, self._scratch)
                    for_mpi["HYDRA_LAUNCHER"] = "fork"  # For MPICH.
            # Their names, for a wrapper to take away from any job that the task submits.
            self._parts[cores] = {**for_mpi, **part, "HPCDISPATCH_CONFINING": " ".join(for_mpi)}
        return self._parts[cores]

    def _show_only(self, places: list[int]) -> EnvChanges:
        devices = ",".join(self._allocation.gpus[place] for place in places)
        cuda, rocr = GPU_VARIABLES
        if rocr not in os.environ:
            return {cuda: devices}
        # A job may have both. AMD's runtime applies one after the other, so it gets only one.
        return {rocr: devices, cuda: None if Path("/dev/kfd").exists() else devices}


def _batch_environment() -> EnvChanges:
    saved = {k.removeprefix(_BATCH): v for k, v in os.environ.items() if k.startswith(_BATCH)}
    return {k: v for k, v in saved.items() if describes_job(k) or k not in os.environ}


def _bind_free_port() -> socket.socket:
    """A socket that never listens, and only keeps its port from being given to anyone else."""
    held = socket.socket()
    for port in random.sample(_GANG_PORTS, 100):
        with suppress(OSError):
            held.bind((LOOPBACK, port))
            return held
    held.bind((LOOPBACK, 0))
    return held
