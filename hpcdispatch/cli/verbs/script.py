from typing import Any

import click

from hpcdispatch.cli.work_flags import WorkloadVerb, work_flags
from hpcdispatch.cli.workload import Workload
from hpcdispatch.client.client import Client
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.task import Status
from hpcdispatch.schedulers.batch import BatchScheduler
from hpcdispatch.units import count_of


@click.command("script", cls=WorkloadVerb)
@work_flags
def command(**given: Any) -> None:
    """Store the tasks as `submit` would, start nothing, and print a job script.

    Submit the script by hand. It needs no process on the login node, and queues its own successors
    until the work is done. If you edit it first, every later job is the edited text.

    \b
    hpcdispatch script run work.py:simulate --grid i=0:999:1 --scheduler slurm > job.sh
    """
    work = Workload({**given, "manager": given["manager"] or "job"})
    if not isinstance(work.scheduler, BatchScheduler):
        raise UsageError(
            "A script is for a batch system. Add --scheduler slurm or --scheduler pbs."
        )
    client = Client(work.location, progress=False, starts_managers=False)
    work.store(client)
    waiting, own = client.state.table.totals[Status.OPEN], len(client.watcher.awaited)
    client.watcher.forget()
    client.disconnect()
    click.echo(work.config.pools[0].script, nl=False)
    submit = work.scheduler.submit_command
    there = f" on {remote.host}" if (remote := work.location.directory.remote) else ""
    say(
        f"{count_of(waiting, 'task')} to run. Save this script, and give it to {submit}{there}. "
        f"Put any flags for {submit} into its header, or they will hold for the first job only."
    )
    if waiting > own:
        say(
            f"{waiting - own:,} of those were stored earlier. To run only the new ones, run "
            f"`hpcdispatch cancel {work.location}`, and then this line again."
        )
