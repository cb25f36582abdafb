"""OpenPBS, PBS Professional and Torque."""

from __future__ import annotations

import functools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Job, JobEnd, JobState, Pool
from hpcdispatch.options import Option, checked, line, one_of, optional
from hpcdispatch.resources import Size
from hpcdispatch.schedulers.batch import BatchScheduler, Directive, Grant
from hpcdispatch.schedulers.commands import CommandOutput, Commands
from hpcdispatch.schedulers.local import CurrentAllocation
from hpcdispatch.schedulers.pbs_script import WALLTIME, PbsScript
from hpcdispatch.schedulers.queue import (
    FORGOTTEN,
    SUBMIT_TIMEOUT,
    LimitError,
    QueueError,
    RefusedError,
    Report,
    Submitted,
)
from hpcdispatch.schedulers.script import pbs_value
from hpcdispatch.units import read_clock

_SIZE_OPTIONS = ("cores", "nodes", "gpus", "ranks_per_node", "chunk", "resources")


def _chunk(value: object) -> str:
    if not re.fullmatch(r"[\w.=:-]+", chunk := line(value), re.ASCII):
        raise ValueError("must be resources joined by colons, like system=polaris")
    return chunk


class PbsAllocation(CurrentAllocation):
    kind = "pbs allocation"
    base_template = "pbs.sh.j2"

    def size(self) -> Size:
        nodes, cores = 1, int(os.environ.get("NCPUS") or self.cores)
        with suppress(KeyError, OSError):
            nodes = len({*Path(os.environ["PBS_NODEFILE"]).read_text().split()})
        with suppress(KeyError, QueueError):
            listing = Commands([], os.environ).run("qstat", "-f", os.environ["PBS_JOBID"]).stdout
            cores = max((each.cores for each in _grants(listing)), default=0) or cores
        return replace(super().size(), cores=cores, nodes=nodes)


class PBS(BatchScheduler):
    """A pool of identical PBS jobs."""

    project = Option(optional(line), None, "The project, for -P (PBS).")
    dialect = Option(
        optional(one_of("openpbs", "pbspro", "torque")),
        None,
        "openpbs, pbspro or torque; by default qstat is asked (PBS).",
    )
    resources = Option(
        optional(one_of("select", "ncpus", "nodes")),
        None,
        "How the site wants cores asked for: select, ncpus or nodes (PBS).",
    )
    chunk = Option(optional(_chunk), None, "More for each node, such as system=polaris (PBS).")

    kind, order = "pbs", 2
    base_template = "pbs.sh.j2"
    submit_command, directive_prefix = "qsub", PbsScript.prefix
    dialect_of_scripts = PbsScript
    allocation, job_id_variable = PbsAllocation, "PBS_JOBID"
    node_daemon = "pbs_mom"
    job_variables, directory_variable = "PBS_.*|NCPUS", "PBS_O_WORKDIR"
    hints: ClassVar = {**BatchScheduler.hints, "partition": "Use queue."}
    reserved_flags: ClassVar = {
        **dict.fromkeys(("-J", "-t"), "hpcdispatch submits as many jobs as the work needs"),
        "-N": "each job gets a name of its own, by which it can be found again",
        "-r": "hpcdispatch restarts jobs itself",
        "-z": "it hides the job's id",
        **dict.fromkeys(("-I", "block"), "qsub has to return at once"),
    }
    walltime_flag = "-l walltime="

    def check(self) -> None:
        if foreign := [directive for directive in self.directives if directive.startswith("--")]:
            raise UsageError(f"qsub knows no {foreign[0]!r}. Its flags are like -l place=excl.")
        super().check()

    def _commands(self, environ: Mapping[str, str]) -> Commands:
        # PBS_DPREFIX would make qsub overlook the header.
        dropped = ("PBS_DPREFIX", "HPCDISPATCH_")
        kept = {name: value for name, value in environ.items() if not name.startswith(dropped)}
        return Commands(self.command_prefix or [], kept)

    @functools.cached_property
    def _is_torque(self) -> bool:
        if self.dialect:
            return self.dialect == "torque"
        with suppress(QueueError):
            reply = self._commands(os.environ).run("qstat", "--version", timeout=10)
            said = reply.stdout + reply.stderr
            return "pbs_version" not in said and bool(re.search(r"^Version: \d", said, re.M))
        return False

    def own_directives(self, directory: RunDirectory) -> Iterator[Directive]:
        yield Directive("-N hpcdispatch")
        yield from self._size_directives()
        hours, seconds = divmod(math.ceil(self.walltime or 0), 3600)
        walltime = f"{hours:02}:{seconds // 60:02}:{seconds % 60:02}"
        yield Directive(f"{self.walltime_flag}{walltime}", ("walltime",))
        if self._is_torque and self.project:
            raise UsageError("Torque has no project: its -P names a user. Use account instead.")
        for flag, name in (("-q", "queue"), ("-A", "account"), ("-P", "project")):
            if value := getattr(self, name):
                yield Directive(f"{flag} {checked(name, pbs_value, value)}", (name,))
        yield Directive("-j oe")
        yield Directive(f"-o {_log_folder(directory)}")
        yield Directive("-r n")

    def header(self, directory: RunDirectory) -> list[str]:
        """A user's `place` takes the place of ours, so it gets our `scatter` if it has no such."""
        header = super().header(directory)
        if self.size_in(header).get("nodes", 1) == 1 or "select=" not in "".join(header):
            return header
        open_ended = r"\bplace=(?![\w=:]*\b(?:free|pack|v?scatter)\b)"
        return [re.sub(open_ended, "place=scatter:", directive) for directive in header]

    def _size_directives(self) -> Iterator[Directive]:
        style = self.resources or ("nodes" if self._is_torque else "select")
        if ":" in self.gpus:
            raise UsageError(
                f"PBS takes only a count in gpus={self.gpus!r}. Put the type in chunk."
            )
        if self._is_torque and style == "select":
            raise UsageError("Torque has no select=. Leave out resources, or set it to nodes.")
        for name, styles in (("ranks_per_node", ["select"]), ("chunk", ["select", "nodes"])):
            if getattr(self, name) and style not in styles:
                raise UsageError(f"{name} cannot be expressed with resources={style!r}. Drop it.")
        gpus = int(self.gpus)
        if style == "select":
            each = {"ncpus": self.cores, "mpiprocs": self.ranks_per_node, "ngpus": gpus}
            parts = [f"{name}={count}" for name, count in each.items() if count]
            parts += [f"mem={self.memory}mb"] if self.memory else []
            parts += [self.chunk] if self.chunk else []
            yield Directive(f"-l select={self.nodes}:{':'.join(parts)}", (*_SIZE_OPTIONS, "memory"))
            if self.nodes > 1:
                yield Directive("-l place=scatter")
            return
        if style == "nodes":
            parts = [f"ppn={self.cores}", f"gpus={gpus}" if gpus else "", self.chunk or ""]
            yield Directive(f"-l nodes={self.nodes}:{':'.join(filter(None, parts))}", _SIZE_OPTIONS)
        else:
            yield Directive(f"-l ncpus={self.cores * self.nodes}", ("cores", "nodes", "resources"))
            if gpus:
                yield Directive(f"-l ngpus={gpus * self.nodes}", ("gpus",))
        if self.memory:
            yield Directive(f"-l mem={self.memory * self.nodes}mb", ("memory",))

    @staticmethod
    def settings_in(directive: str) -> set[str]:
        settings = set()
        unquoted = re.sub(r""""[^"]*"|'[^']*'""", "quoted", directive)
        for flag, value in re.findall(r"(?:^|\s)(-\w)\s*([^\s-]\S*)?", unquoted):
            names = [item.partition("=")[0] for item in value.split(",")]
            settings.update(names if flag in ("-l", "-W") else [flag])
        if "select" in settings:  # The server takes none of these beside it.
            settings |= {"nodes", "ncpus", "mem", "ngpus"}
        return settings

    @staticmethod
    def size_in(header: Sequence[str]) -> dict[str, Any]:
        size: dict[str, Any] = {}
        resources = _resources_in(header)
        if chunks := _chunks_in(resources):
            size["nodes"] = sum(count for count, _ in chunks)
            if cores := max(cores for _, cores in chunks):
                size["cores"] = cores
        if WALLTIME.fullmatch(walltime := resources.get("walltime", "")):
            size["walltime"] = read_clock(walltime) or None
        return size

    @classmethod
    def grant(cls, environ: Mapping[str, str], script: str, *, by_hand: bool) -> Grant:
        """A site's hook may add cores, as for memory. Those are not for more tasks."""
        # By hand, flags to qsub may have asked for more than the header does.
        resources = {} if by_hand else _resources_in(cls.header_of(script))
        chunks = _chunks_in(resources) or [(1, int(resources.get("ncpus", 0)))]
        asked = [cores for count, cores in chunks for _ in range(count)]
        grants = _grants(environ.get("HPCDISPATCH_PBS_JOB", ""), asked)
        index = int(environ.get("HPCDISPATCH_RANK", 0))
        return grants[index] if index < len(grants) else Grant()

    @staticmethod
    def end_in_log(log: str) -> Report | None:
        found = re.search(r"=>> PBS: job killed: (walltime|mem|vmem) ", log)
        status = found and {"walltime": -29, "mem": -27, "vmem": -26}[found[1]]
        return Report(JobState.ENDED, *_OPENPBS_EXITS[status]) if status else None

    def pool(self, text: str, cwd: Path) -> Pool:
        pool = super().pool(text, cwd)
        if self._is_torque:  # So that no manager has to find it out again.
            pool.options["dialect"] = "torque"
        return pool

    def open_queue(self, directory: RunDirectory, environ: Mapping[str, str]) -> PbsQueue:
        return PbsQueue(self._commands(environ), is_torque=self._is_torque)

    @staticmethod
    def inherited_variables(environ: Mapping[str, str]) -> dict[str, str]:
        return {"PATH": environ["PBS_O_PATH"]} if "PBS_O_PATH" in environ else {}

    @staticmethod
    def log_names(job: Job) -> list[str]:
        return [*BatchScheduler.log_names(job), f"{job.id}.OU"]  # The last is OpenPBS's.


def _resources_in(header: Sequence[str]) -> dict[str, str]:
    """The values that its -l flags give, of which the last counts."""
    lists = re.findall(r"(?:^|\s)-l\s*(\S+)", re.sub("[\"']", "", " ".join(header)))
    items = (item.partition("=") for each in lists for item in each.split(","))
    return {name: value for name, _, value in items}


def _chunks_in(resources: Mapping[str, str]) -> list[tuple[int, int]]:
    """For each kind of chunk that is asked for: how many, and the cores of each, or 0."""
    chunks = []
    for kind in filter(None, (resources.get("select") or resources.get("nodes", "")).split("+")):
        count, cores = kind.partition(":")[0], re.search(r"\b(?:ncpus|ppn)=(\d+)", kind)
        chunks.append((int(count) if count.isdecimal() else 1, int(cores[1]) if cores else 0))
    return chunks


def _grants(listing: str, asked: Sequence[int] = ()) -> list[Grant]:
    """What a job has on each of its hosts, in order. Several of its chunks may share one.
    `asked` has the cores that were asked for in each chunk, or 0."""
    job = next((job for _, job in _parse_jobs(listing)), {})
    hosts = (chunk.partition("/")[0] for chunk in job.get("exec_host", "").split("+"))
    chunks = re.findall(r"\((.*?)\)", job.get("exec_vnode", "").lower())
    has_whole_nodes = {"excl", "exclhost"} & {*job.get("Resource_List.place", "").split(":")}
    if has_whole_nodes or len(asked) != len(chunks):
        asked = [0] * len(chunks)
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for host, chunk, wanted in zip(hosts, chunks, asked, strict=False):
        given: Counter[str] = Counter()
        for name, count, unit in re.findall(r":(ncpus|mem|ngpus)=(\d+)([kmgt]?)", chunk):
            given[name] += int(count) * 1024 ** ("kmgt".index(unit) + 1 if unit else 0)
        totals[host].update(given, usable=min(given["ncpus"], wanted or given["ncpus"]))
    return [Grant(t["ncpus"], t["usable"], t["mem"] // 2**20, t["ngpus"]) for t in totals.values()]


def _log_folder(directory: RunDirectory) -> str:
    """Where qsub is to log, or /dev/null if it cannot be told: the job writes its own log."""
    try:
        return pbs_value(f"{directory.scheduler_logs}/")
    except ValueError:
        return "/dev/null"


_ID = re.compile(r"^(\d+(?:\.[\w.-]+)?(?:@[\w.:-]+)?)\s*$", re.MULTILINE)
#: What is waited out even at a pool's first submission: a server that is down, and queue limits.
_SERVER_DOWN, _LIMIT_STATUSES = 162, (38, 39)
_TRANSIENT_ERROR = re.compile("cannot connect|timed out|End of File|shutting down", re.IGNORECASE)
_LIMIT_ERROR = re.compile("Maximum number of jobs|would exceed", re.IGNORECASE)
_DROPPED = FORGOTTEN._replace(
    hint="PBS drops a job that no queue behind its routing queue accepts, so check its size, "
    "walltime and account against `qstat -Qf`"
)
_GONE = re.compile(r"Unknown Job Id(?: Error)? (\d+)|: (\d+)\S* Job has finished")
_OPENPBS_EXITS = {
    -29: ("reached its walltime", JobEnd.WALLTIME),
    -27: ("went over its memory", JobEnd.MEMORY),
    -26: ("went over its virtual memory", JobEnd.MEMORY),
    **dict.fromkeys((-20, -14, -4), ("lost a node", JobEnd.OUTSIDE)),
}
_TORQUE_EXITS = {-11: _OPENPBS_EXITS[-29], -10: _OPENPBS_EXITS[-27]}


class PbsQueue:
    """qsub, qstat and qdel.

    It reads plain `qstat -f`, since one odd value in any job spoils the whole of its JSON. Ids are
    matched by their number: the server's part is spelled in many ways.
    """

    def __init__(self, commands: Commands, *, is_torque: bool) -> None:
        self._commands = commands
        self._is_torque = is_torque
        self._has_history = not is_torque

    def submit(
        self, name: str, script: str, after: str | None, avoid: Collection[str]
    ) -> Submitted:
        dependency = ["-W", f"depend=afterany:{after}"] if after else []
        return self._qsub(script, "-N", name, *dependency)

    def try_submit(self, script: str) -> None:
        """Submit a held job and cancel it, since PBS has no dry run."""
        self.cancel([self._qsub(script, "-h").id])

    def _qsub(self, script: str, *flags: str) -> Submitted:
        # Without -f, qsub leaves a copy of itself behind. To Torque the flag means something else.
        flags = flags if self._is_torque else ("-f", *flags)
        reply = self._commands.run("qsub", *flags, stdin=script, timeout=SUBMIT_TIMEOUT)
        if reply.status == 0 and (ids := _ID.findall(reply.stdout)):
            return Submitted(ids[-1], reply.stderr.strip())
        if reply.status in _LIMIT_STATUSES or _LIMIT_ERROR.search(reply.stderr):
            raise LimitError(str(reply))
        is_transient = reply.status == _SERVER_DOWN or _TRANSIENT_ERROR.search(reply.stderr)
        if reply.status <= 0 or is_transient:
            raise QueueError(str(reply))
        raise RefusedError(str(reply))

    def find(self, name: str) -> str | None:
        reply = self._commands.run("qselect", "-N", name)
        if reply.status or _TRANSIENT_ERROR.search(reply.stderr):
            raise QueueError(str(reply))
        return next(iter(_ID.findall(reply.stdout)), None)

    def poll(self, ids: Collection[str]) -> dict[str, Report]:
        reply = self._qstat(ids)
        if self._has_history and "not configured to maintain job history" in reply.stderr:
            self._has_history = False
            reply = self._qstat(ids)
        found = {one or other: _DROPPED for one, other in _GONE.findall(reply.stderr)}
        for number, job in _parse_jobs(reply.stdout):
            limit = WALLTIME.fullmatch(job.get("Resource_List.walltime", ""))
            seconds = read_clock(limit[0]) if limit else 0
            found[number] = self._report(job)._replace(time_limit=seconds)
        if not found:
            raise QueueError(str(reply))
        return {id_: found[_number(id_)] for id_ in ids if _number(id_) in found}

    def cancel(self, ids: Collection[str]) -> None:
        reply = self._commands.run("qdel", *ids)
        is_gone = re.search("Unknown Job Id|Job has finished|invalid state", reply.stderr)
        if reply.status and not is_gone:
            raise QueueError(str(reply))

    def _qstat(self, ids: Collection[str]) -> CommandOutput:
        flags = ["-f"] if self._is_torque else ["-f", "-w"]
        return self._commands.run("qstat", *(["-x"] if self._has_history else []), *flags, *ids)

    def _report(self, job: Mapping[str, str]) -> Report:
        state, comment = job.get("job_state"), job.get("comment", "")
        if state in ("Q", "W", "T"):
            return Report(JobState.PENDING, comment, is_stuck=comment.startswith("Can Never Run"))
        if state == "H":
            chained = job.get("Hold_Types") == "s" and "after" in job.get("depend", "")
            reason = "Dependency" if chained else f"held {comment}".strip()
            return Report(JobState.PENDING, reason, is_stuck=not chained)
        if state == "M":  # This server hears no more of it, until it has finished.
            if job.get("substate") == "92":
                return Report(JobState.ENDED, "ended on another server", JobEnd.OTHER)
            return Report(JobState.PENDING, "moved to another server")
        if state not in ("F", "X", "C"):
            is_suspended = state in ("S", "U")
            reason = "" if state == "R" else "suspended" if is_suspended else f"state {state}"
            return Report(JobState.RUNNING, reason, is_suspended=is_suspended)
        status = job.get("exit_status" if self._is_torque else "Exit_status")
        exits = _TORQUE_EXITS if self._is_torque else _OPENPBS_EXITS
        if status and int(status) in exits:
            return Report(JobState.ENDED, *exits[int(status)])
        if job.get("substate") == "91":
            return Report(JobState.ENDED, "deleted", JobEnd.OUTSIDE)
        return Report(JobState.ENDED, f"exit status {status}" if status else comment, JobEnd.OTHER)


def _number(id_: str) -> str:
    return re.split(r"\D", id_)[0]


def _parse_jobs(listing: str) -> Iterator[tuple[str, dict[str, str]]]:
    unwrapped = listing.replace("\n\t", "")
    for block in re.split(r"^Job Id: ", unwrapped, flags=re.MULTILINE)[1:]:
        yield _number(block), dict(re.findall(r"^    (\S+) = (.*)$", block, re.MULTILINE))
