import sys
from pathlib import Path

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.formats import WRITERS
from hpcdispatch.cli.output import output_file
from hpcdispatch.client.views.rows import Rows
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.summary import COUNTED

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
@flags.name_flag
@click.option("-o", "--output", metavar="FILE", default="-", help="Its suffix gives the format.")
@click.option("--format", "form", type=click.Choice(list(WRITERS)), help="By default a table.")
@click.option("--all", "old", is_flag=True, help="Also the results of code that was replaced.")
@click.option("--status", type=click.Choice(COUNTED), help="Only the rows with this status.")
def command(
    run_dir: str, name: str | None, output: str, form: str | None, old: bool, status: str | None
) -> None:
    """Print a row for each task, in the order of submission, unfinished ones too.

    \b
    hpcdispatch results run -o results.csv
    """
    form = form or ("table" if output == "-" else _BY_SUFFIX.get(Path(output).suffix.lower()))
    if not form:
        raise UsageError(
            f"The name {output} shows no format. End it with one of {', '.join(_BY_SUFFIX)}, or "
            f"add --format."
        )
    if form == "parquet" and output == "-" and sys.stdout.isatty():
        raise UsageError("Parquet is not for a terminal. Add -o results.parquet.")
    rows = Rows(RunDirectory(run_dir).check(), name, old=old, status=status)
    with output_file(output) as file:
        WRITERS[form](rows, file)
