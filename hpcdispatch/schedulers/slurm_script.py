"""A user's own SLURM script, and the variables that a task sees in a SLURM job."""

import getpass
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from hpcdispatch.schedulers.script import slurm_value
from hpcdispatch.schedulers.user_script import (
    REAL_JOB_ID,
    SHOWN_JOB_ID,
    WRAPPERS,
    ArrayTask,
    EnvChanges,
    JobArray,
    ScriptDialect,
    assignments_in,
    count_in,
)
from hpcdispatch.units import parse_memory, read_clock

SHORT_FLAGS = {
    "-A": "--account",
    "-a": "--array",
    "-b": "--begin",
    "-C": "--constraint",
    "-c": "--cpus-per-task",
    "-D": "--chdir",
    "-d": "--dependency",
    "-e": "--error",
    "-H": "--hold",
    "-i": "--input",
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
    "-x": "--exclude",
}
_WRAPPERS = str(Path(__file__).with_name("slurm_wrappers"))
_SRUN = shlex.quote(f"{_WRAPPERS}/srun")
#: An exported function of bash. It still leads to the wrapper when a login shell has reset PATH.
_SRUN_FUNCTION = {"BASH_FUNC_srun%%": f'() {{ {_SRUN} "$@"\n}}'}
_STREAMS = {"--output": "stdout", "--error": "stderr", "--input": "stdin"}
_JOB_OPTIONS = ("--account", "--partition", "--qos", "--constraint")
_COUNTS = ("--nodes", "--ntasks", "--ntasks-per-node", "--cpus-per-task", "--cpus-per-gpu")
_MEMORY = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
_GPUS = ("--gres", "--gpus", "--gpus-per-node", "--gpus-per-task")
_LEFT_OUT = (
    *("--mail-type", "--mail-user", "--signal", "--requeue", "--no-requeue", "--wait", "--hold"),
    *("--quiet", "--parsable", "--test-only", "--time-min", "--deadline", "--get-user-env"),
)
_OTHERS = ("--array", "--job-name", "--time", "--chdir", "--export", "--open-mode", "--dependency")
_KNOWN = (*_STREAMS, *_JOB_OPTIONS, *_COUNTS, *_MEMORY, *_GPUS, *_LEFT_OUT, *_OTHERS)
_OLD_NAMES = {"-G": "--gpus", "--workdir": "--chdir", "--tasks-per-node": "--ntasks-per-node"}
#: Ranks with no count of nodes are given one node if they need up to so many cores.
_FITS_A_NODE = 16
_GPU_RESOURCE = re.compile(r"(?<![^,/])gpu(?![^:,]):?([^,]*)")
_NO_INDEX = 4294967294


def requested_time(text: str) -> float | None:
    """Seconds in a time as sbatch reads it, or None for no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return None
    if "-" in text:
        return read_clock(text + ":0" * (2 - text.count(":"))) or None
    return read_clock(text if ":" in text else f"{text}:0") or None


def _flags(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each flag by its long name, with its value. As for sbatch, a name may be cut short."""
    while words:
        if not (word := words.pop(0)).startswith("-"):
            raise ValueError(f"{word!r} is not a flag. Put a # before a comment")
        flag, _, value = word.partition("=") if word[1:2] == "-" else (word[:2], "", word[2:])
        if not value and words and not words[0].startswith("-"):
            value = words.pop(0)
        flag = SHORT_FLAGS.get(flag) or _OLD_NAMES.get(flag, flag)
        longer = [known for known in _KNOWN if known.startswith(flag) and len(flag) > 4]
        yield longer[0] if len(longer) == 1 else flag, value


class SlurmScript(ScriptDialect):
    prefix = "#SBATCH"
    index_variables = ("SLURM_ARRAY_TASK_ID",)

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[str, int] = {}
        self._gpu_type = ""
        self._other_resources: list[str] = []

    def take(self, words: list[str]) -> None:
        for flag, value in _flags(words):
            self._take(flag, value)

    def _take(self, flag: str, value: str) -> None:
        header, joint = self.header, "=" if flag.startswith("--") else " "
        written = f"{flag}{joint}{slurm_value(value)}" if value else flag
        if flag == "--gres" and not _GPU_RESOURCE.search(value):
            self._other_resources.append(written)
        elif flag in (*_COUNTS, *_MEMORY, *_GPUS, "--exclusive"):
            self._take_size(flag, value)
            header.size_directives.append(written)
        elif flag in _STREAMS:
            header.streams[_STREAMS[flag]] = value
        elif flag in _JOB_OPTIONS:
            header.job_options[flag[2:]] = value
        elif flag == "--array":
            JobArray.read(value)
            header.array = value
        elif flag == "--time":
            if not re.fullmatch(r"(?i)unlimited|infinite|-1|([0-9]+-)?[0-9]+(:[0-9]+){0,2}", value):
                raise ValueError("a time is written like 30, 4:00:00 or 2-12:00:00")
            header.seconds = (seconds := requested_time(value)) and 60 * math.ceil(seconds / 60)
        elif flag == "--job-name":
            header.name = value
        elif flag == "--chdir":
            header.cwd = value
        elif flag == "--open-mode":
            header.appends = value == "append"
        elif flag == "--export":
            header.exported = assignments_in(value)
            header.left_out += (
                []
                if value.upper().startswith("ALL")
                else [f"{written} (a task has all your variables)"]
            )
        elif flag == "--dependency" and value != "singleton":
            header.dependencies.append(written)
        else:
            is_left_out = flag in (*_LEFT_OUT, "--dependency")
            (header.left_out if is_left_out else header.directives).append(written)

    def _take_size(self, flag: str, value: str) -> None:
        if flag in _COUNTS:
            self._sizes[flag] = count_in(value.partition("-")[0])
        elif flag in _GPUS:
            gpus = _GPU_RESOURCE.search(value) if flag == "--gres" else None
            kind, _, count = (gpus[1] if gpus else value).rpartition(":")
            kind, count = (kind, count) if count.isdecimal() else (count, "1")
            self._gpu_type, self._sizes[flag] = kind, int(count)
            others = [each for each in value.split(",") if gpus and not _GPU_RESOURCE.match(each)]
            self.header.left_out += [f"{each} of --gres" for each in others]
        elif flag == "--exclusive" or re.fullmatch(r"0+[A-Za-z]*", value):  # All that a node has.
            self.header.needs_whole_job |= flag != "--exclusive" or not value
        else:
            self._sizes[flag] = parse_memory(f"{value}M" if value.isdecimal() else value)

    def finish(self) -> None:
        header, size = self.header, self._sizes.get
        per_node = size("--ntasks-per-node")
        header.nodes = size("--nodes") or (per_node and -(-size("--ntasks", 1) // per_node))
        nodes = header.nodes or 1
        header.ranks = size("--ntasks") or (per_node and per_node * nodes) or size("--nodes")
        ranks = -(-(header.ranks or 1) // nodes)
        gpus = size("--gres") or size("--gpus-per-node") or -(-size("--gpus", 0) // nodes)
        gpus = gpus or size("--gpus-per-task", 0) * ranks
        header.gpus = f"{self._gpu_type}:{gpus}".removeprefix(":") if gpus else None
        # Our jobs ask for their GPUs with --gres, of which only the last would count.
        is_hidden = gpus and nodes == 1
        (header.left_out if is_hidden else header.directives).extend(self._other_resources)
        header.cores_per_rank = size("--cpus-per-task") or size("--cpus-per-gpu", 0) * gpus // ranks
        by_parts = size("--mem-per-cpu", 0) * header.cores or size("--mem-per-gpu", 0) * gpus
        header.memory = size("--mem") or by_parts or None
        if per_core := size("--mem-per-cpu"):
            header.job_options["memory_per_core"] = f"{per_core}M"
        may_spread = not header.nodes and ranks > 1 and header.cores > _FITS_A_NODE
        header.needs_whole_job |= nodes > 1 or may_spread
        told = {
            "NTASKS": header.ranks if size("--ntasks") or per_node else None,
            "NPROCS": header.ranks if size("--ntasks") or per_node else None,
            "NTASKS_PER_NODE": per_node,
            "MEM_PER_CPU": size("--mem-per-cpu"),
            "GPUS": size("--gpus"),
            "GPUS_PER_NODE": size("--gpus-per-node"),
        }
        header.described = {f"SLURM_{name}": str(value) for name, value in told.items() if value}

    @staticmethod
    def for_part_of_job(environ: Mapping[str, str], cores: int, folder: str) -> EnvChanges:
        if not (host := environ.get("SLURMD_NODENAME")):
            return {}
        size = _size_variables(host, 1, cores)
        size |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"), "1")
        ids = dict.fromkeys((SHOWN_JOB_ID, REAL_JOB_ID), environ["SLURM_JOB_ID"])
        wrappers = {WRAPPERS: _WRAPPERS, **_SRUN_FUNCTION}
        return {**size, **ids, **wrappers, "SLURM_CPUS_PER_TASK": str(cores)}

    @staticmethod
    def copy_to_run(script: bytes, environ: Mapping[str, str]) -> bytes:
        """A full path to srun becomes that of the wrapper, without which it would find no job."""
        full_path = rb"(?<![^\s;&|(=])/[\w/.+-]*/srun(?![\w/.-])"
        is_in_slurm = "SLURMD_NODENAME" in environ
        return re.sub(full_path, lambda _: os.fsencode(_SRUN), script) if is_in_slurm else script

    @staticmethod
    def job_id_variables(number: int) -> EnvChanges:
        return dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID", SHOWN_JOB_ID), str(number))

    @staticmethod
    def array_extent(array: JobArray) -> dict[str, str]:
        indices = array.indices
        extent = {"COUNT": len(indices), "MIN": indices[0], "MAX": indices[-1], "STEP": array.step}
        return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in extent.items()}

    @classmethod
    def variables(cls, task: ArrayTask, environ: Mapping[str, str]) -> EnvChanges:
        header, array, is_in_slurm = task.header, task.array, "SLURMD_NODENAME" in environ
        found: EnvChanges = dict.fromkeys(("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"))
        found |= cls.job_id_variables(task.job_id)
        found |= {"SLURM_JOB_NAME": task.name, "SLURM_SUBMIT_DIR": str(Path.cwd())}
        if array:
            found |= cls.array_extent(array)
            found["SLURM_ARRAY_JOB_ID"] = str(task.array_id)
            found["SLURM_ARRAY_TASK_ID"] = str(task.index)
        if is_in_slurm:  # Its srun needs the real id.
            found |= {REAL_JOB_ID: environ["SLURM_JOB_ID"], **_SRUN_FUNCTION}
            found["PATH"] = f"{_WRAPPERS}:{environ['PATH'].removeprefix(f'{_WRAPPERS}:')}"
        if not (header.needs_whole_job and is_in_slurm):
            found |= _size_variables(task.host, header.ranks or 1, header.cores)
            found |= dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID"), "0")
            found |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"))
            found["SLURM_JOB_GPUS"] = None
            found["SLURM_CPUS_PER_TASK"] = str(header.cores_per_rank or "") or None
            found |= header.described
            if header.memory:
                is_per_core = "SLURM_MEM_PER_CPU" in header.described
                each = str(header.memory // header.cores)
                found["SLURM_MEM_PER_CPU"] = each if is_per_core else None
                found["SLURM_MEM_PER_NODE"] = None if is_per_core else str(header.memory)
            if header.gpus:
                found["SLURM_GPUS_ON_NODE"] = header.gpu_count
        return found

    @staticmethod
    def streams(task: ArrayTask) -> dict[str, str]:
        default = "slurm-%A_%a.out" if task.array else "slurm-%j.out"
        patterns = {"stdout": default, **task.header.streams}
        patterns.setdefault("stderr", patterns["stdout"])
        meanings: dict[str, object] = {
            "%": "%",
            "A": task.array_id if task.array else task.job_id,
            "a": task.index if task.array else _NO_INDEX,
            "N": task.host.partition(".")[0],
            "s": "batch",
            "u": getpass.getuser(),
            "x": task.name,
            **dict.fromkeys("jJ", task.job_id),
            **dict.fromkeys("nt", 0),
        }

        def fill(found: re.Match[str]) -> str:
            value = meanings.get(found[2], found[0])
            return f"{value:0{min(int(found[1] or 0), 10)}}" if type(value) is int else str(value)

        return {
            name: path.replace("\\", "") if "\\" in path else re.sub("%([0-9]*)(.)", fill, path)
            for name, path in patterns.items()
        }


def _size_variables(host: str, ranks: int, cores: int) -> EnvChanges:
    return {
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), "1"),
        **dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), host),
        **dict.fromkeys(("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), str(cores)),
        "SLURM_TASKS_PER_NODE": str(ranks),
        "SLURM_TRES_PER_TASK": None,
        "HPCDISPATCH_TASK_CORES": str(cores),
    }
