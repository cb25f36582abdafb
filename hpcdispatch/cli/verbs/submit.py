from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.summary import follow
from hpcdispatch.cli.work_flags import WorkloadVerb, work_flags
from hpcdispatch.cli.workload import Workload
from hpcdispatch.client.client import Client
from hpcdispatch.client.views.console import say
from hpcdispatch.units import count_of


@click.command("submit", cls=WorkloadVerb)
@work_flags
@flags.detach_flag
@click.option("--dry-run", is_flag=True, help="Print the job script, and submit nothing.")
def command(detach: bool, dry_run: bool, **given: Any) -> None:
    """Run a function or a program for each set of parameters, and keep the results in RUN.

    The same line again reuses finished tasks, and runs the rest. A function may also be named as
    module:function.

    \b
    hpcdispatch submit run work.py:simulate --grid T=1.0:3.0:0.1 --grid L=16,32 --walltime 4h
    hpcdispatch submit run --params params.csv -- ./solver --input {file}
    hpcdispatch submit run --params params.csv --shell 'bwa mem ref {fq} | sort > {id}.sam'
    hpcdispatch submit run --files 'reads/{id}.fq' --stdout 'counts/{id}' -- wc -l reads/{id}.fq
    hpcdispatch submit run --commands commands.txt
    hpcdispatch submit run --batch-script job.sh
    hpcdispatch submit run --walltime 24h --resumable -- ./long-simulation
    """
    work = Workload(given)
    if dry_run:
        click.echo(work.config.pools[0].script, nl=False)
        say(f"This is the script for {count_of(len(work.points), 'task')}. Nothing was submitted.")
        if first := work.first_command():
            say(f"The first would run: {first}")
        return
    work.location.call(work.scheduler.check_available)
    client = Client(work.location)
    follow(client, work.store(client), detach=detach)
