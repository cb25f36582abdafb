"""The interface of a batch system, and what all share: options, and merging directives."""

import math
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import psutil
from msgspec.structs import replace

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Job
from hpcdispatch.options import Option, at_least, line, list_of, optional, stored
from hpcdispatch.resources import Size
from hpcdispatch.schedulers.base import PROGRAM, Scheduler
from hpcdispatch.schedulers.queue import Report
from hpcdispatch.schedulers.user_script import ScriptDialect

#: For a header of which only the settings are wanted.
ANY_RUN = RunDirectory("/run")


class Directive(NamedTuple):
    """One line of a job script's header."""

    text: str
    #: The options that it expresses.
    options: tuple[str, ...] = ()


class Grant(NamedTuple):
    """What a job was given on one node. Zero stands for what the batch system does not say."""

    cores: int = 0
    #: Those of them that tasks may use.
    usable_cores: int = 0
    #: MiB.
    memory: int = 0
    gpus: int = 0


def _directive(value: object) -> str:
    directive = re.sub(r"^#[A-Z]+\s+", "", line(value))
    if not directive.startswith("-"):
        raise ValueError("must begin with a dash, like --qos=long or -l place=excl")
    return directive


class BatchScheduler(Scheduler):
    """A scheduler with a queue. The methods that raise NotImplementedError are required."""

    nodes = Option(at_least(1), 1, "Nodes in each job.")
    ranks_per_node = Option(optional(at_least(1)), None, "MPI ranks that share a node's cores.")
    queue = Option(optional(line), None, "The queue or partition.")
    account = Option(optional(line), None, "The account to charge.")
    interface = Option(optional(line), None, "The nodes' network interface, such as ib0.")
    directives = Option(list_of(_directive), (), "A further line for the header.", "directive")
    skip_directives = Option(
        list_of(line), (), "A line to leave out of the header, such as --mem.", "skip-directive"
    )
    command_prefix = Option(PROGRAM, None, "Words to put before each scheduler command.")

    order, is_batch = 5, True
    submit_command: ClassVar[str]
    #: What begins each line of the header.
    directive_prefix: ClassVar[str] = ""
    #: How it reads a user's own script, and what it shows a task of its job.
    dialect_of_scripts: ClassVar[type[ScriptDialect]] = ScriptDialect
    #: The program with which tasks start job steps.
    launcher: ClassVar[str] = ""
    #: The name of the process that starts a job on its node, and sends it signals.
    node_daemon: ClassVar[str] = ""
    #: The scheduler for a client that runs inside one of its jobs, and the variable that shows it.
    allocation: ClassVar[type[Scheduler] | None] = None
    job_id_variable: ClassVar[str] = ""
    #: A pattern for the variables that describe one of its jobs, and the one that has its folder.
    job_variables: ClassVar[str] = ""
    directory_variable: ClassVar[str] = ""
    #: Flags that would break the manager's hold on jobs, each with the reason.
    reserved_flags: ClassVar[Mapping[str, str]] = {}
    #: For a system that dask-jobqueue knows: what comes before a walltime in a directive, and our
    #: spelling of the flags that its header spells otherwise.
    walltime_flag: ClassVar[str] = ""
    jobqueue_flags: ClassVar[Mapping[str, str]] = {}

    def own_directives(self, directory: RunDirectory) -> Iterable[Directive]:
        """The header lines that express the options."""
        raise NotImplementedError

    @staticmethod
    def settings_in(directive: str) -> set[str]:
        """What a directive sets, named so that alternatives and synonyms have one name."""
        raise NotImplementedError

    @staticmethod
    def size_in(header: Sequence[str]) -> dict[str, Any]:
        """The fields of `Size` that these directives ask for."""
        return {}

    @classmethod
    def header_of(cls, script: str) -> list[str]:
        return re.findall(rf"(?m)^{cls.directive_prefix}[ \t]+(-.*)", script)

    @classmethod
    def grant(cls, environ: Mapping[str, str], script: str, *, by_hand: bool) -> Grant:
        """On a node: what the job with this script has there."""
        return Grant()

    @staticmethod
    def end_in_log(log: str) -> Report | None:
        """Why a job has ended, if the batch system has written that into its log."""
        return None

    @staticmethod
    def inherited_variables(environ: Mapping[str, str]) -> dict[str, str]:
        """On a node: the submitter's variables that the job script puts back."""
        return {}

    @staticmethod
    def signal_steps(launcher: psutil.Process, number: int) -> None:
        """On a node: pass a signal on to the programs that this `launcher` has started."""
        launcher.send_signal(number)

    @staticmethod
    def log_names(job: Job) -> list[str]:
        """The files that it may write into the run's logs/ for a job."""
        return [f"{name}.o{job.number}" for name in ("hpcdispatch", job.name)]

    def header(self, directory: RunDirectory) -> list[str]:
        """The directives. A user's replaces a default of ours, but never a given option."""
        kept = []
        for ours in self.own_directives(directory):
            if any(skips(pattern, ours.text) for pattern in self.skip_directives):
                continue
            settings = self.settings_in(ours.text)
            theirs = next((d for d in self.directives if settings & self.settings_in(d)), None)
            given = next((name for name in ours.options if name in stored(self)), None)
            if theirs and given:
                raise UsageError(
                    f"The directive {theirs!r} conflicts with the option {given}, which gives "
                    f"{ours.text!r}. Drop one of them, or list the second in skip_directives."
                )
            if not theirs:
                kept.append(ours.text)
        return [*kept, *self.directives]

    def check(self) -> None:
        super().check()
        if self.ranks_per_node and self.cores % self.ranks_per_node:
            raise UsageError(
                f"cores={self.cores} cannot be shared evenly by ranks_per_node="
                f"{self.ranks_per_node}. Make cores a multiple of it."
            )
        for directive in self.directives:
            if flag := min(self.settings_in(directive) & self.reserved_flags.keys(), default=None):
                raise UsageError(
                    f"Leave out the directive {directive!r}: {self.reserved_flags[flag]}."
                )
        self.header(ANY_RUN)

    def check_available(self) -> None:
        program = self.command_prefix[0] if self.command_prefix else self.submit_command
        if not shutil.which(program):
            raise UsageError(
                f"{program} is not on PATH, so no {type(self).__name__} job can be submitted from "
                "here. Load the scheduler's module, go to a login node, or use the Local scheduler."
            )

    def size(self) -> Size:
        """What the header asks for, where a directive may have replaced a default."""
        size = Size(self.cores, self.memory, self.gpu_count, self.nodes, self.walltime)
        return replace(size, **self.size_in(self.header(ANY_RUN)))

    def known_walltime_limit(self) -> float:
        """The longest walltime that its queue is known to take. The default one is assumed to take
        any, and a named one none unless the batch system tells."""
        return 0 if self.queue else math.inf

    def extra_runner_kwargs(self) -> dict[str, Any]:
        return {"interface": self.interface, "queued": True}


def skips(pattern: str, directive: str) -> bool:
    """Whether the pattern is whole words of it: --mem skips --mem=1G but not --mem-per-cpu=1G."""
    end = "" if pattern.endswith("=") else r"(?![\w-])"
    return re.search(rf"(^|^--|\s){re.escape(pattern)}{end}", directive) is not None
