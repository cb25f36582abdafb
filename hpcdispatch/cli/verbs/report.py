import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.output import output_file
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.provenance import describe_code
from hpcdispatch.client.views.report import render_report
from hpcdispatch.client.views.status import read_status
from hpcdispatch.journal.directory import RunDirectory


@click.command("report")
@flags.run_argument
@click.option("-o", "--output", metavar="FILE", default="report.html", show_default=True)
def command(run_dir: str, output: str) -> None:
    """Write one HTML file that shows the run's jobs, progress, resources and failures.

    \b
    hpcdispatch report run -o report.html
    """
    directory = RunDirectory(run_dir).check()
    connection, status = Connection(directory, with_unaccepted=True), read_status(directory, None)
    tasks = connection.state.table.named(None)
    code = describe_code(connection)
    page = render_report(directory.path.name, connection.state, tasks, status, code)
    with output_file(output) as file:
        file.write(page.encode(errors="backslashreplace"))
    if output != "-":
        say(f"Open {output} in a browser.")
