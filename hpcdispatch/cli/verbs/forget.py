import sys
from collections import Counter
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.client import disk
from hpcdispatch.client.client import open_client
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.terminal import printable
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import OPEN, Tasks
from hpcdispatch.units import count_of, format_size


@click.command("forget")
@flags.run_argument
@flags.selection_flags
@flags.failed_flag
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def command(run_dir: str, yes: bool, **chosen: Any) -> None:
    """Remove chosen tasks with their values. They run again if you submit them again.

    Their replaced results go too. Files that they made outside the run directory stay.

    \b
    hpcdispatch forget run --name first_try
    hpcdispatch forget run --status replaced
    """

    def confirm(tasks: Tasks, size: int) -> None:
        files = f", and {format_size(size)} of files" if size else ""
        say(f"This deletes {count_of(len(tasks), 'task')} permanently{files}:")
        click.echo(printable(_by_name(client.state, tasks)), err=True)
        if not (yes or _agrees()):
            raise UsageError("Nothing was deleted. To delete without being asked, add --yes.")

    with open_client(flags.located(run_dir)) as client:
        tasks, (size, held_back) = disk.forget(client, Selection(**chosen), confirm)
    freed = f", and {format_size(size)} freed" if size else ""
    say(f"{count_of(len(tasks), 'task')} forgotten{freed}. {held_back or ''}".strip())


def _agrees() -> bool:
    click.echo("Delete them? [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline()
    click.echo(err=True, nl=not sys.stdin.isatty() or not answer)
    return answer.strip().lower() in ("y", "yes")


def _by_name(state: RunState, tasks: Tasks) -> str:
    counts: dict[str, Counter[str]] = {}
    for group in tasks.groups():
        name, status = state.submissions[group[0].submission].name, group[0].status
        counts.setdefault(name, Counter())["unfinished" if status is OPEN else status.value] += len(
            group
        )
    return "\n".join(
        f"  {name}: {', '.join(f'{count:,} {word}' for word, count in each.items())}"
        for name, each in counts.items()
    )
