"""What `submit` and `script` share: reading the work from their arguments, and storing it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.target import load_target
from hpcdispatch.client.calls import Calls
from hpcdispatch.client.console import say
from hpcdispatch.client.control import make_ask
from hpcdispatch.client.futures import Results
from hpcdispatch.client.leaving import leaving_on_interrupt
from hpcdispatch.client.session import Session
from hpcdispatch.client.submitter import Submitter, check_fit
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.state import Task
from hpcdispatch.schedulers import BY_NAME, default_scheduler
from hpcdispatch.settings import RunSettings, TaskOptions
from hpcdispatch.tasks.function import check_keywords, pickle_function
from hpcdispatch.tasks.grid import parse_grid, points


def work_flags(command: flags.F) -> flags.F:
    grid_help = "A parameter and its values: L=16,32 or T=1.0:3.0:0.1. A range includes its end."
    decorators: list[Callable[[flags.F], flags.F]] = [
        flags.run_argument,
        click.argument("target", metavar="FILE.py:FUNCTION"),
        click.option("--grid", multiple=True, metavar="NAME=VALUES", help=grid_help),
        flags.scheduler_flag,
        flags.option_flags(flags.JOB_OPTIONS, flags.TASK_OPTIONS, flags.RUN_OPTIONS),
    ]
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


class Work:
    """Making one checks all the input, and writes nothing."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.directory = RunDirectory(given["run_dir"])
        self.directory.check_usable()
        kind, choice = (
            (BY_NAME[given["scheduler"]], "") if given["scheduler"] else default_scheduler()
        )
        if choice:
            say(choice)
        self.scheduler = kind(**flags.given(given, flags.JOB_OPTIONS))
        self._options = TaskOptions(**flags.given(given, flags.TASK_OPTIONS))
        check_fit(self._options, self.scheduler)
        settings = RunSettings(**flags.given(given, flags.RUN_OPTIONS))
        grid = parse_grid(given["grid"])
        self.points = points(grid)
        self.asked = make_ask(self.directory, self.scheduler, settings, Path.cwd())
        self._function = load_target(given["target"])
        check_keywords(self._function, grid)
        pickle_function(self._function)

    def store(self, session: Session) -> list[Task]:
        submitter = Submitter(session, self.asked)
        with leaving_on_interrupt(session):
            calls = Calls(submitter, Results(session, latency=0), self._options)
            sweep = calls.parameter_sweep(self._function, self.points)
            submitter.report()
            return [session.state.tasks[key] for key in sweep._keys]
