from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Mapping
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.tables import table
from hpcdispatch.client.outcomes import spread
from hpcdispatch.client.run import read_rows
from hpcdispatch.journal.directory import RunDirectory


@click.command("results")
@flags.run_argument
@flags.name_flag
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "jsonl"]),
    default="table",
    help="A table to read, or a JSON object on each line.",
)
@click.option("--all", "old", is_flag=True, help="Also the results of code that was replaced.")
def command(run_dir: str, name: str | None, form: str, old: bool) -> None:
    """Print a row for each task, in the order of submission, unfinished ones too.

    \b
    hpcdispatch results run --format jsonl > results.jsonl
    """
    rows = read_rows(RunDirectory(run_dir).check(), name, old=old)
    if form == "jsonl":
        sys.stdout.writelines(json.dumps(_plain(row)) + "\n" for row in rows)
        sys.stdout.flush()
        return
    columns = spread(rows)
    columns["seconds"] = [value and round(value, 3) for value in columns["seconds"]]
    columns["peak_memory"] = [
        value and f"{value / 2**20:,.0f}M" for value in columns["peak_memory"]
    ]
    click.echo(table(columns))


def _plain(value: Any, depth: int = 0) -> Any:
    """What JSON can hold. Anything else, and whatever contains itself, becomes its text."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if depth < 100:
        if isinstance(value, Mapping):
            return {str(key): _plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [_plain(item, depth + 1) for item in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return _plain(
                {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, depth + 1
            )
        for method in ("to_dict", "tolist"):
            if hasattr(type(value), method):
                return _plain(getattr(value, method)(), depth + 1)
    return str(value)
