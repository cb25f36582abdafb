from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.summary import follow
from hpcdispatch.client.client import open_client
from hpcdispatch.client.resume import resume
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import DispatchError
from hpcdispatch.settings import FIXED_ON_RESUME
from hpcdispatch.units import count_of


@click.command("resume", cls=flags.SectionedVerb)
@flags.run_argument
@flags.selection_flags
@click.option("--force", is_flag=True, help="Start the chosen tasks over, finished or not.")
@click.option("--failed", is_flag=True, help="Apply the task flags to the failed tasks only.")
@click.option("--scheduler", type=flags.SCHEDULERS, help="Move the run to another scheduler.")
@flags.option_flags(
    flags.JOB_OPTIONS,
    flags.TASK_OPTIONS,
    flags.RUN_OPTIONS,
    without=FIXED_ON_RESUME,
    show_defaults=False,
)
@flags.detach_flag
def command(
    run_dir: str,
    name: str | None,
    status: tuple[str, ...] | None,
    task: tuple[str, ...] | None,
    force: bool,
    failed: bool,
    scheduler: str | None,
    detach: bool,
    **given: Any,
) -> None:
    """Continue a run, using the code as it was submitted.

    Failed tasks are retried, and a cancel is undone if nothing was submitted since. Options keep
    the values that the run has, unless given here.

    \b
    hpcdispatch resume run --walltime 8h
    hpcdispatch resume run --task T=2.2,L=16 --force
    """
    with open_client(location := flags.located(run_dir)) as client:
        tasks = resume(
            client,
            selection := Selection(name, status, task),
            force=force,
            scheduler=scheduler,
            job_options=flags.given(given, flags.JOB_OPTIONS),
            settings=flags.given(given, flags.RUN_OPTIONS),
            task_options=flags.given(given, flags.TASK_OPTIONS),
            failed_only=failed,
        )
        if tasks:
            follow(client, tasks, detach=detach, is_whole=not selection.is_narrow)
        client.finish()
    if selection.is_narrow and not force:
        return say("None of those tasks is left to run. Add --force to redo finished ones.")
    if (now := location.status(name))["reason"]:
        raise DispatchError(now["reason"])
    if cancelled := now["tasks"]["cancelled"]:
        say(f"Skipping {count_of(cancelled, 'cancelled task')}. For those, add --status cancelled.")
    return say("Nothing is left to do.")
