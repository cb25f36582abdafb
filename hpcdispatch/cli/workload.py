"""What `submit` and `script` share: reading the work from their arguments, and storing it."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import click
from msgspec.structs import replace

from hpcdispatch.cli import flags, work_checks
from hpcdispatch.cli.batch_script import read_script
from hpcdispatch.cli.parameters import Parameters
from hpcdispatch.cli.target import load_target
from hpcdispatch.cli.work_flags import check_one_way, command_keywords
from hpcdispatch.client.client import Client
from hpcdispatch.client.futures import tasks_of
from hpcdispatch.client.location import check_own_file
from hpcdispatch.client.moves import Move
from hpcdispatch.client.profiles import profile_at
from hpcdispatch.client.run_config import make_config, update_config
from hpcdispatch.client.submit.checks import check_calls, check_programs
from hpcdispatch.client.submit.row_options import (
    filled,
    for_parameters,
    texts_of,
    with_values,
)
from hpcdispatch.client.submit.run_files import RunFiles
from hpcdispatch.client.submit.stages import check_stages
from hpcdispatch.client.submit.task_files import inputs_of, outputs_of
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.records import RunConfig, Submission
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Tasks
from hpcdispatch.journal.task_table import check_name
from hpcdispatch.options import changed, stored
from hpcdispatch.schedulers import scheduler_of
from hpcdispatch.settings import RunSettings
from hpcdispatch.tasks.command import Command, command_of, spec_of
from hpcdispatch.tasks.function import AnyCallable, function_name, pickle_function
from hpcdispatch.tasks.grid import Points
from hpcdispatch.tasks.params.files import read_commands
from hpcdispatch.tasks.params.patterns import FilePattern
from hpcdispatch.units import count_of

#: Settings that a later stage does not take from the run, since they are about its own tasks.
_OF_ONE_LINE = ("on_code_change", "max_retries")


class Workload:
    """The tasks that a command line names. Making one checks all the input, and writes nothing."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        check_one_way(given)
        for flag in ("params", "commands"):
            check_own_file(f"--{flag}", given[flag])
        self._given, self._job_flags = given, flags.given(given, flags.JOB_OPTIONS)
        self.location = location = flags.located(given["run_dir"], given["profile"])
        location.call(location.directory.check_usable)
        self._site, self._is_new = location.site(), not location.call(location.directory.exists)
        reads_run = any(given[name] for name in ("after", "files", "inputs"))
        self._state = location.connect().state if reads_run and not self._is_new else RunState()
        self._files = RunFiles(self._site, self._state)
        self._profile = profile_at(location, given["profile"], given["scheduler"])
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
        location, run = self.location, self.location.directory.path
        self._site.check_not_left_behind(self._given["batch_script"])
        read = location.call(read_script, self._given, self._profile, run)
        self.scheduler, self._options, self._function, self.points = read
        self.config = make_config(location, [self.scheduler], self._settings(), is_used=False)

    def _read_work(self) -> None:
        given = self._given
        self._options = self._profile.task_options(flags.given(given, flags.TASK_OPTIONS))
        lines = read_commands(given["commands"]) if given["commands"] else []
        first = given["argv"] or given["shell"] or "".join(lines[:1])
        command = Command(first, **command_keywords(self._site, given)) if first else None
        parameters = self._read_parameters(command)
        self._choose_jobs()
        self._function = command or self._load_function()
        work_checks.check_header(parameters, self._function)
        parameters.warn_of_misspellings()
        if command and not lines:
            work_checks.warn_of_likely_mistakes(
                self._site, spec_of(command), given["argv"], parameters
            )
        if command and not parameters.names:
            name = "commands" if lines else spec_of(command).name
            self._options = changed(self._options, name=self._options.name or name)
            self._function, words = spec_of(command).as_argument(self._site.cwd)
            commands: list[object] = [*lines] or [words]
            self.points = Points([{"command": each} for each in commands])

    def _read_parameters(self, command: Command | None) -> Parameters:
        given, options, files = self._given, self._options, self._files
        spec = spec_of(command) if command else None
        for pattern in given["files"]:
            files.check_declared(FilePattern(pattern, self._site).glob, spec)
        texts = [*texts_of(options), *(spec.texts if spec else ())]
        parameters = Parameters(
            given, texts, files, partial(outputs_of, self._site, command, options)
        )
        self.points = parameters.points
        for each in (
            inputs_of(self._site, options, next(iter(self.points))) if self._state.table else ()
        ):
            if each.pattern:
                files.check_declared(each.pattern, spec)
        if parameters.inputs:
            self._options = changed(options, inputs=[*options.inputs, *parameters.inputs])
        return parameters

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
        names_jobs = self._job_flags or given["profile"] or not is_same_kind
        if last and not names_jobs and (earlier := self._earlier_stage()):
            client = earlier.origin_client
            if not any(self._state.has_setup_of(client, pool) for pool in last.pools):
                last = replace(last, pools=self._state.pools_of(client))
            self.config = self._config_of_run(last)
            self.scheduler = scheduler_of(self.config.pools[0])
            say(f"No job options: using the jobs of {earlier.name}, with their setup and env.")
        else:
            self.scheduler = self.location.call(self._profile.scheduler, self._job_flags)
            self.config = make_config(
                self.location, [self.scheduler], self._settings(), is_used=False
            )

    def _earlier_stage(self) -> Submission | None:
        """The one that makes its first input, or else the first that it comes `--after`."""
        with suppress(UsageError):
            inputs = inputs_of(self._site, self._options, next(iter(self.points)))
            for path in self._files.resolve(inputs, lambda path: False):
                for maker in self._files.makers(path):
                    return self._state.submissions.get(maker.submission)
        newest_first = reversed(self._state.submissions.values())
        return next((each for each in newest_first if each.name in self._given["after"][:1]), None)

    def _config_of_run(self, last: RunConfig) -> RunConfig:
        shared = {k: v for k, v in last.settings.items() if k not in _OF_ONE_LINE}
        own = {k: v for k, v in stored(self._settings()).items() if k in _OF_ONE_LINE}
        own |= flags.given(self._given, flags.RUN_OPTIONS)
        move = Move(self.location, last.pools)
        return update_config(self.location, replace(last, settings=shared), move, None, {}, own)

    # Checking

    def _check(self) -> None:
        given, pools = self._given, self.config.pools
        if given["signal"] and not self._options.resumable:
            raise UsageError("Only a resumable command is sent its --signal. Add --resumable.")
        function, options = for_parameters(self._function, self._options, self.points)
        name = options.name or function_name(function)
        check_stages(name, given["after"])
        for stage in given["after"]:
            check_name(stage, {each.name for each in self._state.submissions.values()})
        check_calls(function, self.points, options)
        if self._is_new:
            check_programs(self._site, function, self.points, options, pools)
        work_checks.check_formats(function, self.points)
        work_checks.check_sizes(name, options, self.points, pools)
        makes_folders = options.outputs or given["stdout"] or given["stderr"]
        if given["cwd"] and self._is_new and not makes_folders:
            work_checks.check_folders(self._site, function, self.points)
        if options.inputs or options.outputs or given["stdout"]:
            work_checks.check_files(name, function, options, self.points, self._files)
        pickle_function(function)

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
