"""A run's status as text. In a terminal it is fitted to the window."""

import shutil
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from hpcdispatch.cli.output import ago
from hpcdispatch.cli.tables import Columns, fitted_table, plain_table
from hpcdispatch.client.location import Location
from hpcdispatch.client.views.terminal import printable, short_text
from hpcdispatch.journal.summary import COUNTED
from hpcdispatch.units import count_of, format_duration, format_hours, format_rate, format_size

_JOBS_SHOWN = {"ended": 5, "live": 30}
_NAMES_SHOWN, _RUNNING_SHOWN = 20, 5
_FAILURES_SHOWN, _ERROR_LINES = 5, 3
_BAR_WIDTH = 40
_INDENT = " " * len("Manager: ")
_COLOURS = {
    "done": "green",
    "failed": "red",
    "stopped": "red",
    "running": "cyan",
    "paused": "yellow",
}

Json = dict[str, Any]


def render(status: Json, run: Location, *, shows_all: bool = False) -> str:
    """With `shows_all` it lists every running task that the status has."""
    sections = [
        "\n".join(_overview(status)),
        _names(status["names"]),
        _running(status, None if shows_all else _RUNNING_SHOWN),
        _jobs(status["jobs"]),
        "\n".join(_failures(status)),
        *(_wrapped(printable(remark)) for remark in _remarks(status)),
        "\n".join(_advice(status["advice"])),
        _next_step(status, run),
    ]
    return "\n\n".join(filter(None, sections))


def _table(columns: Columns) -> str:
    return fitted_table(columns)[0] if sys.stdout.isatty() else plain_table(columns, max_cell=200)


def _wrapped(text: str, first: str = "", rest: str = "", max_lines: int | None = None) -> str:
    """Each of its lines after `first`. In a terminal a long one goes on after `rest`."""
    if not sys.stdout.isatty():
        return textwrap.indent(text, first)
    wrapper = textwrap.TextWrapper(
        shutil.get_terminal_size().columns,
        first,
        rest,
        break_on_hyphens=False,
        max_lines=max_lines,
        placeholder=" ...",
    )
    return "\n".join(map(wrapper.fill, text.splitlines()))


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
        left = status["time_left"] and f", about {_roughly(status['time_left'])} left"
        yield f"Rate:    {format_rate(status['rate'])}{left or ''}"
    if at := status["started"]["at"]:
        yield f"Started: {time.strftime('%Y-%m-%d %H:%M', time.localtime(at))}, {ago(at)}"
    if line := status["started"]["line"]:
        yield _wrapped(printable(line.replace("\n", " ")), _INDENT, _INDENT + "  ", max_lines=3)
    if any((hours := status["core_hours"]).values()):
        used, idle = format_hours(hours["used"]), format_hours(hours["idle"])
        yield f"Cores:   {used} core-hours used, {idle} idle"
    yield f"Size:    {format_size(status['size'])}"
    yield f"Manager: {'process {pid} on {host}'.format(**manager) if manager else 'none'}"


def _roughly(seconds: float) -> str:
    step = 3600 if seconds > 86400 else 60 if seconds > 600 else 1
    return format_duration(round(seconds / step) * step)


def _names(names: dict[str, Json]) -> str:
    if len(names) < 2:
        return ""
    unfinished_first = sorted(names, key=lambda name: names[name]["done"] == names[name]["total"])
    shown = list(filter({*unfinished_first[:_NAMES_SHOWN]}.__contains__, names))
    words = [word for word in COUNTED if word == "done" or any(names[n][word] for n in shown)]
    table = _table({"name": shown} | {word: [names[n][word] for n in shown] for word in words})
    others = len(names) - len(shown)
    return f"{table}\nand {count_of(others, 'other name')}" if others else table


def _running(status: Json, most: int | None) -> str:
    if not (shown := status["running"][:most]):
        return ""
    has_names = len(status["names"]) > 1
    columns = {
        "task": [each["task"][:10] for each in shown],
        "time": [(each["seconds"] and _roughly(each["seconds"])) or "0s" for each in shown],
        "parameters": [f"{t['name'] * has_names} {short_text(t['params'])}" for t in shown],
        "progress": [each["progress"] and short_text(each["progress"]) for each in shown],
    }
    table = _table({name: cells for name, cells in columns.items() if any(cells)})
    others = status["tasks"]["running"] - len(shown)
    return f"{table}\nand {others:,} that started later" if others > 0 else table


def _advice(advice: list[Json]) -> Iterator[str]:
    if advice:
        yield "Next time, these would fit:"
    for each in advice:
        flag = f"--{each['option'].replace('_', '-')} {each['value']}"
        whose = f" for {printable(each['name'])}" if each["name"] else ""
        yield _wrapped(f"{flag}{whose}: {each['reason']}", "  ", "    ")


def _bar(tasks: dict[str, int], total: int) -> str:
    bar, drawn, count = "", 0, 0
    for word, shade in (("done", "█"), ("failed", "▓"), ("running", "▒")):
        count += tasks[word]
        width = _BAR_WIDTH * count // total - drawn
        bar, drawn = bar + click.style(shade * width, _COLOURS[word]), drawn + width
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
    return "\n".join([_table(columns), *rest])


def _failures(status: Json) -> Iterator[str]:
    groups = status["failures"][:_FAILURES_SHOWN]
    for group in groups:
        heading = f"{count_of(group['count'], 'failure')} of {printable(group['name'])}"
        yield f"{click.style(heading, 'red')}, such as task {group['task'][:10]}:"
        lines = printable(group["error"]).splitlines()
        first, *rest = [line for line in lines if line.strip(" ^~")] or [""]
        yield from (
            _wrapped(line[:300], "  ", "    ") for line in [first, *rest[1 - _ERROR_LINES :]]
        )
    if (others := status["tasks"]["failed"] - sum(group["count"] for group in groups)) > 0:
        yield f"and {others:,} with other errors"


def _next_step(status: Json, run: Location) -> str:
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
    is_long = (
        sys.stdout.isatty()
        and 20 * len(steps) + sum(map(len, steps)) > shutil.get_terminal_size().columns
    )
    advice = "Next: " + (",\nthen  " if is_long else ", then ").join(map(_command, steps))
    if status["state"] == "failed":
        advice += f"\nIf fixed tasks have taken their place: {_command(f'cancel {run} --failed')}"
    return advice


def _command(words: str) -> str:
    return click.style(f"hpcdispatch {words}", bold=True)
