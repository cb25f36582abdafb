import click

from hpcdispatch.cli import flags
from hpcdispatch.client import disk
from hpcdispatch.client.client import open_client
from hpcdispatch.client.views.console import say
from hpcdispatch.units import format_size


@click.command("clean")
@flags.run_argument
@click.option("--dry-run", is_flag=True, help="Say how much would be freed, and remove nothing.")
def command(run_dir: str, dry_run: bool) -> None:
    """Remove the files that no result needs, such as the checkpoints of finished tasks.

    Every result stays, and so do the files in a task's own folder and what unfinished tasks have
    saved. To remove results, see `forget`.
    """
    with open_client(flags.located(run_dir)) as client:
        size, held_back = disk.clean(client, dry_run=dry_run)
    if size:
        say(f"{format_size(size)} {'would be' if dry_run else 'is'} freed.")
    if held_back or not size:
        say(held_back or "There is nothing to remove.")
