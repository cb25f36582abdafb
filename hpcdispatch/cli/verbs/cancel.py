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
@click.option("--failed", is_flag=True, help="Short for --status failed: give those up.")
def command(
    run_dir: str,
    name: str | None,
    status: tuple[str, ...] | None,
    task: tuple[str, ...] | None,
    failed: bool,
) -> None:
    """Withdraw the unfinished tasks, running ones too, and jobs that have nothing left to do.

    Finished results are kept, and `resume` undoes it. A task that is chosen with --task or
    --status stays cancelled until it is chosen for `resume` too, or is submitted again.

    \b
    hpcdispatch cancel run
    hpcdispatch cancel run --task T=2.2,L=16
    hpcdispatch cancel run --failed
    """
    selection = Selection(name, [*(status or ()), "failed"] if failed else status, task)
    with open_client(flags.located(run_dir)) as client:
        count = control.cancel_and_leave(client, selection)
    undo = " To undo that, give `resume` the same --task." if task and count else ""
    say(f"{count_of(count, 'task')} cancelled.{undo}")
