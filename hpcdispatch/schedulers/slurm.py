"""SLURM."""

from __future__ import annotations

import math
import os
import re
import signal
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import ClassVar

import psutil
from msgspec.structs import replace

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Job, JobEnd, JobState
from hpcdispatch.options import Option, line, optional
from hpcdispatch.resources import Size
from hpcdispatch.schedulers.batch import BatchScheduler, Directive
from hpcdispatch.schedulers.commands import Commands
from hpcdispatch.schedulers.local import CurrentAllocation
from hpcdispatch.schedulers.queue import FORGOTTEN, SUBMIT_TIMEOUT, QueueError, RefusedError, Report
from hpcdispatch.schedulers.script import slurm_value
from hpcdispatch.units import parse_memory

_SYNONYMS = {
    "-A": "--account",
    "-a": "--array",
    "-C": "--constraint",
    "-c": "--cpus-per-task",
    "-J": "--job-name",
    "-M": "--clusters",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-Q": "--quiet",
    "-q": "--qos",
    "-t": "--time",
    "-W": "--wait",
    "-G": "--gres",
    "--gpus": "--gres",
    "--gpus-per-node": "--gres",
    "--mem-per-cpu": "--mem",
    "--mem-per-gpu": "--mem",
    "--no-requeue": "--requeue",
    "--ntasks-per-node": "--ntasks",
    "--cpus-per-gpu": "--cpus-per-task",
}


class SlurmAllocation(CurrentAllocation):
    kind = "slurm allocation"
    base_template = "slurm.sh.j2"

    def size(self) -> Size:
        # In a shell from salloc, only the second is set: 32(x2).
        listed = os.environ.get("SLURM_CPUS_ON_NODE") or os.environ.get("SLURM_JOB_CPUS_PER_NODE")
        cores = int(re.split(r"\D", listed or "")[0] or self.cores)
        nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        return replace(super().size(), cores=cores, nodes=nodes)


class SLURM(BatchScheduler):
    """A pool of identical SLURM jobs."""

    partition = Option(optional(line), None, "SLURM's word for the queue.")
    qos = Option(optional(line), None, "The quality of service (SLURM).")
    constraint = Option(optional(line), None, "Features that nodes must have (SLURM).")
    memory_per_core = Option(optional(parse_memory), None, "Memory for each core (SLURM).")

    kind, order = "slurm", 1
    base_template = "slurm.sh.j2"
    submit_command = "sbatch"
    allocation, job_id_variable = SlurmAllocation, "SLURM_JOB_ID"
    job_variables = "(SLURMD?|SBATCH|SRUN|SALLOC)_.*"
    step_variables = "(?!SLURM_JWT$)(SLURM|SRUN_|PMIX?_).*"
    exclusive = ("queue", "partition"), ("memory", "memory_per_core")
    reserved_flags: ClassVar = {
        "--array": "hpcdispatch submits as many jobs as the work needs, up to max_jobs",
        "--job-name": "each job gets a name of its own, by which it can be found again",
        "--requeue": "hpcdispatch restarts jobs itself",
        "--quiet": "it hides the job's id",
        "--test-only": "no job would be queued; use --dry-run to see the script",
        "--wait": "sbatch has to return at once",
    }

    def own_directives(self, directory: RunDirectory) -> Iterator[Directive]:
        if "\\" in str(directory.path):
            raise UsageError(f"SLURM cannot log to {directory}. Choose a path with no backslash.")
        ranks = self.ranks_per_node or 1
        log = str(directory.scheduler_logs).replace("%", "%%") + "/%x.o%j"
        flags: list[tuple[str, object, tuple[str, ...]]] = [
            ("job-name", "hpcdispatch", ()),
            ("nodes", self.nodes, ("nodes",)),
            ("ntasks", self.nodes * ranks, ("ranks_per_node",)),
            ("ntasks-per-node", ranks, ("ranks_per_node",)),
            ("cpus-per-task", self.cores // ranks, ("cores",)),
            ("time", _time_limit(self.walltime or 0), ("walltime",)),
            ("mem", self.memory and f"{self.memory}M", ("memory",)),
            (
                "mem-per-cpu",
                self.memory_per_core and f"{self.memory_per_core}M",
                ("memory_per_core",),
            ),
            ("gres", self.gpus != "0" and f"gpu:{self.gpus}", ("gpus",)),
            ("partition", self.partition or self.queue, ("partition", "queue")),
            ("account", self.account, ("account",)),
            ("qos", self.qos, ("qos",)),
            ("constraint", self.constraint, ("constraint",)),
            ("output", log, ()),
            ("open-mode", "append", ()),
        ]
        for flag, value, options in flags:
            if value:
                yield Directive(f"--{flag}={slurm_value(value)}", options)
        yield Directive("--no-requeue")
        if self.nodes > 1:
            yield Directive("--no-kill")

    def size(self) -> Size:
        memory = self.memory_per_core * self.cores if self.memory_per_core else self.memory
        return replace(super().size(), memory=memory)

    @staticmethod
    def settings_in(directive: str) -> set[str]:
        unquoted = re.sub(r'"(\\.|[^"\\])*"', "", directive)
        flags = re.findall(r"(?:^|\s)(--[\w-]+|-\w)", unquoted)
        if re.fullmatch(r"--gres[= ](?!.*gpu).*", directive):
            return {"--gres, not of GPUs"}
        return {_SYNONYMS.get(flag, flag) for flag in flags}

    def open_queue(self, directory: RunDirectory, environ: Mapping[str, str]) -> SlurmQueue:
        header = self.header(directory)
        settings = {setting for directive in header for setting in self.settings_in(directive)}
        clusters = re.search(r"(?:^|\s)(?:--clusters?[= ]|-M ?)(\S+)", "\n".join(header))
        commands = Commands(self.command_prefix or [], _clean_environment(environ, settings))
        return SlurmQueue(commands, clusters[1] if clusters else None)

    @staticmethod
    def granted_memory(environ: Mapping[str, str], cores: int) -> int:
        for_each_core = int(environ.get("SLURM_MEM_PER_CPU", 0))
        return int(environ.get("SLURM_MEM_PER_NODE", 0)) or for_each_core * cores

    @staticmethod
    def forward_signal(process: psutil.Process, number: int) -> bool:
        """Signal srun's tasks through scancel, since srun answers most signals by killing them."""
        if process.name() == "srun" and number not in (signal.SIGUSR1, signal.SIGUSR2):
            with suppress(OSError, subprocess.SubprocessError, KeyError):
                listing = _ask("scontrol", "--oneliner", "show", "step", os.environ["SLURM_JOB_ID"])
                own_step = rf"StepId=(\S+) .*SrunHost:Pid=\S+:{process.pid}\b"
                if steps := re.findall(own_step, listing):
                    _ask("scancel", f"--signal={int(number)}", *steps)
                    return True
        return False

    @staticmethod
    def log_names(job: Job, name: str) -> list[str]:
        return [f"{name}.o{job.number}"]


def _ask(*argv: str) -> str:
    return subprocess.run(argv, capture_output=True, text=True, check=True, timeout=20).stdout


def _time_limit(seconds: float) -> str:
    minutes, second = divmod(math.ceil(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours // 24}-{hours % 24:02}:{minute:02}:{second:02}"


def _clean_environment(inherited: Mapping[str, str], header: Collection[str]) -> dict[str, str]:
    """The variables, except those that outrank the header, hide jobs, or describe an outer job."""
    kept = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"}
    # Sites set these on purpose, so they stand in for options that the user left out.
    site_defaults = ("account", "partition", "qos", "reservation")
    kept |= {f"SBATCH_{name.upper()}" for name in site_defaults if f"--{name}" not in header}
    dropped = ("SLURM", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "HPCDISPATCH_", "PMI_", "PMIX_")
    of_enclosing_job = ("TMPDIR", "CUDA_VISIBLE_", "ROCR_VISIBLE_", "GPU_DEVICE_ORDINAL")
    prefixes = (*dropped, *of_enclosing_job) if "SLURM_JOB_ID" in inherited else dropped
    return {k: v for k, v in inherited.items() if k in kept or not k.startswith(prefixes)}


_SUBMITTED = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", re.M)
_TRANSIENT_ERROR = re.compile(
    r"timed out|Unable to contact|temporarily|(Max|Grp)Submit|Connection (refused|reset|closed)"
    r"|Zero Bytes|Unexpected message|backup controller|Communication connection failure"
    r"|MaxJobCount|queue full|Rate limit|record, try again",
    re.IGNORECASE,
)
# No character here means anything to a shell, which `command_prefix="ssh ..."` puts in between.
_COLUMNS = "%i@%T@%r@%j@%N"
_ROW = re.compile(r"^(\d+)@([A-Z_]+)@([^@\n]*)@(.*?)(?:@([^@\n]*))?$", re.MULTILINE)
_ENDS = {
    "TIMEOUT": JobEnd.WALLTIME,
    "PREEMPTED": JobEnd.PREEMPTED,
    "OUT_OF_MEMORY": JobEnd.MEMORY,
    **dict.fromkeys(("CANCELLED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"), JobEnd.OUTSIDE),
    **dict.fromkeys(("COMPLETED", "FAILED"), JobEnd.OTHER),
}
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_STUCK = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config|Down|Inactive)|NeverSatisfied|PerJobLimit"
    r"|Max\w+Per(Job|Node)|QOSMin|MaxMemPerLimit|[Hh]eld|HOLD|BadConstraints|Invalid|NotAllowed"
)


class SlurmQueue:
    """sbatch, squeue and scancel. A job on another cluster has the id `42;cluster`."""

    def __init__(self, commands: Commands, clusters: str | None) -> None:
        self._commands = commands
        self._clusters = clusters

    def submit(self, name: str, script: str, after: str | None, avoid: Collection[str]) -> str:
        flags = ["--parsable", "--ignore-pbs", f"--job-name={name}"]
        if after:
            flags.append(f"--dependency=afterany:{after.partition(';')[0]}")
        # This flag takes the place of the header's, which cannot be added to if it names a file.
        own = re.findall(r"""(?m)^#SBATCH.*\s(?:--exclude[= ]|-x ?)["']?([^\s"']+)""", script)[-1:]
        if avoid and "/" not in "".join(own):
            flags.append(f"--exclude={','.join([*own, *avoid])}")
        reply = self._commands.run("sbatch", *flags, stdin=script, timeout=SUBMIT_TIMEOUT)
        if reply.status == 0 and (found := _SUBMITTED.findall(reply.stdout)):
            return ";".join(filter(None, found[-1]))
        if reply.status <= 0 or _TRANSIENT_ERROR.search(reply.stderr):
            raise QueueError(str(reply))
        raise RefusedError(str(reply))

    def try_submit(self, script: str) -> None:
        reply = self._commands.run("sbatch", "--test-only", "--ignore-pbs", stdin=script)
        if reply.status:
            raise RefusedError(str(reply))

    def find(self, name: str) -> str | None:
        cluster = ""
        for row in self._squeue(f"--name={name}", self._clusters).splitlines():
            if row.startswith("CLUSTER: "):
                cluster = ";" + row.split()[1]
            elif (job := _ROW.match(row)) and job[4] == name:
                return job[1] + cluster
        return None

    def poll(self, ids: Collection[str]) -> dict[str, Report]:
        reports: dict[str, Report] = {}
        for cluster, numbers in self._by_cluster(ids).items():
            rows = _ROW.findall(self._squeue(f"--jobs={','.join(numbers)}", cluster))
            found = {row[0]: _report(*row[1:3])._replace(host=_one_host(row[4])) for row in rows}
            reports |= {id_: found.get(number, FORGOTTEN) for number, id_ in numbers.items()}
        return reports

    def cancel(self, ids: Collection[str]) -> None:
        for cluster, numbers in self._by_cluster(ids).items():
            reply = self._commands.run("scancel", *_cluster_flag(cluster), *numbers)
            if reply.status:
                raise QueueError(str(reply))

    def _squeue(self, selection: str, cluster: str | None) -> str:
        flags = ("--me", "--all", "--noheader", "--states=all", f"--format={_COLUMNS}")
        reply = self._commands.run("squeue", *flags, selection, *_cluster_flag(cluster))
        if "Invalid job id specified" in reply.stderr:
            return ""  # The answer for a single job that has been forgotten.
        # Wrappers and failing controllers may exit 0, and no rows must not pass for no jobs.
        troubled = "error" in reply.stderr.lower() or _TRANSIENT_ERROR.search(reply.stderr)
        if reply.status or (troubled and not _ROW.search(reply.stdout)):
            raise QueueError(str(reply))
        return reply.stdout

    def _by_cluster(self, ids: Collection[str]) -> dict[str | None, dict[str, str]]:
        clusters: defaultdict[str | None, dict[str, str]] = defaultdict(dict)
        for id_ in ids:
            number, _, cluster = id_.partition(";")
            clusters[cluster or self._clusters][number] = id_
        return clusters


def _cluster_flag(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _one_host(nodes: str) -> str:
    return nodes if re.fullmatch(r"\w[\w.-]*", nodes) else ""


def _report(state: str, reason: str) -> Report:
    reason = "" if reason == "None" else reason
    if state in _ENDS:
        # Old versions give this reason for any death by a signal, however long the job ran.
        reason = "killed by a signal" if reason in ("JobLaunchFailure", "RaisedSignal") else reason
        return Report(JobState.ENDED, f"{state} ({reason})" if reason else state, _ENDS[state])
    if state in _WAITING:
        is_stuck = bool(_STUCK.search(reason + state))
        lacks_nodes = reason.startswith(("ReqNodeNotAvail", "Nodes required"))
        return Report(JobState.PENDING, reason, is_stuck=is_stuck, lacks_nodes=lacks_nodes)
    is_suspended = state in ("SUSPENDED", "STOPPED")
    return Report(JobState.RUNNING, "" if state == "RUNNING" else state, is_suspended=is_suspended)
