"""The options of a run and of its tasks. Those of jobs are with the schedulers."""

import re
import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from hpcdispatch.errors import UsageError
from hpcdispatch.options import (
    Option,
    Options,
    at_least,
    declared,
    environment,
    line,
    list_of,
    one_of,
    optional,
    switch,
    text,
)
from hpcdispatch.units import parse_duration, parse_interval, parse_memory, parse_period


def _signal_name(value: object) -> str:
    for known in signal.Signals:
        if value == known or str(value).upper() in (known.name, known.name[3:], str(known.value)):
            return known.name[3:]
    raise ValueError("must name a signal, like TERM or USR1")


def _gpu_share(value: object) -> float:
    with suppress(ValueError):
        if 0.001 <= (share := float(str(value))) < 1 or (0 <= share < 1e6 and share == int(share)):
            return share
    raise ValueError("must be a whole number, or a fraction of one GPU like 0.25")


def _whole_number(value: object) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", str(value)):
        raise ValueError("must be a whole number")
    return int(str(value))


def _failure_limit(value: object) -> str:
    found = re.fullmatch(r"never|[0-9]{1,9}|([0-9]{1,3}(?:\.[0-9]+)?) ?%", str(value).strip())
    if not found or float(found[1] or 0) > 100:
        raise ValueError("must be a count like 20, a percentage like 5%, or never")
    return found[0]


def heartbeat_period(takeover_after: float) -> float:
    return takeover_after / 6


def silence_limit(takeover_after: float, file_latency: float) -> float:
    """How long heartbeats in a file may fail to show."""
    return max(takeover_after, file_latency + 2 * heartbeat_period(takeover_after))


class RunSettings(Options):
    """The keywords of a Dispatcher."""

    backend = Option(one_of("dask", "ray"), "dask", "The engine that links nodes: dask or ray.")
    manager = Option(one_of("here", "job"), "here", "Where the manager runs: here, or in a job.")
    max_retries = Option(at_least(0), 0, "How often a task that fails is tried again.")
    max_failed_jobs = Option(at_least(0), 3, "Further jobs to try, one by one, after one fails.")
    on_code_change = Option(
        one_of("error", "keep", "keep-results", "rerun"),
        "error",
        "What to do when code or input has changed: error, keep, keep-results or rerun.",
    )
    log_interval = Option(parse_period, "60s", "How often jobs log progress, CPU and memory.")
    idle_timeout = Option(parse_interval, "5m", "How long an idle job waits for more tasks.")
    takeover_after = Option(
        parse_period, "3m", "How long a manager or node may be silent before it counts as dead."
    )
    file_latency = Option(parse_interval, "60s", "How late the file system may show a write.")
    head_interface = Option(optional(line), None, "The manager's network interface, such as ib0.")
    on_end = Option(optional(text), None, "A shell command to run once the run ends or stops.")

    title = "Dispatcher"


OF_THE_RUN = dict.fromkeys(declared(RunSettings), "Pass it when you make the Dispatcher.")

#: The options with which a task would be another task, or which are only about submitting.
FIXED_ON_RESUME = (
    "name",
    "key",
    "version",
    "on_code_change",
    "inputs",
    "outputs",
    "force",
    "ranks",
)
#: The options that may hold placeholders, apart from variables and files.
_FROM_PARAMETERS = ("cores", "memory", "gpus", "ranks", "expected_time", "time_limit")


class TaskOptions(Options):
    """The keywords of `Dispatcher.options`."""

    name = Option(optional(line), None, "The name of these tasks; the function's by default.")
    key = Option(optional(text), None, "The task's identity, in place of the computed one.")
    version = Option(optional(text), None, "Part of the tasks' identity: change it to redo them.")
    cores = Option(at_least(1), 1, "Cores for each task.", alias="task_cores")
    memory = Option(
        optional(parse_memory), None, "Memory to set aside for each task.", alias="task_memory"
    )
    gpus = Option(_gpu_share, 0, "GPUs for each task; a fraction shares one.", alias="task_gpus")
    env = Option(environment, (), "A variable for tasks, as NAME=value.", "task-env", "task_env")
    ranks = Option(optional(at_least(1)), None, "Run each task as so many processes at once.")
    whole_job = Option(switch, False, "Give each task a job to itself, for srun or mpiexec.")
    priority = Option(_whole_number, 0, "Tasks with a higher one start first.")
    max_running = Option(optional(at_least(1)), None, "The most tasks of this name at once.")
    inputs = Option(list_of(text), (), "A file that a task reads, with {name} or *.", "inputs")
    outputs = Option(list_of(text), (), "A file that a task makes; it may hold {name}.", "outputs")
    force = Option(switch, False, "Redo these tasks and their dependants.")
    max_retries = Option(at_least(0), 0, "How often a task that fails is tried again.")
    max_failures = Option(
        optional(_failure_limit),
        None,
        "How many tasks of a name may fail before it stops: a count, a percentage, or never.",
    )
    max_tasks_per_child = Option(
        optional(at_least(1)), None, "The most tasks that one process runs; 1 gives each its own."
    )
    expected_time = Option(
        optional(parse_duration), None, "A task starts only in a job with this much time left."
    )
    time_limit = Option(optional(parse_duration), None, "A task that runs longer is ended.")
    resumable = Option(
        switch, False, "Signal the command before the walltime, and run it again in the next job."
    )
    signal = Option(_signal_name, "TERM", "The signal that warns a resumable command.")
    until = Option(optional(text), None, "A shell test: run the command again until it passes.")
    max_continuations = Option(at_least(0), 50, "How often a task may continue in another job.")

    title, hints = "options()", OF_THE_RUN
    implies: ClassVar = {"until": "resumable"}

    @property
    def unfilled(self) -> dict[str, str]:
        """The options that were given with placeholders. A call's parameters fill them."""
        return dict(self._given.get("unfilled", {}))

    def _update(self, options: Mapping[str, Any]) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        new = {k: v for k in _FROM_PARAMETERS if isinstance(v := given.get(k), str) and "{" in v}
        unfilled = {k: v for k, v in self.unfilled.items() if k not in given} | new
        super()._update({name: value for name, value in options.items() if name not in new})
        self._given.pop("unfilled", None)
        self._given |= {"unfilled": unfilled} if unfilled else {}

    def check(self) -> None:
        if self.whole_job and self.ranks:
            raise UsageError(
                "A task takes whole_job or ranks, not both. For srun or mpiexec, use whole_job and "
                "give the scheduler ranks_per_node."
            )
