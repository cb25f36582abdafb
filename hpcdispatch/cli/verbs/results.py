import sys
from pathlib import Path
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.formats import WRITERS
from hpcdispatch.cli.output import output_file
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.views.rows import Query, Rows
from hpcdispatch.errors import UsageError

_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".txt": "table",
}


@click.command("results")
@flags.run_argument
@flags.selection_flags
@flags.failed_flag
@click.option("--columns", metavar="A,B.C", multiple=True, help="Only these; with +A, also these.")
@click.option("--where", metavar="TEST", multiple=True, help="Such as 'loss<0.1 and L=16'.")
@click.option("--sort", metavar="A,-B", multiple=True, help="By these columns; - for descending.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Only the first N rows.")
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default="-",
    help="Its suffix gives the format.",
    shell_complete=flags.complete_file,
)
@click.option("--format", "form", type=click.Choice(list(WRITERS)), help="By default a table.")
@click.option("--all", "old", is_flag=True, help="Also the results of code that was replaced.")
def command(
    run_dir: str,
    name: str | None,
    status: tuple[str, ...] | None,
    task: tuple[str, ...] | None,
    failed: bool,
    output: str,
    form: str | None,
    old: bool,
    **query: Any,
) -> None:
    """Print a row for each task, in the order of submission, unfinished ones too.

    On request there are also the columns task, host, job, started, attempts, cpu_seconds, dir,
    code and progress.

    \b
    hpcdispatch results run -o results.csv
    hpcdispatch results run --columns T,fit.loss,host --sort fit.loss --limit 5
    """
    form = form or ("table" if output == "-" else _BY_SUFFIX.get(Path(output).suffix.lower()))
    if not form:
        raise UsageError(
            f"The name {output} shows no format. End it with one of {', '.join(_BY_SUFFIX)}, or "
            f"add --format."
        )
    if form == "parquet" and output == "-" and sys.stdout.isatty():
        raise UsageError("Parquet is not for a terminal. Add -o results.parquet.")
    selection = Selection(name, status, task, failed)
    rows = Rows(flags.located(run_dir).check(), selection, Query(**query), old=old)
    with output_file(output) as file:
        WRITERS[form](rows, file)
