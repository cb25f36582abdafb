from __future__ import annotations

import click

from hpcdispatch.cli import flags
from hpcdispatch.client import control
from hpcdispatch.client.console import say
from hpcdispatch.client.run import open_session
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.units import count_of


@click.command("cancel")
@flags.run_argument
@flags.name_flag
def command(run_dir: str, name: str | None) -> None:
    """Withdraw the unfinished tasks, and the jobs if that leaves them nothing to do.

    Finished results are kept, and `resume` undoes it.

    \b
    hpcdispatch cancel run
    """
    session = open_session(RunDirectory(run_dir))
    try:
        say(f"{count_of(control.cancel(session, name), 'task')} cancelled.")
    finally:
        session.depart()
