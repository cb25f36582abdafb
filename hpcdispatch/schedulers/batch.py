"""The interface of a batch system, and what all share: options, and merging directives."""

import re
import shutil
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import psutil

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Job
from hpcdispatch.options import Option, at_least, line, list_of, optional, stored
from hpcdispatch.resources import Size
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.script import command_words


class Directive(NamedTuple):
    """One line of a job script's header."""

    text: str
    #: The options that it expresses.
    options: tuple[str, ...] = ()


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
    command_prefix = Option(
        optional(command_words), None, "Words to put before each scheduler command."
    )

    order, is_batch = 5, True
    submit_command: ClassVar[str]
    #: The scheduler for a client that runs inside one of its jobs, and the variable that shows it.
    allocation: ClassVar[type[Scheduler] | None] = None
    job_id_variable: ClassVar[str] = ""
    #: Patterns for the variables that describe one of its jobs, and one of a job's steps.
    job_variables: ClassVar[str] = ""
    step_variables: ClassVar[str] = ""
    #: Flags that would break the manager's hold on jobs, each with the reason.
    reserved_flags: ClassVar[Mapping[str, str]] = {}

    def own_directives(self, directory: RunDirectory) -> Iterable[Directive]:
        """The header lines that express the options."""
        raise NotImplementedError

    @staticmethod
    def settings_in(directive: str) -> set[str]:
        """What a directive sets, named so that alternatives and synonyms have one name."""
        raise NotImplementedError

    @staticmethod
    def granted_memory(environ: Mapping[str, str], cores: int) -> int:
        """On a node: the MiB that the job was given, or zero if its variables do not say."""
        return 0

    @staticmethod
    def inherited_variables(environ: Mapping[str, str]) -> dict[str, str]:
        """On a node: the submitter's variables that the job script puts back."""
        return {}

    @staticmethod
    def forward_signal(process: psutil.Process, number: int) -> bool:
        """On a node: if the process is its launcher, signal the tasks under it and return True."""
        return False

    @staticmethod
    def log_names(job: Job, name: str) -> list[str]:
        """The files that it may write into the run's logs/ for a job that it knows by `name`."""
        return []

    def header(self, directory: RunDirectory) -> list[str]:
        """The directives. A user's replaces a default of ours, but never a given option."""
        kept = []
        for ours in self.own_directives(directory):
            if any(_skips(pattern, ours.text) for pattern in self.skip_directives):
                continue
            settings = self.settings_in(ours.text)
            theirs = next((d for d in self.directives if settings & self.settings_in(d)), None)
            given = next((name for name in ours.options if name in stored(self)), None)
            if theirs and given:
                raise UsageError(
                    f"The directive {theirs!r} conflicts with the option {given}, which gives "
                    f"{ours.text!r}. Drop one of them, or name ours in skip_directives."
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
        self.header(RunDirectory("/run"))

    def check_available(self) -> None:
        program = self.command_prefix[0] if self.command_prefix else self.submit_command
        if not shutil.which(program):
            raise UsageError(
                f"{program} is not on PATH, so no {type(self).__name__} job can be submitted from "
                "here. Load the scheduler's module, go to a login node, or use the Local scheduler."
            )

    def size(self) -> Size:
        return Size(self.cores, self.memory, self.gpu_count, self.nodes, self.walltime)

    def extra_runner_kwargs(self) -> dict[str, Any]:
        return {"interface": self.interface, "queued": True}


def _skips(pattern: str, directive: str) -> bool:
    """Whether the pattern is whole words of it: --mem skips --mem=1G but not --mem-per-cpu=1G."""
    end = "" if pattern.endswith("=") else r"(?![\w-])"
    return re.search(rf"(^|^--|\s){re.escape(pattern)}{end}", directive) is not None
