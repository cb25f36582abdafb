"""A user's own PBS script, and the variables that a task sees in a PBS job."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from hpcdispatch.errors import UsageError
from hpcdispatch.schedulers.script import pbs_value
from hpcdispatch.schedulers.user_script import (
    REAL_JOB_ID,
    SHOWN_JOB_ID,
    ArrayTask,
    EnvChanges,
    Header,
    JobArray,
    ScriptDialect,
    assignments_in,
    count_in,
    host_of,
)
from hpcdispatch.units import parse_memory, read_clock

WALLTIME = re.compile(r"\d+(:\d+)*")
_JOB_OPTIONS = {"-q": "queue", "-A": "account", "-P": "project"}
_LEFT_OUT = ("-m", "-M", "-r", "-k", "-c", "-R", "-h", "-z", "-I")
_CORE_COUNTS = ("NCPUS", "OMP_NUM_THREADS", "PBS_NCPUS", "PBS_NUM_PPN")
_SIZES = ("select", "nodes", "ncpus", "ngpus", "mem", "pmem", "mpiprocs")


def _flags(words: list[str]) -> Iterator[tuple[str, str]]:
    while words:
        if not re.match("-[A-Za-z]", word := words.pop(0)):
            raise ValueError(f"{word!r} is not a flag of qsub. Put a # before a comment")
        takes_next = len(word) == 2 and words and not re.match("-[A-Za-z]", words[0])
        yield word[:2], words.pop(0) if takes_next else word[2:]


def _mebibytes(text: str) -> int:
    """A size with no unit is in bytes."""
    is_bytes = re.fullmatch("([0-9]+)[bB]?", text)
    return math.ceil(int(is_bytes[1]) / 2**20) if is_bytes else parse_memory(text)


class PbsScript(ScriptDialect):
    prefix = "#PBS"
    index_variables = "PBS_ARRAY_INDEX", "PBS_ARRAYID"  # The second is Torque's.

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[str, int] = {}
        self.header.cwd = "~"

    def take(self, words: list[str]) -> None:
        for flag, value in _flags(words):
            for item in value.split(",") if flag in ("-l", "-W") else [value]:
                self._take(flag, item)

    def _take(self, flag: str, value: str) -> None:
        header, (name, _, setting) = self.header, value.partition("=")
        written = f"{flag} {pbs_value(value)}" if value and value.isascii() else flag
        if flag == "-l":
            self._take_resource(name, setting, written)
        elif flag in _JOB_OPTIONS:
            header.job_options[_JOB_OPTIONS[flag]] = value
        elif flag in ("-J", "-t"):
            JobArray.read(value)
            header.array = value
        elif flag in ("-o", "-e", "-j"):
            header.streams[{"-o": "stdout", "-e": "stderr", "-j": "join"}[flag]] = value
        elif flag == "-N":
            header.name = value
        elif flag == "-S":
            header.shell = value
        elif flag == "-d":
            header.cwd = value
        elif flag == "-v":
            header.exported |= assignments_in(value)
        elif flag == "-W" and name == "depend":
            header.dependencies.append(written)
        elif flag in _LEFT_OUT or (
            flag == "-W" and name in ("block", "stagein", "stageout", "umask")
        ):
            header.left_out.append(written)
        elif flag != "-V":  # A task has all of its submitter's variables anyway.
            header.directives.append(written)

    def _take_resource(self, name: str, setting: str, written: str) -> None:
        header = self.header
        if name == "walltime":
            if not WALLTIME.fullmatch(setting):
                raise ValueError("a walltime is written like 04:00:00")
            header.seconds = read_clock(setting) or None
        elif name == "wd":
            header.cwd = "."
        elif name not in _SIZES:
            header.directives.append(written)
        elif name in ("select", "nodes"):
            header.size_directives.append(written)
            header.job_options["resources"] = name
            chunks = [chunk.split(":") for chunk in setting.split("+")]
            header.nodes = sum(int(c[0]) if c[0].isdecimal() else 1 for c in chunks)
            parts = chunks[0][chunks[0][0].isdecimal() :]
            if others := [part for part in parts if not self._take_size(*part.partition("=")[::2])]:
                header.job_options["chunk"] = ":".join(others)
        else:
            header.size_directives.append(written)
            if name == "ncpus":
                header.job_options["resources"] = name
            self._take_size(name if name != "mem" else "job's mem", setting)

    def _take_size(self, name: str, setting: str) -> bool:
        """Returns whether it is one."""
        if name in ("mem", "pmem", "job's mem"):
            self._sizes[name] = _mebibytes(setting)
        elif name in ("ncpus", "ppn", "mpiprocs", "ompthreads", "ngpus", "gpus"):
            self._sizes[name] = 0 if setting == "0" else count_in(setting)
        return name in self._sizes

    def finish(self) -> None:
        header, size = self.header, self._sizes.get
        nodes, cores = header.nodes or 1, size("ncpus") or size("ppn") or 1
        # The node file has a line for each of mpiprocs or, under Torque and plain ncpus, each core.
        lines = size("mpiprocs") or (
            1 if header.job_options.get("resources") == "select" else cores
        )
        ranks = lines if cores % lines == 0 and size("mpiprocs") else 1
        header.ranks, header.cores_per_rank = ranks * nodes, cores // ranks
        header.memory = (
            size("mem") or size("job's mem", 0) // nodes or size("pmem", 0) * cores or None
        )
        header.gpus = str(size("ngpus") or size("gpus") or "") or None
        header.needs_whole_job = nodes > 1
        header.described = {"PBS_NP": str(lines)}
        if threads := size("ompthreads"):
            header.described |= dict.fromkeys(("NCPUS", "OMP_NUM_THREADS"), str(threads))

    @staticmethod
    def check(source: str, script: str, header: Header) -> None:
        if header.needs_whole_job and header.array and "PBS_JOBID" in script:
            raise UsageError(
                f"{source} reads PBS_JOBID, which its tasks would share: on several nodes they "
                "need their job's real id. Name its files by PBS_ARRAY_INDEX instead."
            )

    @staticmethod
    def for_part_of_job(environ: Mapping[str, str], cores: int, folder: str) -> EnvChanges:
        sizes = (name for name in ("PBS_NP", "PBS_NUM_PPN", "PBS_NCPUS") if name in environ)
        node_file = _node_file(Path(folder, f"nodes-{cores}"), host_of(environ), cores)
        return {**dict.fromkeys(("NCPUS", *sizes), str(cores)), "PBS_NODEFILE": node_file}

    @staticmethod
    def job_id_variables(number: int) -> EnvChanges:
        return dict.fromkeys(("PBS_JOBID", SHOWN_JOB_ID), f"{number}.hpcdispatch")

    @classmethod
    def variables(cls, task: ArrayTask, environ: Mapping[str, str]) -> EnvChanges:
        header = task.header
        found: EnvChanges = {"PBS_JOBNAME": task.name, "PBS_O_WORKDIR": str(Path.cwd())}
        found |= {"PBS_ENVIRONMENT": "PBS_BATCH", REAL_JOB_ID: environ.get("PBS_JOBID")}
        index = str(task.index) if task.array else None
        found |= dict.fromkeys(cls.index_variables, index)
        found["PBS_ARRAY_ID"] = f"{task.array_id}[].hpcdispatch" if task.array else None
        if header.needs_whole_job and "PBS_JOBID" in environ:
            return found  # It takes the real id to start anything on the other nodes.
        found |= cls.job_id_variables(task.job_id)
        if task.array:  # Scripts take the array's id from the front.
            id_ = f"{task.array_id}[{index}].hd{task.job_id}"
            found |= dict.fromkeys(("PBS_JOBID", SHOWN_JOB_ID), id_)
        found |= dict.fromkeys(_CORE_COUNTS, str(header.cores))
        lines = int(header.described["PBS_NP"])
        found["PBS_NODEFILE"] = _node_file(Path(task.folder, "nodes"), task.host, lines)
        return found | header.described

    @staticmethod
    def streams(task: ArrayTask) -> dict[str, str]:
        """Paths start from where the script was submitted, and a folder gets the default name."""
        number = f"{task.array_id}.{task.index}" if task.array else task.job_id
        found = {}
        for name, letter in (("stdout", "o"), ("stderr", "e")):
            given = re.sub(r"^[\w.-]+:", "", task.header.streams.get(name, ""))
            path = Path(given.replace("^array_index^", str(task.index))).absolute()
            is_folder = given.endswith("/") or path.is_dir()
            found[name] = str(path / f"{task.name}.{letter}{number}" if is_folder else path)
        joined = {"oe": "stdout", "eo": "stderr"}.get(task.header.streams.get("join", ""))
        return dict.fromkeys(found, found[joined]) if joined else found


def _node_file(path: Path, host: str, lines: int) -> str:
    if not path.exists():
        path.parent.mkdir(0o700, exist_ok=True)
        path.write_text(f"{host}\n" * lines)
    return str(path)
