"""The options that all schedulers share, and the pool that they describe."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Pool
from hpcdispatch.options import (
    Option,
    Options,
    at_least,
    changed,
    declared,
    environment,
    list_of,
    optional,
    stored,
    text,
)
from hpcdispatch.processes import current_umask
from hpcdispatch.resources import Size
from hpcdispatch.schedulers import script
from hpcdispatch.schedulers.queue import Queue
from hpcdispatch.schedulers.script import command_words
from hpcdispatch.settings import OF_THE_RUN, RunSettings
from hpcdispatch.units import (
    format_duration,
    parse_duration,
    parse_interval,
    parse_memory,
    parse_period,
)
from hpcdispatch.version import __version__

#: The run's settings that job scripts carry.
FOR_RUNNERS = ("backend", "log_interval", "takeover_after", "file_latency")
#: Parses an option that names a program.
PROGRAM = optional(command_words)


def _shell_lines(value: object) -> str:
    return text(value).replace("\r\n", "\n")


def _gpus(value: object) -> str:
    if not re.fullmatch(r"([\w.-]+:)?[0-9]{1,4}", str(value)):
        raise ValueError("must be a count, or a type and a count like a100:2")
    return str(value)


class Scheduler(Options):
    """A kind of job, with its options. Of its methods, only `job_script` is for users."""

    cores = Option(at_least(1), 1, "Cores on each node of a job.")
    memory = Option(optional(parse_memory), None, "Memory on each node of a job, such as 64G.")
    gpus = Option(_gpus, 0, "GPUs on each node of a job.")
    walltime = Option(optional(parse_duration), "1h", "How long a job may run, such as 4h.")
    warn_before = Option(
        optional(parse_interval), None, "How long before the walltime a job stops starting tasks."
    )
    max_jobs = Option(at_least(1), 10, "The most jobs queued or running at once.")
    setup = Option(list_of(_shell_lines), (), "A shell line to run first on each node.", "setup")
    env = Option(environment, (), "An environment variable for jobs, as NAME=value.", "env")
    python = Option(PROGRAM, None, "The jobs' Python; this one by default.")
    template = Option(optional(script.template_text), None, "A Jinja2 file for the job script.")
    poll_interval = Option(parse_period, "60s", "How often the queue is asked about jobs.")

    hints: ClassVar = {
        **OF_THE_RUN,
        **dict.fromkeys(("cpus", "ncpus", "ppn", "cpus_per_task"), "Use cores."),
        "time": "Use walltime.",
    }
    #: Its name in the journal and on the command line.
    kind: ClassVar[str]
    #: Its place among the schedulers that a user can name; None if it is not one of them.
    order: ClassVar[int | None] = None
    #: Its file in job_templates/.
    base_template: ClassVar[str]
    #: Whether its jobs wait in a batch system's queue, to run on other hosts.
    is_batch: ClassVar[bool] = False
    #: Whether all of its runners are on this host, so that nothing need listen beyond it.
    is_loopback: ClassVar[bool] = False
    #: Whether its jobs, unless set up otherwise, find the programs that the submitter finds.
    shares_programs: ClassVar[bool] = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        programs = (k for k, option in declared(type(self)).items() if option.parse is PROGRAM)
        if typed := {name: options[name] for name in programs if name in options}:
            self._typed = typed

    def on_this_machine(self) -> Scheduler:
        """For one that was made on another, where ~ and ./ in its programs meant something else."""
        return changed(self, **vars(self).get("_typed", {}))

    def job_script(self, runner_kwargs: Mapping[str, Any] | None = None) -> str:
        """The text of a job's script, with `runner_kwargs` laid over the runner's settings."""
        kwargs = {"run_dir": str(Path("run").absolute()), **(runner_kwargs or {})}
        return self.render(RunDirectory(kwargs["run_dir"]), Path.cwd(), kwargs)

    def render(self, directory: RunDirectory, cwd: Path, runner_kwargs: Mapping[str, Any]) -> str:
        kwargs = {
            "version": __version__,
            "walltime": self.walltime,
            "warn_before": self.warn_before,
            "memory": self.memory,
            "gpus": self.gpu_count,
            **self.extra_runner_kwargs(),
            **runner_kwargs,
        }
        context = {
            "scheduler": self,
            "queued": self.is_batch,
            "directives": self.header(directory),
            "jobs": directory.jobs,
            "directory": cwd,
            "cores": self.cores,
            "env": self.env,
            "setup": self.setup,
            "tools": script.shell_tools(os.environ, self.setup),
            "umask": current_umask(),
            "python": self.python or [sys.executable],
            "runner_kwargs": script.serialize(kwargs),
        }
        return script.render(self.base_template, self.template, context)

    def pools(
        self, directory: RunDirectory, settings: RunSettings, cwd: Path, extra: Mapping[str, Any]
    ) -> list[Pool]:
        kwargs = {name: getattr(settings, name) for name in FOR_RUNNERS}
        kwargs = {"run_dir": str(directory.path), **kwargs, **extra}
        return [part.pool(part.render(directory, cwd, kwargs), cwd) for part in self.parts()]

    def parts(self) -> Sequence[Scheduler]:
        """A scheduler for each of its pools."""
        return [self]

    def pool(self, text: str, cwd: Path) -> Pool:
        options, version = stored(self), __version__
        id_, size = Pool.id_of(text), self.size()
        return Pool(
            id_, self.kind, options, text, size, str(cwd), version, is_loopback=self.is_loopback
        )

    def check(self) -> None:
        if self.walltime and self.warn_before and self.warn_before >= self.walltime:
            raise UsageError(
                f"warn_before ({format_duration(self.warn_before)}) leaves no time for tasks in a "
                f"walltime of {format_duration(self.walltime)}. Make it shorter."
            )

    def check_available(self) -> None:
        """Raise UsageError if this scheduler's commands are missing here."""

    def size(self) -> Size:
        return Size(self.cores, self.memory, self.gpu_count, 1, self.walltime)

    @property
    def gpu_count(self) -> int:
        return int(self.gpus.rpartition(":")[2])

    def extra_runner_kwargs(self) -> dict[str, Any]:
        return {}

    def header(self, directory: RunDirectory) -> list[str]:
        return []

    def open_queue(self, directory: RunDirectory, environ: Mapping[str, str]) -> Queue:
        raise NotImplementedError
