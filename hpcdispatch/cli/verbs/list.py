import json
import sys
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.output import ago
from hpcdispatch.cli.tables import fitted_table, plain_table
from hpcdispatch.client.views.listing import list_runs
from hpcdispatch.client.views.terminal import printable
from hpcdispatch.units import format_size


@click.command("list")
@click.argument("folder", default=".", shell_complete=flags.complete_folder)
@flags.remote_python_flag
@click.option("--json", "as_json", is_flag=True, help="Print the status of each as JSON.")
def command(folder: str, as_json: bool) -> None:
    """Show the runs in FOLDER, and up to three levels down. The most recently active come first."""
    runs = list_runs(folder, remote_python=flags.remote_python())
    if as_json:
        click.echo(json.dumps(runs, indent=2))
    elif runs:
        rows = list(map(_row, runs))
        columns = {name: [row.get(name) for row in rows] for name in max(rows, key=len)}
        columns = {name: cells for name, cells in columns.items() if any(cells)}
        click.echo(fitted_table(columns)[0] if sys.stdout.isatty() else plain_table(columns, 4096))
    else:
        click.echo(f"hpcdispatch: There is no run in {printable(folder)}.", err=True)
    for run in runs:
        if run["state"] == "unreadable" and not as_json:
            click.echo(f"hpcdispatch: {printable(run['reason'])}", err=True)


def _row(run: dict[str, Any]) -> dict[str, Any]:
    row = {"run": run["run"], "state": run["state"]}
    if tasks := run.get("tasks"):
        row |= {
            "done": f"{tasks['done']:,} of {tasks['total']:,}",
            "failed": tasks["failed"] or None,
            "cancelled": tasks["cancelled"] or None,
            "size": format_size(run["size"]),
            "last activity": run["last_activity"] and ago(run["last_activity"]),
        }
    return row
