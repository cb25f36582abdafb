from __future__ import annotations

import click

from hpcdispatch.cli import flags
from hpcdispatch.client import cancelling
from hpcdispatch.client.console import say
from hpcdispatch.client.session import open_session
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
    with open_session(RunDirectory(run_dir)) as session:
        say(f"{count_of(cancelling.cancel(session, name), 'task')} cancelled.")
