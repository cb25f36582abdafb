from __future__ import annotations

from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.following import follow
from hpcdispatch.cli.work import Work, work_flags
from hpcdispatch.client.console import say
from hpcdispatch.client.session import Session
from hpcdispatch.units import count_of


@click.command("submit")
@work_flags
@flags.detach_flag
@click.option("--dry-run", is_flag=True, help="Print the job script, and submit nothing.")
def command(detach: bool, dry_run: bool, **given: Any) -> None:
    """Call a function for each point of a grid, and keep the results in the folder RUN.

    The same line again picks up where the run stands. A function may also be named as
    module:function.

    \b
    hpcdispatch submit run work.py:simulate --grid T=1.0:3.0:0.1 --grid L=16,32 --walltime 4h
    """
    work = Work(given)
    if dry_run:
        click.echo(work.asked.pool.script, nl=False)
        say(f"This is the script for {count_of(len(work.points), 'task')}. Nothing was submitted.")
        return
    work.scheduler._check_available()
    session = Session(work.directory.create())
    follow(session, work.store(session), detach=detach)
