"""A job script of the user's own: what its header asks for, in no batch system's words."""

import re
import shlex
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from xxhash import xxh3_64_intdigest

from hpcdispatch.errors import UsageError

#: Variables to set or, with None, to take away.
EnvChanges = dict[str, str | None]
#: The highest that any batch system takes.
MAX_INDEX = 4_000_000
#: Above any real job's id, so that none is cancelled by mistake, and small enough for a seed.
_STAND_IN_IDS = range(10**8, 2**31 - MAX_INDEX)
#: Holds a folder of programs that go before all others on a task's PATH.
WRAPPERS = "HPCDISPATCH_WRAPPERS"
#: The job id that a task is shown, and the one that the batch system knows.
SHOWN_JOB_ID, REAL_JOB_ID = "HPCDISPATCH_SHOWN_JOB_ID", "HPCDISPATCH_REAL_JOB_ID"


def fake_job_id(*parts: object) -> int:
    """A number to show in place of a job's id, the same for the same parts."""
    return _STAND_IN_IDS[xxh3_64_intdigest(ascii(parts).encode()) % len(_STAND_IN_IDS)]


def host_of(environ: Mapping[str, str]) -> str:
    """On a node: the scheduler's name for it."""
    return environ.get("HPCDISPATCH_HOSTNAME") or socket.gethostname()


def assignments_in(text: str) -> dict[str, str]:
    """From a list like `A=1,B='x,y',C`, of which `C` names a variable that is there already."""
    items = re.findall(r"""\s*(\w+)=(?:"([^"]*)"|'([^']*)'|([^,]*))""", text)
    return {name: "".join(values) for name, *values in items}


def count_in(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise ValueError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


class JobArray(NamedTuple):
    indices: Sequence[int]
    step: int
    #: The most that may run at once.
    throttle: int | None

    @classmethod
    def read(cls, text: str) -> "JobArray":
        """From text like `0-9`, `1,3,10-20:2` or `1-100%5`."""
        listed, _, throttle = text.partition("%")
        number = "([0-9]{1,9})"
        parts = [
            re.fullmatch(f"{number}(?:-{number}(?::{number})?)?", p) for p in listed.split(",")
        ]
        spans = [(int(p[1]), int(p[2] or p[1]), int(p[3] or 1)) for p in parts if p]
        is_valid = len(spans) == len(parts) and re.fullmatch("[0-9]{0,9}", throttle)
        if not is_valid or any(last < first or not step for first, last, step in spans):
            raise ValueError("indices are written like 0-9, 1,3,10-20:2 or 1-100%5")
        if max(last for _, last, _ in spans) > MAX_INDEX:
            raise ValueError(f"the highest index is {MAX_INDEX:,}. For more, use --grid")
        ranges = [range(first, last + 1, step) for first, last, step in spans]
        indices = ranges[0] if len(ranges) == 1 else sorted({i for each in ranges for i in each})
        step = next((step for *_, step in spans if step > 1), 1)
        return cls(indices, step, int(throttle or 0) or None)


@dataclass
class Header:
    """What a script asks for. None stands for what it does not say. Stored tasks hold it."""

    name: str | None = None
    array: str | None = None
    #: Ranks are those of the whole job. Memory, in MiB, and GPUs are those of each node.
    nodes: int | None = None
    ranks: int | None = None
    cores_per_rank: int | None = None
    memory: int | None = None
    gpus: str | None = None
    seconds: float | None = None
    #: Whether it needs a job to itself, whose header is then made of its `size_directives`.
    needs_whole_job: bool = False
    #: Where it starts, what runs it, and its files, with the batch system's patterns.
    cwd: str | None = None
    shell: str | None = None
    streams: dict[str, str] = field(default_factory=dict)
    appends: bool = False
    #: Variables that it exports, and those that the batch system sets for what it asks.
    exported: dict[str, str] = field(default_factory=dict)
    described: dict[str, str] = field(default_factory=dict)
    #: For the pool, if that is of the same batch system.
    job_options: dict[str, Any] = field(default_factory=dict)
    directives: list[str] = field(default_factory=list)
    size_directives: list[str] = field(default_factory=list)
    #: Directives that mean nothing for a task, and those by which it waits for another job.
    left_out: list[str] = field(default_factory=list)
    dependencies: list[str] = field(default_factory=list)

    @property
    def gpu_count(self) -> str | None:
        """Its `gpus` without their type."""
        return self.gpus and self.gpus.rpartition(":")[2]

    @property
    def cores(self) -> int:
        """On each node."""
        return -(-(self.ranks or 1) // (self.nodes or 1)) * (self.cores_per_rank or 1)


@dataclass
class ArrayTask:
    """One run of a script."""

    header: Header
    name: str
    array: JobArray | None
    index: int | None
    #: Numbers that stand for job ids: the array's, and one that no other attempt of any task has.
    array_id: int
    job_id: int
    host: str
    #: A folder of its own.
    folder: str


class ScriptDialect:
    """How one batch system reads a script's header, and what it shows that script.

    An instance reads one header.
    """

    prefix: ClassVar[str] = ""
    index_variables: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self.header = Header()

    def read(self, source: str, script: str) -> Header:
        for number, text, is_in_header in self._directives(script):
            try:
                if not is_in_header:
                    self.header.left_out.append(f"{text} (after the first command)")
                else:
                    self.take(shlex.split(text, comments=True))
            except ValueError as error:
                raise UsageError(f"{source}, line {number}, {text!r:.100}: {error}.") from None
        self.finish()
        return self.header

    def take(self, words: list[str]) -> None:
        """Read the words of one directive. Raises ValueError for a bad one."""
        raise NotImplementedError

    def finish(self) -> None:
        """Work out what follows from all the directives together."""

    @classmethod
    def is_used_in(cls, script: str) -> bool:
        return bool(cls.prefix) and any(cls._directives(script))

    @classmethod
    def _directives(cls, script: str) -> Iterator[tuple[int, str, bool]]:
        is_in_header = True
        for number, line in enumerate(script.split("\n"), 1):
            if found := re.match(rf"{cls.prefix}\s(.*)", line):
                yield number, found[1].strip(), is_in_header
            is_in_header &= line.lstrip()[:1] in ("", "#")

    @staticmethod
    def check(source: str, script: str, header: Header) -> None:
        """Refuse a script that cannot be given what it would have as a job."""

    @staticmethod
    def for_part_of_job(environ: Mapping[str, str], cores: int, folder: str) -> EnvChanges:
        """On a node: the variables that show a task its cores as if they were its whole job."""
        return {}

    @staticmethod
    def job_id_variables(number: int) -> EnvChanges:
        """Those that show a task this id in place of its job's."""
        return {}

    @staticmethod
    def copy_to_run(script: bytes, environ: Mapping[str, str]) -> bytes:
        """The script as it is to run on this node."""
        return script

    @staticmethod
    def array_extent(array: JobArray) -> dict[str, str]:
        """The variables that tell a script of its array as a whole."""
        return {}

    @classmethod
    def variables(cls, task: ArrayTask, environ: Mapping[str, str]) -> EnvChanges:
        """Those that the script would have as a job of its own."""
        raise NotImplementedError

    @staticmethod
    def streams(task: ArrayTask) -> dict[str, str]:
        """The script's files for `stdout`, `stderr` and perhaps `stdin`."""
        raise NotImplementedError
