import click

from hpcdispatch.cli import flags
from hpcdispatch.client import control
from hpcdispatch.client.client import open_client
from hpcdispatch.client.views.console import say
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.units import count_of


@click.command("cancel")
@flags.run_argument
@flags.name_flag
@click.option("--failed", is_flag=True, help="Give up the failed tasks instead, and no others.")
def command(run_dir: str, name: str | None, failed: bool) -> None:
    """Withdraw the unfinished tasks, and the jobs if that leaves them nothing to do.

    Finished results are kept, and `resume` undoes it. What --failed gives up runs only if it is
    submitted again.

    \b
    hpcdispatch cancel run
    hpcdispatch cancel run --failed
    """
    cancel = control.cancel_failed if failed else control.cancel
    with open_client(RunDirectory(run_dir)) as client:
        say(f"{count_of(cancel(client, name), 'task')} cancelled.")
