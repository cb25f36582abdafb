"""What `submit` and `script` share: reading the work from their arguments, and storing it."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.target import load_target
from hpcdispatch.client.client import Client
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.futures import tasks_of
from hpcdispatch.client.profiles import Profile
from hpcdispatch.client.run_config import make_config
from hpcdispatch.client.submit.checks import check_calls, check_fit, check_programs
from hpcdispatch.client.submit.task_files import fill_paths, stamp_inputs
from hpcdispatch.client.submit.task_order import makers_of
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.task import DONE, Tasks
from hpcdispatch.options import changed
from hpcdispatch.tasks.command import Command, CommandSpec, command_of, spec_of
from hpcdispatch.tasks.function import AnyCallable, function_name, pickle_function
from hpcdispatch.tasks.grid import Point, Points, cross
from hpcdispatch.tasks.params.files import read_commands, read_parameters
from hpcdispatch.tasks.shell.placeholders import names_in
from hpcdispatch.units import count_of

_WAYS = "FILE.py:FUNCTION, `-- PROGRAM ARGUMENTS`, `--shell LINE` or `--commands FILE`"
_MAX_LISTED = 20
_UNMISTAKABLY_OURS = {"--scheduler", "--walltime", "--max-jobs", "--grid", "--dry-run", "--detach"}


class WorkloadVerb(flags.SectionedVerb):
    """Keeps the words after `--` apart from a function's name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.params["argv"] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["RUN [OPTIONS] [FILE.py:FUNCTION | -- PROGRAM ARGUMENTS...]"]


def work_flags(command: flags.F) -> flags.F:
    grid_help = "A parameter and its values: L=16,32 or T=1.0:3.0:0.1. A range includes its end."
    params_help = "A row for each task: CSV, TSV, JSON or JSON Lines, or - for standard input."
    decorators: list[Callable[[flags.F], flags.F]] = [
        flags.run_argument,
        click.argument("target", nargs=-1),
        click.option("--shell", metavar="LINE", help="A line for bash, with {name} placeholders."),
        click.option("--commands", metavar="FILE", help="A command on each line, or -."),
        click.option("--grid", multiple=True, metavar="NAME=VALUES", help=grid_help),
        click.option("--params", metavar="FILE", help=params_help),
        flags.profile_flag,
        flags.scheduler_flag,
        flags.option_flags(flags.JOB_OPTIONS, flags.TASK_OPTIONS, flags.RUN_OPTIONS),
    ]
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


class Workload:
    """The tasks that a command line names. Making one checks all the input, and writes nothing."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        _check_one_way(given)
        self.directory = RunDirectory(given["run_dir"])
        self.directory.check_usable()
        profile = Profile(given["profile"], given["scheduler"])
        self.scheduler = profile.scheduler(flags.given(given, flags.JOB_OPTIONS))
        self._options = profile.task_options(flags.given(given, flags.TASK_OPTIONS))
        if given["signal"] and not self._options.resumable:
            raise UsageError("Only a resumable command is sent its --signal. Add --resumable.")
        settings = profile.settings(flags.given(given, flags.RUN_OPTIONS))
        rows: list[Point] = [{}]
        verbatim = not given["target"]
        if given["params"] is not None:
            rows = read_parameters(given["params"], verbatim=verbatim, tell=say)
        self.points = cross(rows, given["grid"], verbatim=verbatim)
        self.config = make_config(self.directory, [self.scheduler], settings)
        self._function = self._find_function(given)
        check_calls(self._function, self.points, self._options)
        if not self.directory.exists():
            check_programs(self._function, self.points, self._options, self.config.pools)
        name = self._options.name or function_name(self._function)
        check_fit(name, self._options, self.config.pools)
        if self._options.inputs or self._options.outputs:
            self._check_files(name)
        pickle_function(self._function)

    def _check_files(self, name: str) -> None:
        inputs: list[str] = []
        outputs: set[str] = set()
        for point in self.points:
            inputs += (p for p in fill_paths(self._options.inputs, point) if p not in outputs)
            outputs.update(fill_paths(self._options.outputs, point))
        absent = {path for path in inputs if not Path(path).exists()}
        missing = [path for path in dict.fromkeys(inputs) if path in absent]
        if missing and self.directory.exists():
            state = Connection(self.directory).state
            missing = [p for p in missing if all(t.status is DONE for t in makers_of(state, p))]
        if missing:
            raise UsageError(
                f"{name} lacks {count_of(len(missing), 'input')}. Fix the paths, or make the "
                "files:\n" + "\n".join(map(repr, missing[:_MAX_LISTED]))
            )
        stamp_inputs(name, (path for path in dict.fromkeys(inputs) if path not in absent))

    def first_command(self) -> str | None:
        found = self.points and command_of(self._function, next(iter(self.points)))
        return found[0].shown(found[0].values(found[1])) if found else None

    def _find_function(self, given: Mapping[str, Any]) -> AnyCallable:
        if given["target"]:
            # A module that parses its command line must not get ours, here or in a task.
            click.get_current_context().call_on_close(partial(setattr, sys, "argv", sys.argv))
            sys.argv = [given["target"][0].rpartition(":")[0]]
            return load_target(given["target"][0])
        if given["commands"]:
            commands = list(map(Command, read_commands(given["commands"])))
            return self._as_they_are(commands, "commands")
        command = Command(given["argv"] or given["shell"])
        _warn_of_likely_mistakes(spec_of(command), given["argv"], next(iter(self.points), {}))
        is_plain = len(self.points) == 1 and list(self.points) == [{}]
        return self._as_they_are([command], spec_of(command).name) if is_plain else command

    def _as_they_are(self, commands: list[Command], name: str) -> AnyCallable:
        self._options = changed(self._options, name=self._options.name or name)
        self.points = Points([{"command": spec_of(command).cmd} for command in commands])
        return spec_of(commands[0]).as_argument()[0]

    def store(self, client: Client) -> Tasks:
        calls = client.calls(self.config, self._options)
        with client.leave_on_interrupt():
            try:
                sweep = calls.parameter_sweep(self._function, self.points)
            except Exception:
                client.disconnect()  # Or every later job would wait for more tasks from here.
                raise
            calls.submitter.report()
            return tasks_of(sweep)


def _warn_of_likely_mistakes(
    command: CommandSpec, argv: list[str], point: Mapping[str, Any]
) -> None:
    """Warn of likely mistakes. None is refused, since each may be intended."""
    if flag := min(_UNMISTAKABLY_OURS.intersection(argv), default=None):
        say(f"{flag} comes after --, so it goes to the program. Ours go before the --.")
    if not point and (names := names_in(command.shown({}))):
        say(f"There is no --params or --grid, so {{{names[0]}}} stays as it is.")
    if point and not command.names:
        say(f"The command uses no parameter. To pass one, write {{{next(iter(point))}}}.")


def _check_one_way(given: Mapping[str, Any]) -> None:
    if len(given["target"]) > 1 and not given["shell"]:
        raise UsageError(
            f"{' '.join(given['target'])!r} is more than one word. Name the work as {_WAYS}."
        )
    if given["target"] and given["shell"]:
        raise UsageError("--shell takes its whole line as one word. Put the line in 'quotes'.")
    if sum(bool(given[way]) for way in ("target", "argv", "shell", "commands")) != 1:
        raise UsageError(f"Name the work in exactly one way: {_WAYS}.")
    if given["commands"] and (given["params"] or given["grid"]):
        raise UsageError("--commands takes no parameters. Use --shell with --params or --grid.")
