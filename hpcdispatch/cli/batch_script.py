"""`--batch-script`: a script's header as the options of its tasks, and of jobs that hold them."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdispatch.cli import flags as cli_flags
from hpcdispatch.cli.work_flags import command_keywords
from hpcdispatch.client.profiles import Profile
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.options import changed, checked, stored, user_path
from hpcdispatch.resources import Demand, Size
from hpcdispatch.schedulers import BATCH_SYSTEMS
from hpcdispatch.schedulers.base import Scheduler
from hpcdispatch.schedulers.batch import ANY_RUN, BatchScheduler, skips
from hpcdispatch.schedulers.user_script import JobArray, fake_job_id
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.batch_script import BatchScript, ScriptSpec
from hpcdispatch.tasks.command import Command, spec_of
from hpcdispatch.tasks.grid import Points
from hpcdispatch.tasks.site import Site
from hpcdispatch.units import count_of, format_duration

#: Slurm's own limit.
_MAX_BYTES = 4 * 2**20
#: Short scripts get jobs of this length, where the queue takes it. A longer one may be at a limit
#: that we cannot see, so its jobs ask for no more than it does.
_SHORT_JOB = 3600
_OF_SIZE = ("resources", "chunk", "memory_per_core")


class UserScript:
    """A script as it is now, read by the rules of the batch system for which it was written."""

    def __init__(self, path: str, array: str | None, scheduler: Scheduler) -> None:
        self._path, self._content = path, _read(path)
        text = os.fsdecode(self._content)
        used = [each for each in BATCH_SYSTEMS if each.dialect_of_scripts.is_used_in(text)]
        likely = used or [each for each in BATCH_SYSTEMS if each.dialect_of_scripts.prefix]
        self._system = next((each for each in likely if isinstance(scheduler, each)), likely[0])
        self._header = header = self._system.dialect_of_scripts().read(path, text)
        header.array = array or header.array
        self._system.dialect_of_scripts.check(path, text, header)
        self._array = checked("--array", _array, header.array) if header.array else None

    @property
    def points(self) -> Points:
        return Points([{}], {"index": self._array.indices} if self._array else {})

    def command(self, arguments: list[str], run: Path, **keywords: Any) -> Command:
        """`keywords` are those of a `Command`."""
        plain = spec_of(Command([self._path, *arguments], **keywords))
        plain.cmd = [os.path.normpath(self._path), *arguments]
        array_id = fake_job_id(str(run), plain.identity(str(Path.cwd())))
        folder = os.path.expanduser(self._header.cwd or ".")  # noqa: PTH111
        if "cwd" not in plain.paths and not Path(folder).is_dir():
            raise UsageError(f"There is no folder {folder} for {self._path} to start in. Make it.")
        parts = self._system.kind, self._content, self._header, array_id
        return BatchScript(ScriptSpec(plain.cmd, plain.paths, plain.env, plain.ok_codes, *parts))

    def task_options(self) -> dict[str, Any]:
        header = self._header
        options: dict[str, Any] = {
            "time_limit": header.seconds and format_duration(header.seconds),
            "max_running": self._array and self._array.throttle,
        }
        if header.needs_whole_job:
            return {**options, "whole_job": True}
        return options | {
            "cores": header.cores if header.ranks or header.cores_per_rank else None,
            "memory": header.memory and f"{header.memory}M",
            "gpus": header.gpu_count,
        }

    def fit(
        self, base: Scheduler, flags: Mapping[str, Any], task: TaskOptions
    ) -> tuple[Scheduler, TaskOptions]:
        """Jobs that hold the tasks. `base` has the profile's options, and `flags` over those.

        The header goes between the two.
        """
        header = self._header
        skipped = stored(base).get("skip_directives", ())
        for directive in header.dependencies:
            if not any(skips(pattern, directive) for pattern in skipped):
                raise UsageError(
                    f"{self._path} waits for another job, with {directive}, and a task cannot. "
                    "Submit that job's script to this run and use --after. Then delete the line, "
                    f"or add --skip-directive={directive.partition('=')[0]!r}."
                )
        wanted = self._sizes(base, flags, task)
        left_out = [*header.left_out]
        if isinstance(base, self._system):
            wanted = self._with_own_options(wanted, task) | self._directives(base, flags)
        else:
            named = (f"{k}={v}" for k, v in header.job_options.items() if k not in _OF_SIZE)
            left_out += [*named, *header.directives]
        if left_out:
            say(f"From {self._path}, these are not carried over: {', '.join(left_out)}.")
        flagged = {*flags, *(n for pair in base.exclusive if flags.keys() & pair for n in pair)}
        flagged -= {"directives", "skip_directives"}
        jobs = changed(base, **{k: v for k, v in wanted.items() if k not in flagged})
        jobs = jobs if "walltime" in flags else self._with_walltime(jobs, task)
        return jobs, self._with_expected_time(task, jobs)

    def _sizes(
        self, base: Scheduler, flags: Mapping[str, Any], task: TaskOptions
    ) -> dict[str, Any]:
        header, has = self._header, base.size()
        if header.needs_whole_job and isinstance(base, self._system):
            return {}
        if not base.is_batch:  # It has what it has.
            return {"cores": max(has.cores, task.cores)} if "cores" in stored(base) else {}
        if header.needs_whole_job:
            ranks = header.cores // (header.cores_per_rank or 1)
            sizes = {"nodes": header.nodes, "cores": header.cores, "ranks_per_node": ranks}
            return sizes | {
                "memory": header.memory and f"{header.memory}M",
                "gpus": header.gpu_count,
            }
        cores = has.cores if "cores" in flags else max(has.cores, task.cores)
        fitting = Size(cores, has.memory, has.gpus or 10**3).count(Demand.of(stored(task)))
        at_once, wanted = max(1, fitting), dict[str, Any](cores=cores)
        if task.memory and (has.memory or 0) < task.memory:
            at_once = max(1, cores // task.cores)
            wanted["memory"] = f"{at_once * task.memory}M"
        if has.gpus < task.gpus:
            kind = (header.gpus or "").rpartition(":")[0] if isinstance(base, self._system) else ""
            wanted["gpus"] = f"{kind}:{math.ceil(at_once * task.gpus)}".removeprefix(":")
        if task.max_running and "max_jobs" not in stored(base):
            wanted["max_jobs"] = max(
                base.max_jobs, math.ceil(task.max_running / at_once / has.nodes)
            )
        return wanted

    @staticmethod
    def _with_walltime(jobs: Scheduler, task: TaskOptions) -> Scheduler:
        needed, own = task.time_limit, jobs.walltime
        if not (needed and own) or ("walltime" in stored(jobs) and own >= needed):
            return jobs
        if needed < _SHORT_JOB and isinstance(jobs, BatchScheduler):
            needed = max(needed, min(_SHORT_JOB, jobs.known_walltime_limit()))
        return changed(jobs, walltime=format_duration(needed))

    def _with_own_options(self, sizes: dict[str, Any], task: TaskOptions) -> dict[str, Any]:
        """These options, and those that only the script's own batch system has."""
        header = self._header
        options = sizes | header.job_options
        if header.needs_whole_job:
            return {k: v for k, v in options.items() if k not in _OF_SIZE}
        if "memory_per_core" in options:  # Some sites take memory in no other way.
            is_as_asked = (task.memory, task.cores) == (header.memory, header.cores)
            del options["memory" if "memory" in sizes and is_as_asked else "memory_per_core"]
        return options

    def _directives(self, base: BatchScheduler, flags: Mapping[str, Any]) -> dict[str, list[str]]:
        """The header's directives give way to those of flags, and take the place of all others."""
        header, ours = self._header, list(base.own_directives(ANY_RUN))

        def clashes(directive: str, others: list[str]) -> bool:
            return any(base.settings_in(directive) & base.settings_in(each) for each in others)

        of_flags = [
            *flags.get("directives", ()),
            *(d.text for d in ours if flags.keys() & d.options),
        ]
        theirs = header.directives + (header.size_directives if header.needs_whole_job else [])
        theirs = [d for d in theirs if not clashes(d, of_flags)]
        theirs = [d for d in theirs if not any(skips(skip, d) for skip in base.skip_directives)]
        replaced = [d.text for d in ours if clashes(d.text, theirs)]
        if header.needs_whole_job:  # What the script leaves to the scheduler, its jobs do too.
            left_open = [("cores",)] if header.nodes else [("cores",), ("nodes",)]
            replaced += [d.text for d in ours if d.options in left_open and d.text not in of_flags]
        return {
            "directives": [*(d for d in base.directives if not clashes(d, theirs)), *theirs],
            "skip_directives": [*base.skip_directives, *replaced],
        }

    def _with_expected_time(self, task: TaskOptions, jobs: Scheduler) -> TaskOptions:
        """A script was written to run through, so it starts only where it has its time.

        Half a job counts as enough. Scripts ask for more than they need, and of tasks that take
        equally long none is then cut off.
        """
        limit, walltime = task.time_limit, jobs.size().walltime
        if limit and walltime and walltime < limit:
            say(
                f"{self._path} asks for {format_duration(limit)}, and jobs have "
                f"{format_duration(walltime)}. A task that takes longer than a job fails."
            )
        elif limit and not (task.expected_time or task.resumable):
            return changed(
                task, expected_time=format_duration(min(limit, (walltime or math.inf) / 2))
            )
        return task


def read_script(
    given: Mapping[str, Any], profile: Profile, run: Path
) -> tuple[Scheduler, TaskOptions, Command, Points]:
    """The jobs and the tasks for a command line with `--batch-script`."""
    job_flags = cli_flags.given(given, cli_flags.JOB_OPTIONS)
    base = profile.scheduler(job_flags)
    script = UserScript(given["batch_script"], given["array"], base)
    options = profile.task_options(
        script.task_options() | cli_flags.given(given, cli_flags.TASK_OPTIONS)
    )
    scheduler, options = script.fit(base, job_flags, options)
    arguments, keywords = [*given["target"], *given["argv"]], command_keywords(Site(), given)
    command = script.command(arguments, run, **keywords)
    _say_how_packed(scheduler, options, len(script.points))
    return scheduler, options, command, script.points


def _say_how_packed(jobs: Scheduler, task: TaskOptions, count: int) -> None:
    """An array would have had a job for each index, so the user should know what limits these."""
    each = jobs.size().count(Demand.of(stored(task)))
    if jobs.is_batch and 0 < each * jobs.max_jobs < min(count, task.max_running or count):
        say(
            f"The array runs in up to {count_of(jobs.max_jobs, 'job')}, each with "
            f"{count_of(each, 'task')} at a time. For more at once, raise --cores or --max-jobs."
        )


def array_script_in(words: list[str]) -> str | None:
    """The word that names a script with a job array in its header, unless it is being submitted."""
    for word in words:
        if any(word == batch.submit_command for batch in BATCH_SYSTEMS):
            break
        text = ""
        with suppress(UsageError):
            text = os.fsdecode(_read(word)) if os.path.isfile(word) else ""  # noqa: PTH113
        for dialect in (batch.dialect_of_scripts for batch in BATCH_SYSTEMS):
            with suppress(UsageError):
                if dialect.is_used_in(text) and dialect().read(word, text).array:
                    return word
    return None


def _array(text: str) -> JobArray:
    try:
        return JobArray.read(text)
    except ValueError as error:
        raise ValueError(f"cannot be read: {error}") from None


def _read(path: str) -> bytes:
    """Its content as a shell can run it, with no byte-order mark and no carriage returns."""
    try:
        with user_path(path).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if len(content) > _MAX_BYTES or b"\0" in content or not content.strip():
        limit = count_of(_MAX_BYTES, "byte")
        raise UsageError(
            f"{path} is not a script: it must be UTF-8 text, not empty, of up to {limit}."
        )
    return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
