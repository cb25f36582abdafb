"""What `submit` and `script` share: reading the work from their arguments, and storing it."""

import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from hpcdispatch.cli import flags
from hpcdispatch.cli.batch_script import UserScript
from hpcdispatch.cli.parameters import Parameters
from hpcdispatch.cli.target import load_target
from hpcdispatch.cli.work_flags import check_one_way, command_keywords
from hpcdispatch.client.client import Client
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.futures import tasks_of
from hpcdispatch.client.moves import Move
from hpcdispatch.client.profiles import Profile
from hpcdispatch.client.run_config import make_config, update_config
from hpcdispatch.client.submit.checks import check_calls, check_fit, check_programs
from hpcdispatch.client.submit.row_options import (
    filled,
    for_parameters,
    has_placeholders,
    texts_of,
    with_values,
)
from hpcdispatch.client.submit.run_files import RunFiles
from hpcdispatch.client.submit.stages import check_stages
from hpcdispatch.client.submit.task_files import inputs_of, outputs_of, stamp_inputs, stdout_of
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import RunConfig
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Tasks
from hpcdispatch.journal.task_table import check_name
from hpcdispatch.options import changed, stored
from hpcdispatch.schedulers import scheduler_of
from hpcdispatch.settings import RunSettings, TaskOptions
from hpcdispatch.tasks.command import Command, command_of, spec_of
from hpcdispatch.tasks.function import AnyCallable, function_name, pickle_function, signature_of
from hpcdispatch.tasks.grid import Points
from hpcdispatch.tasks.params.files import read_commands
from hpcdispatch.tasks.placeholders import CORES, pattern_for
from hpcdispatch.units import count_of

_MAX_LISTED = 20
_UNMISTAKABLY_OURS = {"--scheduler", "--walltime", "--max-jobs", "--grid", "--dry-run", "--detach"}
#: What GNU parallel and xargs fill from a list.
_PARALLELS_FIELD = re.compile(r"\{(1|[./]{0,2})\}")
#: Settings that a later stage does not take from the run, since they are about its own tasks.
_OF_ONE_LINE = ("on_code_change", "max_retries")


class Workload:
    """The tasks that a command line names. Making one checks all the input, and writes nothing."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        check_one_way(given)
        self._given, self._job_flags = given, flags.given(given, flags.JOB_OPTIONS)
        self.directory = RunDirectory(given["run_dir"])
        self.directory.check_usable()
        reads_run = any(given[name] for name in ("after", "files", "inputs"))
        is_there = reads_run and self.directory.exists()
        self._state = Connection(self.directory).state if is_there else RunState()
        self._files = RunFiles(self._state)
        self._profile = Profile(given["profile"], given["scheduler"])
        self._function: AnyCallable
        if given["batch_script"] is not None:
            self._read_script()
        else:
            self._read_work()
        if given["limit"] and given["limit"] < len(self.points):
            say(
                f"This is a trial of {given['limit']:,} of {count_of(len(self.points), 'task')}. "
                "The same line without --limit reuses them, and runs the rest."
            )
            self.points.keep_first(given["limit"])
        self._check()

    # Reading

    def _read_script(self) -> None:
        given, base = self._given, self._profile.scheduler(self._job_flags)
        script = UserScript(given["batch_script"], given["array"], base)
        task_flags = flags.given(given, flags.TASK_OPTIONS)
        options = self._profile.task_options(script.task_options() | task_flags)
        self.scheduler, self._options = script.fit(base, self._job_flags, options)
        self.config = make_config(self.directory, [self.scheduler], self._settings())
        self._function = script.command(
            given["argv"], self.directory.path, **command_keywords(given)
        )
        self.points = script.points

    def _read_work(self) -> None:
        given = self._given
        self._options = self._profile.task_options(flags.given(given, flags.TASK_OPTIONS))
        lines = read_commands(given["commands"]) if given["commands"] else []
        first = given["argv"] or given["shell"] or "".join(lines[:1])
        command = Command(first, **command_keywords(given)) if first else None
        texts = [*texts_of(self._options), *(spec_of(command).texts if command else ())]
        parameters = Parameters(
            given, texts, self._files, partial(outputs_of, command, self._options)
        )
        self.points = parameters.points
        if parameters.inputs:
            self._options = changed(
                self._options, inputs=[*self._options.inputs, *parameters.inputs]
            )
        self._choose_jobs()
        self._function = command or self._load_function()
        self._check_header(parameters, texts)
        parameters.warn_of_misspellings()
        if command and not lines:
            _warn_of_likely_mistakes(command, given["argv"], parameters)
        if command and not parameters.names:
            name = "commands" if lines else spec_of(command).name
            self._options = changed(self._options, name=self._options.name or name)
            self._function, words = spec_of(command).as_argument()
            commands: list[object] = [*lines] or [words]
            self.points = Points([{"command": each} for each in commands])

    def _load_function(self) -> AnyCallable:
        # A module that parses its command line must not get ours, here or in a task.
        click.get_current_context().call_on_close(partial(setattr, sys, "argv", sys.argv))
        sys.argv = [self._given["target"][0].rpartition(":")[0]]
        return load_target(self._given["target"][0])

    def _settings(self) -> RunSettings:
        return self._profile.settings(flags.given(self._given, flags.RUN_OPTIONS))

    def _choose_jobs(self) -> None:
        """A later stage that names no job option shares the run's jobs."""
        given, last = self._given, self._state.config
        is_same_kind = last and given["scheduler"] in (None, last.pools[0].scheduler)
        if (
            last
            and is_same_kind
            and not (self._job_flags or given["profile"])
            and self._is_later_stage()
        ):
            self.config = self._config_of_run(last)
            self.scheduler = scheduler_of(self.config.pools[0])
            say("Using the jobs that the run has, since this stage names no options for jobs.")
        else:
            self.scheduler = self._profile.scheduler(self._job_flags)
            self.config = make_config(self.directory, [self.scheduler], self._settings())

    def _is_later_stage(self) -> bool:
        with suppress(UsageError):
            inputs = inputs_of(self._options, next(iter(self.points)))
            if any(map(self._files.makers, self._files.resolve(inputs, lambda path: False))):
                return True
        return bool(self._given["after"])

    def _config_of_run(self, last: RunConfig) -> RunConfig:
        shared = {k: v for k, v in last.settings.items() if k not in _OF_ONE_LINE}
        own = {k: v for k, v in stored(self._settings()).items() if k in _OF_ONE_LINE}
        own |= flags.given(self._given, flags.RUN_OPTIONS)
        move = Move(self.directory, last.pools)
        return update_config(self.directory, replace(last, settings=shared), move, None, {}, own)

    # Checking

    def _check_header(self, parameters: Parameters, texts: list[str]) -> None:
        signature = signature_of(self._function) if self._given["target"] else None
        table, taken = parameters.table, signature.parameters if signature else {}
        names = table.rows[0] if table and table.has_header else ()
        if table and names and not any(name in taken or parameters.is_used(name) for name in names):
            is_list = len(parameters.names) == 1 and any(map(_PARALLELS_FIELD.search, texts))
            table.check_unused_header(say, is_list=is_list)

    def _check(self) -> None:
        given, pools = self._given, self.config.pools
        if given["signal"] and not self._options.resumable:
            raise UsageError("Only a resumable command is sent its --signal. Add --resumable.")
        function, options = self._function, self._options
        if has_placeholders(options):
            function, options = for_parameters(
                function, options, {n for p in self.points for n in p}
            )
        name = options.name or function_name(function)
        check_stages(name, given["after"])
        for stage in given["after"]:
            check_name(stage, {each.name for each in self._state.submissions.values()})
        check_calls(function, self.points, options)
        if not self.directory.exists():
            check_programs(function, self.points, options, pools)
        self._check_rows(name, function, options)
        if options.inputs or options.outputs or given["stdout"]:
            self._check_files(name)
        pickle_function(function)

    def _check_rows(self, name: str, function: AnyCallable, options: TaskOptions) -> None:
        """Refuse a row whose values fill no format, option or folder."""
        spec = spec_of(function) if isinstance(function, Command) else None
        has_formats = spec and spec.has_formats(next(iter(self.points)))
        has_cwd = self._given["cwd"] and not (self.directory.exists() or self._makes_folders)
        check_fit(name, options, self.config.pools)
        seen = set()
        for point in self.points if has_formats or has_cwd or options.unfilled else ():
            if found := command_of(function, point):
                cwd = found[0].fill(found[1]).cwd
                if has_cwd and not Path(cwd).is_dir():
                    raise UsageError(
                        f"There is no folder {cwd} to start in. Make it, or fix --cwd."
                    )
            if options.unfilled and (like := repr(values := filled(options, point))) not in seen:
                seen.add(like)
                check_fit(name, with_values(options, values, point), self.config.pools)

    @property
    def _makes_folders(self) -> bool:
        return bool(self._options.outputs or self._given["stdout"] or self._given["stderr"])

    def _check_files(self, name: str) -> None:
        files, options, inputs = self._files, self._options, dict[str, None]()
        printed = Counter(stdout_of(self._function, options, point) for point in self.points)
        if shared := next((path for path, count in printed.items() if path and count > 1), None):
            raise UsageError(
                f"{printed[shared]:,} tasks would overwrite {os.path.relpath(shared)}. Put "
                "placeholders into --stdout, so that each has a file of its own."
            )
        for point in self.points:
            outputs = outputs_of(self._function, options, point)
            paths = files.resolve(inputs_of(options, point), outputs.__contains__)
            inputs |= dict.fromkeys(path for path in paths if not files.is_made(path))
            files.plan(outputs)
        if missing := [path for path in inputs if not Path(path).exists()]:
            raise UsageError(
                f"{name} lacks {count_of(len(missing), 'input')}. Fix the paths, or make the "
                "files:\n" + "\n".join(map(repr, missing[:_MAX_LISTED]))
            )
        stamp_inputs(name, inputs)

    # Using

    def first_command(self) -> str | None:
        point = next(iter(self.points))
        if not (found := command_of(self._function, point)):
            return None
        options = with_values(self._options, filled(self._options, point), point)
        return found[0].fill(found[1], options.cores).line

    def store(self, client: Client) -> Tasks:
        calls = client.calls(self.config, self._options)
        with client.leave_on_interrupt():
            try:
                calls = calls.with_options(self._given["after"])
                sweep = calls.parameter_sweep(self._function, self.points)
            except Exception:
                client.disconnect()  # Or every later job would wait for more tasks from here.
                raise
            calls.submitter.report()
            return tasks_of(sweep)


def _warn_of_likely_mistakes(command: Command, argv: list[str], parameters: Parameters) -> None:
    """Warn of likely mistakes. None is refused, since each may be intended."""
    if flag := min(_UNMISTAKABLY_OURS.intersection(argv), default=None):
        say(f"{flag} comes after --, so it goes to the program. Ours go before the --.")
    if not (names := parameters.names):
        fields = (m["field"] for m in pattern_for((), True).finditer(spec_of(command).text))
        if field := next((each for each in fields if each not in (None, CORES)), None):
            say(f"There is no --params or --grid, so {{{field}}} stays as it is.")
    elif not any(map(parameters.is_used, names)):
        say(f"The command uses no parameter. To pass one, write {{{names[0]}}}.")
