"""The batch job that the client itself runs in, with the nodes, cores and time that it has."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from hpcdispatch.resources import Size
from hpcdispatch.schedulers.local import Local


class SlurmAllocation(Local):
    _kind = "slurm allocation"
    _base_template = "slurm.sh.j2"
    _is_loopback = False

    def _size(self) -> Size:
        # In a shell from salloc, only the second is set: 32(x2).
        listed = os.environ.get("SLURM_CPUS_ON_NODE") or os.environ.get("SLURM_JOB_CPUS_PER_NODE")
        cores = int(re.split(r"\D", listed or "")[0] or self.cores)
        nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        return replace(super()._size(), cores=cores, nodes=nodes)


class PbsAllocation(Local):
    _kind = "pbs allocation"
    _base_template = "pbs.sh.j2"
    _is_loopback = False

    def _size(self) -> Size:
        nodes = 1
        with suppress(KeyError, OSError):
            nodes = len({*Path(os.environ["PBS_NODEFILE"]).read_text().split()})
        cores = int(os.environ.get("NCPUS") or self.cores)
        return replace(super()._size(), cores=cores, nodes=nodes)
