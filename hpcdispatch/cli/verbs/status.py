import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from hpcdispatch.cli import flags
from hpcdispatch.cli.output import printable, table
from hpcdispatch.client.views.status import read_status
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.units import count_of, format_duration, format_rate

_JOBS_SHOWN = {"ended": 5, "live": 30}
_FAILURES_SHOWN, _ERROR_LINES = 5, 3
_BAR_WIDTH = 40
_WATCH_PERIOD = 2
_COLOURS = {"done": "green", "failed": "red", "stopped": "red", "running": "cyan"}

Json = dict[str, Any]


@click.command("status")
@flags.run_argument
@flags.name_flag
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
@click.option("--watch", is_flag=True, help="Keep it up to date until the run ends.")
def command(run_dir: str, name: str | None, as_json: bool, watch: bool) -> None:
    """Show how a run stands, and why.

    \b
    hpcdispatch status run --watch
    """
    directory, shown = RunDirectory(run_dir).check(), None
    redraws = watch and not as_json and sys.stdout.isatty()
    while True:
        status = read_status(directory, name)
        gist = status["state"], status["tasks"], [(j["state"], j["reason"]) for j in status["jobs"]]
        if redraws:
            click.clear()
        if as_json and gist != shown:
            click.echo(json.dumps(status, indent=None if watch else 2))
        elif redraws or gist != shown:
            click.echo(("\n" if shown and not redraws else "") + _render(status, directory))
        if not watch or status["state"] != "running":
            return
        shown = gist
        time.sleep(_WATCH_PERIOD)


def _render(status: Json, directory: RunDirectory) -> str:
    sections = [
        "\n".join(_overview(status)),
        _jobs(status["jobs"]),
        "\n".join(_failures(status)),
        *map(printable, _remarks(status)),
        _next_step(status, directory),
    ]
    return "\n\n".join(filter(None, sections))


def _remarks(status: Json) -> Iterator[str]:
    hosts = (
        "Host {host} is {state}, since {reason}".format(**host) for host in status["bad_hosts"]
    )
    yield "\n".join(line.partition("\n")[0][:300] for line in hosts)
    yield (reason := status["reason"] or "")
    yield from (message for message in status["stopped_names"].values() if message not in reason)
    yield from status["damage"]


def _overview(status: Json) -> Iterator[str]:
    tasks, manager = dict(status["tasks"]), status["manager"]
    total = tasks.pop("total")
    counts = (f"{count:,} {word}" for word, count in tasks.items() if count or word == "done")
    yield f"State:   {click.style(status['state'], _COLOURS.get(status['state']), bold=True)}"
    yield f"Tasks:   {', '.join(counts)} (of {total:,})"
    if total and sys.stdout.isatty():
        yield f"         {_bar(tasks, total)} {100 * (tasks['done'] + tasks['failed']) // total}%"
    if status["rate"]:
        left = format_duration(max(1, round(status["time_left"])))
        yield f"Rate:    {format_rate(status['rate'])}, about {left} left"
    yield f"Manager: {'process {pid} on {host}'.format(**manager) if manager else 'none'}"


def _bar(tasks: dict[str, int], total: int) -> str:
    bar, drawn, count = "", 0, 0
    for word in ("done", "failed", "running"):
        count += tasks[word]
        width = _BAR_WIDTH * count // total - drawn
        bar, drawn = bar + click.style("█" * width, _COLOURS[word]), drawn + width
    return bar + click.style("░" * (_BAR_WIDTH - drawn), dim=True)


def _jobs(jobs: list[Json]) -> str:
    ended = [job for job in jobs if job["state"] == "ended"]
    live = [job for job in jobs if job["state"] != "ended"]
    shown = ended[-_JOBS_SHOWN["ended"] :] + live[: _JOBS_SHOWN["live"]]
    if not shown:
        return ""
    columns = {
        "job": [job["id"] for job in shown],
        "state": [job["state"] for job in shown],
        "time": [job["seconds"] and format_duration(round(job["seconds"])) for job in shown],
        "reason": [job["reason"] for job in shown],
    }
    others = Counter(
        f"{job['state']} ({job['reason']})" if job["reason"] else job["state"]
        for job in live[_JOBS_SHOWN["live"] :]
    )
    others["ended earlier"] = len(ended[: -_JOBS_SHOWN["ended"]])
    rest = [printable(f"and {count:,} {words}") for words, count in others.items() if count]
    return "\n".join([table(columns, max_cell=200), *rest])


def _failures(status: Json) -> Iterator[str]:
    groups = status["failures"][:_FAILURES_SHOWN]
    for group in groups:
        heading = f"{count_of(group['count'], 'failure')} of {printable(group['name'])}"
        yield f"{click.style(heading, 'red')}, such as task {group['task'][:10]}:"
        lines = printable(group["error"]).splitlines()
        first, *rest = [line for line in lines if line.strip(" ^~")] or [""]
        yield from (f"  {line[:300]}" for line in [first, *rest[1 - _ERROR_LINES :]])
    if (others := status["tasks"]["failed"] - sum(group["count"] for group in groups)) > 0:
        yield f"and {others:,} with other errors"


def _next_step(status: Json, run: RunDirectory) -> str:
    match status["state"]:
        case "done":
            steps = [f"results {run}"]
        case "failed":
            steps = [f"logs {run} --failed", f"resume {run}"]
        case "running" if status["failures"]:
            steps = [f"logs {run} --failed"]
        case "running":
            steps = [f"logs {run} --follow"]
        case "stopped" if not status["jobs"] and "by hand" in status["reason"]:
            resume = _command(f"resume {run}")
            return f"Next: submit the script or wait for its job; or else {resume}"
        case _:
            steps = [f"resume {run}"]
    advice = f"Next: {', then '.join(map(_command, steps))}"
    if status["state"] == "failed":
        advice += f"\nIf fixed tasks have taken their place: {_command(f'cancel {run} --failed')}"
    return advice


def _command(words: str) -> str:
    return click.style(f"hpcdispatch {words}", bold=True)
