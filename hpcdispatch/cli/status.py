from __future__ import annotations

import json

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.tables import table
from hpcdispatch.client.status import read_status
from hpcdispatch.journal.directory import RunDirectory

_ENDED_JOBS_SHOWN = 10
_NEXT_STEPS = {
    "done": "hpcdispatch results {}",
    "failed": "hpcdispatch logs {} --failed",
    "stopped": "hpcdispatch resume {}",
    "cancelled": "hpcdispatch resume {}",
}


@click.command("status")
@flags.run_argument
@flags.name_flag
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
def command(run_dir: str, name: str | None, as_json: bool) -> None:
    """Show how a run stands.

    \b
    hpcdispatch status run
    """
    directory = RunDirectory(run_dir).check()
    status = read_status(directory, name)
    if as_json:
        click.echo(json.dumps(status, indent=2))
        return
    tasks, manager = dict(status["tasks"]), status["manager"]
    total = tasks.pop("total")
    counts = ", ".join(
        f"{count:,} {word}" for word, count in tasks.items() if count or word == "done"
    )
    click.echo(f"State:   {status['state']}")
    click.echo(f"Tasks:   {counts} (of {total:,})")
    click.echo(f"Manager: {'process {pid} on {host}'.format(**manager) if manager else 'none'}")
    ended = [job for job in status["jobs"] if job["state"] == "ended"]
    jobs = ended[-_ENDED_JOBS_SHOWN:] + [job for job in status["jobs"] if job["state"] != "ended"]
    if jobs:
        columns = {"job": "id", "state": "state", "reason": "reason"}
        click.echo(
            "\n" + table({title: [job[key] for job in jobs] for title, key in columns.items()})
        )
    if len(ended) > _ENDED_JOBS_SHOWN:
        click.echo(f"and {len(ended) - _ENDED_JOBS_SHOWN:,} that ended earlier")
    for remark in filter(None, [status["reason"], *status["damage"]]):
        click.echo(f"\n{remark}")
    if step := _NEXT_STEPS.get(status["state"]):
        click.echo(f"\nNext: {step.format(directory)}")
