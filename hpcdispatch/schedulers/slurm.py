"""SLURM."""

from __future__ import annotations

import math
import os
import re
import signal
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import psutil
from msgspec.structs import replace

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import JobEnd, JobState
from hpcdispatch.options import Option, line, optional
from hpcdispatch.resources import Size
from hpcdispatch.schedulers.batch import BatchScheduler, Directive, Grant
from hpcdispatch.schedulers.commands import CommandOutput, Commands
from hpcdispatch.schedulers.local import CurrentAllocation
from hpcdispatch.schedulers.queue import (
    FORGOTTEN,
    SUBMIT_TIMEOUT,
    LimitError,
    QueueError,
    RefusedError,
    Report,
    Submitted,
)
from hpcdispatch.schedulers.script import slurm_value
from hpcdispatch.schedulers.slurm_script import SHORT_FLAGS, SlurmScript, requested_time
from hpcdispatch.units import parse_memory, read_clock

_SYNONYMS = {
    **SHORT_FLAGS,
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
    submit_command, directive_prefix, launcher = "sbatch", SlurmScript.prefix, "srun"
    dialect_of_scripts = SlurmScript
    allocation, job_id_variable = SlurmAllocation, "SLURM_JOB_ID"
    node_daemon = "slurmstepd"
    job_variables, directory_variable = "(SLURMD?|SBATCH|SRUN|SALLOC)_.*", "SLURM_SUBMIT_DIR"
    exclusive = ("queue", "partition"), ("memory", "memory_per_core")
    reserved_flags: ClassVar = {
        "--array": "hpcdispatch submits as many jobs as the work needs, up to max_jobs",
        "--job-name": "each job gets a name of its own, by which it can be found again",
        "--requeue": "hpcdispatch restarts jobs itself",
        "--quiet": "it hides the job's id",
        "--test-only": "no job would be queued; use --dry-run to see the script",
        "--wait": "sbatch has to return at once",
    }
    walltime_flag = "--time="
    jobqueue_flags: ClassVar = {flag: SHORT_FLAGS[flag] for flag in ("-n", "-t", "-p", "-A")}

    def own_directives(self, directory: RunDirectory) -> Iterator[Directive]:
        if "\\" in str(directory.path):
            raise UsageError(f"SLURM cannot log to {directory}. Choose a path with no backslash.")
        ranks = self.ranks_per_node or 1
        nodes = _flags_in(self.directives).get("--nodes", str(self.nodes))
        log = str(directory.scheduler_logs).replace("%", "%%") + "/hpcdispatch.o%j"
        flags: list[tuple[str, object, tuple[str, ...]]] = [
            ("job-name", "hpcdispatch", ()),
            ("nodes", self.nodes, ("nodes",)),
            ("ntasks", nodes.isdecimal() and int(nodes) * ranks, ("ranks_per_node",)),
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
        if nodes != "1":
            yield Directive("--no-kill")

    def size(self) -> Size:
        size, for_each_core = super().size(), self.memory_per_core
        return replace(size, memory=for_each_core * size.cores) if for_each_core else size

    def known_walltime_limit(self) -> float:
        if self.qos or not (partition := self.partition or self.queue):
            return 0 if self.qos else math.inf
        with suppress(QueueError, ValueError):
            commands = Commands(self.command_prefix or [], os.environ)
            reply = commands.run("sinfo", "--noheader", f"--partition={partition}", "--format=%l")
            return min(requested_time(limit) or math.inf for limit in reply.stdout.split())
        return 0

    @staticmethod
    def size_in(header: Sequence[str]) -> dict[str, Any]:
        flags, size = _flags_in(header), dict[str, Any]()

        def count(flag: str) -> int:
            return int(re.split(r"\D", flags.get(flag, ""))[0] or 0)

        if nodes := count("--nodes"):
            size["nodes"] = nodes
        ranks = count("--ntasks-per-node") or (nodes == 1 and count("--ntasks"))
        if cores := ranks * count("--cpus-per-task"):
            size["cores"] = cores
        if "--time" in flags:
            with suppress(ValueError):  # sbatch will say what is wrong with it.
                size["walltime"] = requested_time(flags["--time"])
        return size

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
        flags = _flags_in(header)
        commands = Commands(self.command_prefix or [], _clean_environment(environ, settings))
        return SlurmQueue(commands, flags.get("--clusters") or flags.get("--cluster"))

    @classmethod
    def grant(cls, environ: Mapping[str, str], script: str, *, by_hand: bool) -> Grant:
        """SLURM rounds cores up, for memory or to whole cores. Those are not for more tasks."""
        cores, header = int(environ["HPCDISPATCH_CORES"]), cls.header_of(script)
        for_each_core = int(environ.get("SLURM_MEM_PER_CPU", 0))
        memory = int(environ.get("SLURM_MEM_PER_NODE", 0)) or for_each_core * cores
        if not header:
            return Grant(memory=memory)
        asked = cls.size_in(header).get("cores", cores)
        if by_hand:  # Flags to sbatch may have asked for more.
            ranks = re.split(r"\D", environ.get("SLURM_TASKS_PER_NODE", "1"))[0]
            asked = max(asked, int(ranks) * int(environ.get("SLURM_CPUS_PER_TASK", 1)))
        of_node = map(int, environ.get("HPCDISPATCH_NODE_CORES", "").split())
        is_whole = _flags_in(header).get("--exclusive") == "" or any(cores >= n for n in of_node)
        return Grant(cores, cores if is_whole else min(asked, cores), memory)

    @staticmethod
    def end_in_log(log: str) -> Report | None:
        if "Exceeded job memory limit" in log:  # Where it is enforced without cgroups.
            return Report(JobState.ENDED, "went over its memory", JobEnd.MEMORY)
        return None

    @staticmethod
    def signal_steps(launcher: psutil.Process, number: int) -> None:
        """Go through scancel, since srun answers most signals by killing its step."""
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            with suppress(OSError, subprocess.SubprocessError, KeyError):
                listing = _ask("scontrol", "--oneliner", "show", "step", os.environ["SLURM_JOB_ID"])
                own_step = rf"StepId=(\S+) .*SrunHost:Pid=\S+:{launcher.pid}\b"
                if steps := re.findall(own_step, listing):
                    _ask("scancel", f"--signal={int(number)}", *steps)
                    return
        launcher.send_signal(number)


def _flags_in(header: Sequence[str]) -> dict[str, str]:
    """The value of each flag, by its long name. As for sbatch, the last one counts."""
    text = "\n".join(directive.partition(" #")[0] for directive in header)
    flags = re.findall(r"""(?:^|\s)(--[\w-]+|-\w)[= \t]*["']?((?!-)[^\s"']*)?""", text)
    return {SHORT_FLAGS.get(flag, flag): value for flag, value in flags}


def _ask(*argv: str) -> str:
    return subprocess.run(argv, capture_output=True, text=True, check=True, timeout=20).stdout


def _time_limit(seconds: float) -> str:
    minutes, second = divmod(math.ceil(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours // 24}-{hours % 24:02}:{minute:02}:{second:02}"


def _clean_environment(inherited: Mapping[str, str], header: Collection[str]) -> dict[str, str]:
    """The variables, except those that outrank the header, hide jobs, or describe an outer job."""
    kept = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"}
    kept |= {name for name in inherited if name.startswith("SLURM_SACK_")}  # For auth/slurm.
    # Sites set these on purpose, so they stand in for options that the user left out.
    site_defaults = ("account", "partition", "qos", "reservation")
    kept |= {f"SBATCH_{name.upper()}" for name in site_defaults if f"--{name}" not in header}
    dropped = ("SLURM", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "HPCDISPATCH_", "PMI_", "PMIX_")
    of_enclosing_job = ("TMPDIR", "CUDA_VISIBLE_", "ROCR_VISIBLE_", "GPU_DEVICE_ORDINAL")
    prefixes = (*dropped, *of_enclosing_job) if "SLURM_JOB_ID" in inherited else dropped
    return {k: v for k, v in inherited.items() if k in kept or not k.startswith(prefixes)}


_SUBMITTED = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", re.M)
#: What is waited out even at a pool's first submission, since it says nothing of the options.
_TRANSIENT_ERROR = re.compile(
    r"timed out|Unable to contact|temporarily|Connection (refused|reset|closed)|Zero Bytes"
    r"|Unexpected message|backup controller|Communication connection failure|standby mode"
    r"|Protocol authentication error|MaxJobCount|queue full|Rate limit|record, try again",
    re.IGNORECASE,
)
_LIMIT_ERROR = re.compile(r"(Max|Grp)Submit")
# No character here means anything to a shell, which `command_prefix="ssh ..."` puts in between.
_COLUMNS = "%i@%T@%r@%N@%D@%l@%j"
_ROW = re.compile(r"^(\d+)@([A-Z_]+)@(.*?)@([^@\n]*)@(\d+)[^@\n]*@([^@\n]*)@(.*)$", re.MULTILINE)
_ENDS = {
    "TIMEOUT": JobEnd.WALLTIME,
    "PREEMPTED": JobEnd.PREEMPTED,
    "OUT_OF_MEMORY": JobEnd.MEMORY,
    **dict.fromkeys(("CANCELLED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"), JobEnd.OUTSIDE),
    **dict.fromkeys(("COMPLETED", "FAILED"), JobEnd.OTHER),
}
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_STUCK = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|NeverSatisfied|PerJobLimit"
    r"|Max\w+Per(Job|Node)|QOSMin|MaxMemPerLimit|[Hh]eld|HOLD|BadConstraints|Invalid|NotAllowed"
)


class SlurmQueue:
    """sbatch, squeue and scancel. A job on another cluster has the id `42;cluster`."""

    def __init__(self, commands: Commands, clusters: str | None) -> None:
        self._commands = commands
        self._clusters = clusters

    def submit(
        self, name: str, script: str, after: str | None, avoid: Collection[str]
    ) -> Submitted:
        flags = ["--parsable", "--ignore-pbs", f"--job-name={name}"]
        if after:
            flags.append(f"--dependency=afterany:{after.partition(';')[0]}")
        # This flag takes the place of the header's, which cannot be added to if it names a file.
        own = _flags_in(SLURM.header_of(script)).get("--exclude", "")
        if avoid and "/" not in own:
            flags.append(f"--exclude={','.join(filter(None, [own, *avoid]))}")
        reply = self._commands.run("sbatch", *flags, stdin=script, timeout=SUBMIT_TIMEOUT)
        if reply.status == 0 and (found := _SUBMITTED.findall(reply.stdout)):
            return Submitted(";".join(filter(None, found[-1])), reply.stderr.strip())
        raise _error_in(reply)

    def try_submit(self, script: str) -> None:
        reply = self._commands.run("sbatch", "--test-only", "--ignore-pbs", stdin=script)
        if reply.status:
            raise _error_in(reply)

    def find(self, name: str) -> str | None:
        cluster = ""
        for row in self._squeue(self._clusters).splitlines():  # A site may have added to its name.
            if row.startswith("CLUSTER: "):
                cluster = ";" + row.split()[1]
            elif (job := _ROW.match(row)) and name in job[7]:
                return job[1] + cluster
        return None

    def poll(self, ids: Collection[str]) -> dict[str, Report]:
        reports: dict[str, Report] = {}
        for cluster, numbers in self._by_cluster(ids).items():
            rows = _ROW.findall(self._squeue(cluster, f"--jobs={','.join(numbers)}"))
            found = {row[0]: _report(*row[1:6]) for row in rows}
            reports |= {id_: found.get(number, FORGOTTEN) for number, id_ in numbers.items()}
        return reports

    def cancel(self, ids: Collection[str]) -> None:
        for cluster, numbers in self._by_cluster(ids).items():
            reply = self._commands.run("scancel", *_cluster_flag(cluster), *numbers)
            if reply.status:
                raise QueueError(str(reply))

    def _squeue(self, cluster: str | None, *selection: str) -> str:
        # With --noheader, it would not name the cluster either.
        flags = ("--me", "--all", "--states=all", f"--format={_COLUMNS}", *selection)
        reply = self._commands.run("squeue", *flags, *_cluster_flag(cluster))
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


def _error_in(reply: CommandOutput) -> QueueError:
    if _LIMIT_ERROR.search(reply.stderr):
        return LimitError(str(reply))
    is_transient = reply.status <= 0 or _TRANSIENT_ERROR.search(reply.stderr)
    return QueueError(str(reply)) if is_transient else RefusedError(str(reply))


def _report(state: str, reason: str, hosts: str, nodes: str, limit: str) -> Report:
    report = _state_of(state, "" if reason == "None" else reason)
    seconds = read_clock(limit) if re.fullmatch(r"(\d+-)?\d+(:\d+)+", limit) else 0
    return report._replace(
        host=hosts if re.fullmatch(r"\w[\w.-]*", hosts) else "",
        nodes=int(nodes) if state == "RUNNING" else 0,  # They become fewer as a job ends.
        time_limit=math.inf if limit == "UNLIMITED" else seconds,
    )


def _state_of(state: str, reason: str) -> Report:
    if state in _ENDS:
        # Old versions give the first for any death by a signal, however long the job ran.
        if reason.startswith(("JobLaunchFailure", "RaisedSignal")):
            reason = "killed by a signal"
        ended = Report(JobState.ENDED, f"{state} ({reason})" if reason else state, _ENDS[state])
        return ended._replace(lacks_nodes=reason == "BadConstraints")
    if state in _WAITING:
        is_stuck = bool(_STUCK.search(reason + state))
        lacks_nodes = reason.startswith(("ReqNodeNotAvail", "Nodes required"))
        return Report(JobState.PENDING, reason, is_stuck=is_stuck, lacks_nodes=lacks_nodes)
    is_suspended = state in ("SUSPENDED", "STOPPED")
    return Report(JobState.RUNNING, "" if state == "RUNNING" else state, is_suspended=is_suspended)
