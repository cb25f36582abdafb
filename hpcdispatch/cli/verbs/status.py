import functools
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.status_text import Json, render
from hpcdispatch.client.views.terminal import open_console

_WATCH_PERIOD = 2


@click.command("status")
@flags.run_argument
@flags.selection_flags
@flags.failed_flag
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
@click.option("--watch", is_flag=True, help="Keep it up to date until the run ends.")
def command(run_dir: str, name: str | None, as_json: bool, watch: bool, **chosen: Any) -> None:
    """Show a run's progress, jobs and failures.

    \b
    hpcdispatch status run --watch
    hpcdispatch status run --status running
    """
    location, is_narrow = flags.located(run_dir).check(), any(chosen.values())
    read: Callable[[], Json] = functools.partial(location.status, name)
    if is_narrow:
        from hpcdispatch.client.run import status_of  # Only then, since it is slow to import.
        from hpcdispatch.client.selection import Selection

        read = functools.partial(status_of, location, Selection(name, **chosen))
    show = functools.partial(render, run=location, shows_all=is_narrow)
    if watch and not as_json and sys.stdout.isatty():
        _draw(map(show, _until_ended(read)))
        return
    shown = None
    for status in _until_ended(read) if watch else [read()]:
        if _gist(status) != shown:
            if as_json:
                click.echo(json.dumps(status, indent=None if watch else 2))
            else:
                click.echo(("\n" if shown else "") + show(status))
        shown = _gist(status)


def _until_ended(read: Callable[[], Json]) -> Iterator[Json]:
    while (status := read())["state"] == "running":
        yield status
        time.sleep(_WATCH_PERIOD)
    yield status


def _gist(status: Json) -> object:
    jobs = [(job["state"], job["reason"]) for job in status["jobs"]]
    return (
        status["state"],
        status["tasks"],
        jobs,
        [t["progress"] for t in status["running"] if t["progress"]],
    )


def _draw(views: Iterator[str]) -> None:
    """Each in the place of the last, which stays on the screen."""
    from rich.live import Live
    from rich.text import Text

    with Live(console=open_console(sys.stdout), auto_refresh=False) as live:
        for view in views:
            live.update(Text.from_ansi(view, overflow="fold"), refresh=True)
