import sys
import time
from concurrent import futures

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.summary import conclude
from hpcdispatch.client import control
from hpcdispatch.client.client import open_client
from hpcdispatch.client.location import time_limit
from hpcdispatch.client.resume import without_given_up
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import DispatchError
from hpcdispatch.options import checked, optional
from hpcdispatch.units import count_of, parse_interval

_INPUT_PERIOD = 2


@click.command("wait")
@flags.run_argument
@flags.selection_flags
@click.option("--timeout", metavar="TIME", help="Give up after so long, and exit with 124.")
def command(
    run_dir: str,
    name: str | None,
    status: tuple[str, ...] | None,
    task: tuple[str, ...] | None,
    timeout: str | None,
) -> None:
    """Wait for the tasks. Exit with 0 if all are done, and with 1 if any failed or the run stopped.

    It retries nothing, and Ctrl-C ends only the waiting.

    \b
    hpcdispatch wait run && hpcdispatch results run -o results.csv
    """
    seconds = checked("--timeout", optional(parse_interval), timeout)
    deadline = None if seconds is None else time.monotonic() + seconds
    selection = Selection(name, status, task)
    try:
        with (
            time_limit(seconds),
            open_client(location := flags.located(run_dir)) as client,
        ):
            while True:
                tasks = control.wait(client, selection, deadline and deadline - time.monotonic())
                if selection.is_narrow:
                    break
                if (now := location.status(name))["state"] == "stopped":
                    raise DispatchError(now["reason"])
                if now["state"] != "running":
                    wanted = without_given_up(client.state, tasks) or tasks
                    if given_up := len(tasks) - len(wanted):
                        say(f"Not counting {count_of(given_up, 'cancelled task')}.")
                    tasks = wanted
                    break
                if deadline and time.monotonic() > deadline:
                    raise futures.TimeoutError
                time.sleep(_INPUT_PERIOD)  # A map has yet to read all its input.
            conclude(
                client,
                tasks,
                retry="`cancel --failed` drops any that you have replaced, and `resume`",
            )
    except futures.TimeoutError:
        say(f"The tasks have not ended within {timeout}. The run goes on.")
        sys.exit(124)
