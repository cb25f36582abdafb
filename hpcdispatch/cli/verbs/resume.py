from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.summary import follow
from hpcdispatch.client import control
from hpcdispatch.client.client import open_client
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.status import read_status
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.directory import RunDirectory

_FIXED = ("name", "version", "on_code_change", "inputs", "outputs", "force", "ranks")


@click.command("resume", cls=flags.SectionedVerb)
@flags.run_argument
@flags.name_flag
@click.option("--failed", is_flag=True, help="Apply the task flags to the failed tasks only.")
@click.option("--scheduler", type=flags.SCHEDULERS, help="Move the run to another scheduler.")
@flags.option_flags(
    flags.JOB_OPTIONS, flags.TASK_OPTIONS, flags.RUN_OPTIONS, without=_FIXED, show_defaults=False
)
@flags.detach_flag
def command(
    run_dir: str, name: str | None, failed: bool, scheduler: str | None, detach: bool, **given: Any
) -> None:
    """Go on with a run, using the code as it was submitted.

    Failed tasks are retried, and a cancel is undone if nothing was submitted since. Options keep
    the values that the run has, unless given here.

    \b
    hpcdispatch resume run --walltime 8h
    """
    with open_client(directory := RunDirectory(run_dir)) as client:
        tasks = control.resume(
            client,
            name,
            scheduler=scheduler,
            job_options=flags.given(given, flags.JOB_OPTIONS),
            settings=flags.given(given, flags.RUN_OPTIONS),
            task_options=flags.given(given, flags.TASK_OPTIONS),
            failed_only=failed,
        )
        if tasks:
            follow(client, tasks, detach=detach)
        client.finish()
    if reason := read_status(directory, name)["reason"]:
        raise DispatchError(reason)
    say("Nothing is left to do.")
