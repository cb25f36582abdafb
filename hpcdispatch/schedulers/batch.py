"""What SLURM and PBS share: their options, and merging our directives with the user's."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.options import Option, at_least, line, list_of, optional
from hpcdispatch.resources import Size
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.quotes import command_words


class Directive(NamedTuple):
    text: str
    #: The options that it expresses.
    options: tuple[str, ...] = ()


def _directive(value: object) -> str:
    directive = re.sub(r"^#[A-Z]+\s+", "", line(value))
    if not directive.startswith("-"):
        raise ValueError("must begin with a dash, like --qos=long or -l place=excl")
    return directive


class BatchScheduler(Scheduler):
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

    _is_batch = True
    _submit_command: ClassVar[str]
    #: Flags that would break the manager's hold on jobs, each with the reason.
    _reserved: ClassVar[Mapping[str, str]]

    def _own_directives(self, directory: RunDirectory) -> Iterable[Directive]:
        raise NotImplementedError

    @staticmethod
    def _settings_in(directive: str) -> set[str]:
        """What a directive sets, named so that rivals and synonyms have one name."""
        raise NotImplementedError

    def _directives(self, directory: RunDirectory) -> list[str]:
        """A user's directive replaces one of our defaults, but never an option that they gave."""
        kept = []
        for ours in self._own_directives(directory):
            if any(_skips(pattern, ours.text) for pattern in self.skip_directives):
                continue
            settings = self._settings_in(ours.text)
            rival = next((d for d in self.directives if settings & self._settings_in(d)), None)
            given = next((name for name in ours.options if name in self._given), None)
            if rival and given:
                raise UsageError(
                    f"The directive {rival!r} conflicts with the option {given}, which gives "
                    f"{ours.text!r}. Drop one of them, or name ours in skip_directives."
                )
            if not rival:
                kept.append(ours.text)
        return [*kept, *self.directives]

    def _check(self) -> None:
        super()._check()
        if self.ranks_per_node and self.cores % self.ranks_per_node:
            raise UsageError(
                f"cores={self.cores} cannot be shared evenly by ranks_per_node="
                f"{self.ranks_per_node}. Make cores a multiple of it."
            )
        for directive in self.directives:
            if flag := min(self._settings_in(directive) & self._reserved.keys(), default=None):
                raise UsageError(f"Leave out the directive {directive!r}: {self._reserved[flag]}.")
        self._directives(RunDirectory("/run"))

    def _check_available(self) -> None:
        program = self.command_prefix[0] if self.command_prefix else self._submit_command
        if not shutil.which(program):
            raise UsageError(
                f"{program} is not on PATH, so no {type(self).__name__} job can be submitted from "
                "here. Load the scheduler's module, go to a login node, or use the Local scheduler."
            )

    def _size(self) -> Size:
        return Size(self.cores, self.memory, self._gpu_count, self.nodes, self.walltime)

    def _runner_kwargs(self) -> dict[str, Any]:
        return {"interface": self.interface, "queued": True}


def _skips(pattern: str, directive: str) -> bool:
    """Whether the pattern is whole words of it: --mem skips --mem=1G but not --mem-per-cpu=1G."""
    end = "" if pattern.endswith("=") else r"(?![\w-])"
    return re.search(rf"(^|^--|\s){re.escape(pattern)}{end}", directive) is not None
