from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.client import control
from hpcdispatch.client.client import open_client
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.views.console import say
from hpcdispatch.units import count_of


@click.command("cancel")
@flags.run_argument
@flags.selection_flags
@flags.failed_flag
def command(run_dir: str, **chosen: Any) -> None:
    """Cancel the unfinished tasks, running ones too, and the jobs that have nothing left to do.

    Finished results are kept, and `resume` undoes it. Tasks that you choose with --task, --status
    or --failed stay cancelled until you choose them for `resume` too, or submit them again.

    \b
    hpcdispatch cancel run
    hpcdispatch cancel run --task T=2.2,L=16
    hpcdispatch cancel run --failed
    """
    selection = Selection(**chosen)
    with open_client(flags.located(run_dir)) as client:
        count = control.cancel_and_leave(client, selection)
    undo = " To undo that, give `resume` the same --task." if chosen["task"] and count else ""
    say(f"{count_of(count, 'task')} cancelled.{undo}")
