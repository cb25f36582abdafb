import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.output import output_file
from hpcdispatch.client.location import Location
from hpcdispatch.client.views.console import say
from hpcdispatch.client.views.provenance import describe_code
from hpcdispatch.client.views.report import render_report
from hpcdispatch.journal.directory import RunDirectory


@click.command("report")
@flags.run_argument
@click.option("-o", "--output", metavar="FILE", default="report.html", show_default=True)
def command(run_dir: str, output: str) -> None:
    """Write one HTML file that shows the run's jobs, progress, resources and failures.

    \b
    hpcdispatch report run -o report.html
    """
    location = flags.located(run_dir).check()
    page = location.call(_render, location.directory)
    with output_file(output) as file:
        file.write(page.encode(errors="backslashreplace"))
    if output != "-":
        say(f"Open {output} in a browser.")


def _render(directory: RunDirectory) -> str:
    location = Location(directory)
    connection, status = location.connect(with_unaccepted=True), location.status()
    tasks, code = connection.state.table.named(None), describe_code(connection)
    return render_report(directory.path.name, connection.state, tasks, status, code)
