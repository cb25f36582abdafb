import click

from hpcdispatch.cli import flags
from hpcdispatch.client import control
from hpcdispatch.client.client import open_client
from hpcdispatch.client.views.console import say


@click.command("pause")
@flags.run_argument
def command(run_dir: str) -> None:
    """Let running tasks save, and release the jobs. `resume` continues the run.

    Tasks are warned as at the walltime, and have as long to save or to finish. One that does
    neither starts again on `resume`.
    """
    with open_client(location := flags.located(run_dir)) as client:
        is_paused = control.pause(client)
    if is_paused:
        say(
            f"The run is paused, and has no jobs. To continue, run `hpcdispatch resume {location}`."
        )
    else:
        say("The run has ended or stopped, so there is nothing to pause.")
