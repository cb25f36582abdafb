"""HTML pages from the templates in html/, chiefly a run's report.

Tasks are summed into bins, so the report's size does not grow with them.
"""

import bisect
import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2

from hpcdispatch.journal.records import Job, JobState, Verdict
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task_table import Task
from hpcdispatch.resources import Demand
from hpcdispatch.units import count_of, format_duration, format_memory, format_rate


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hpcdispatch.client.views", "html"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=format_duration, rate=format_rate, count_of=count_of)
    return environment


def render_page(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


_TIME_BINS, _SIZE_BINS = 445, 60
_MAX_ROWS, _MAX_TASKS_DRAWN = 300, 100
_TIME_STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)

#: Positions along an axis, from 0 to 1, with their words.
Labels = list[tuple[float, str]]


class _Span(NamedTuple):
    """An attempt."""

    start: float
    end: float
    cores: int
    verdict: Verdict
    is_final: bool


@dataclass
class _JobRow:
    job: Job
    spans: list[_Span]

    def __post_init__(self) -> None:
        # A job that no manager saw start or end has only its tasks to go by.
        job, is_live = self.job, self.job.state is not JobState.ENDED
        starts = [*filter(None, [job.started_at]), *(span.start for span in self.spans)]
        ends = [job.ended_at or (time.time() if is_live else 0), *(s.end for s in self.spans)]
        self.ended = max(*ends, job.started_at or 0, job.queued_at or 0)
        self.started = min(starts, default=self.ended)
        self.queued = min(job.queued_at or self.started, self.started)
        self.cores = max(job.cores, 1)


class _Timeline:
    def __init__(self, rows: Sequence[_JobRow]) -> None:
        self.start = min((row.queued for row in rows), default=0.0)
        self.seconds = max(max((row.ended for row in rows), default=0) - self.start, 1e-3)

    def share(self, when: float) -> float:
        return min(max((when - self.start) / self.seconds, 0), 1)

    def ticks(self) -> Labels:
        longest = 86400 * math.ceil(self.seconds / 8 / 86400)
        step = next((step for step in _TIME_STEPS if self.seconds / step <= 8), longest)
        times = range(0, int(self.seconds) + 1, step)
        return [(at / self.seconds, format_duration(at)) for at in times]

    def busy(self, row: _JobRow) -> list[float]:
        """The share of its cores that ran tasks, in each bin."""
        changes = [0.0] * (_TIME_BINS + 2)
        for span in row.spans:
            for when, cores in ((span.start, span.cores), (span.end, -span.cores)):
                place, part = divmod(self.share(when) * _TIME_BINS, 1)
                changes[int(place)] += cores * (1 - part)
                changes[int(place) + 1] += cores * part
        return [cores / row.cores for cores in itertools.accumulate(changes[:_TIME_BINS])]

    def progress(self, spans: Iterable[_Span], total: int) -> list[float]:
        ends = sorted(span.end for span in spans)
        edges = (self.start + self.seconds * (n + 1) / _TIME_BINS for n in range(_TIME_BINS))
        return [bisect.bisect(ends, edge) / max(total, 1) for edge in edges]

    def draw(self, row: _JobRow) -> dict[str, Any]:
        failed = (s.end for s in row.spans if s.is_final and s.verdict is not Verdict.DONE)
        few = row.spans if len(row.spans) <= _MAX_TASKS_DRAWN else []
        words = f"{count_of(len(row.spans), 'task')} in {format_duration(row.ended - row.started)}"
        return {
            "id": row.job.number,
            "words": f"{words}; {row.job.reason or row.job.state.value}",
            **{edge: self.share(getattr(row, edge)) for edge in ("queued", "started", "ended")},
            "busy": self.busy(row),
            "task_ends": [self.share(span.end) for span in few],
            "failures": sorted({round(self.share(end) * 300) / 300 for end in failed}),
        }


def render_report(
    title: str, state: RunState, tasks: Sequence[Task], status: Mapping[str, Any]
) -> str:
    spans: defaultdict[str, list[_Span]] = defaultdict(list)
    for job, span in _spans(state, tasks):
        spans[job].append(span)
    rows = [_JobRow(job, spans[job.name]) for job in state.jobs.values() if job.id]
    rows = [row for row in rows if row.ended]
    timeline, counts = _Timeline(rows), status["tasks"]
    longest = sorted(rows, key=lambda row: row.started - row.ended)[:_MAX_ROWS]
    final = [span for row in rows for span in row.spans if span.is_final]
    outcomes = [task.outcome for task in tasks if task.outcome]
    used = sum((span.end - span.start) * span.cores for row in rows for span in row.spans) / 3600
    held = sum((row.ended - row.started) * row.cores for row in rows) / 3600
    times, sizes = _asked_for(state, tasks)
    return render_page(
        "report.html",
        title=title,
        status=status,
        began=rows and time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(timeline.start)),
        figures={
            "tasks done": f"{counts['done']:,} of {counts['total']:,}",
            "failed": f"{counts['failed']:,}",
            "jobs": f"{len(rows):,}",
            "elapsed": format_duration(timeline.seconds if rows else 0),
            "core-hours used": _hours(used),
            "core-hours idle or cut off": _hours(max(0, held - used)),
        },
        rows=[timeline.draw(row) for row in sorted(longest, key=lambda row: row.queued)],
        jobs_left_out=len(rows) - len(longest),
        time_ticks=timeline.ticks(),
        settled=timeline.progress(final, counts["total"]),
        done=timeline.progress((s for s in final if s.verdict is Verdict.DONE), counts["total"]),
        durations=_histogram([o.seconds for o in outcomes if o.seconds], times, _seconds),
        memory=_histogram([o.peak_memory for o in outcomes if o.peak_memory], sizes, format_memory),
        outline=_outline,
    )


def _spans(state: RunState, tasks: Iterable[Task]) -> Iterator[tuple[str, _Span]]:
    for task in tasks:
        demand = Demand.of(state.submissions[task.submission].options)
        for job, attempt in (*task.past.history, (task.job, final := task.outcome)):
            if job and job in state.jobs and attempt and attempt.started:
                end, is_final = attempt.started + (attempt.seconds or 0), attempt is final
                asked = demand.cores * max(demand.ranks, 1)
                cores = state.jobs[job].cores if demand.whole_job else asked
                yield job, _Span(attempt.started, end, cores, attempt.verdict, is_final)


def _asked_for(state: RunState, tasks: Iterable[Task]) -> tuple[dict[str, float], dict[str, float]]:
    """The times and the bytes that a task was given, by the words for them."""
    times, sizes = {}, {}
    if state.config:
        jobs = [pool.size for pool in state.config.pools]
        times["Walltime"] = max(job.walltime or 0 for job in jobs)
        sizes["Memory for each core"] = max((job.memory or 0) / job.cores for job in jobs) * 2**20
    for id_ in sorted({task.submission for task in tasks}):
        options = state.submissions[id_].options
        for words, option in (("Expected time", "expected_time"), ("Time limit", "time_limit")):
            times[words] = max(times.get(words, 0), options.get(option, 0))
        sizes["Task memory"] = max(sizes.get("Task memory", 0), options.get("memory", 0) * 2**20)
    return times, sizes


def _histogram(
    values: list[float], asked: Mapping[str, float], show: Callable[[float], str]
) -> dict[str, Any] | None:
    """A histogram, on a logarithmic axis that includes what was asked for."""
    if not values:
        return None
    values.sort()
    marks = {words: value for words, value in asked.items() if value}
    low, high = min([values[0], *marks.values()]) / 1.5, max([values[-1], *marks.values()]) * 1.5
    edges = [low * (high / low) ** (n / _SIZE_BINS) for n in range(_SIZE_BINS + 1)]
    below = [bisect.bisect(values, edge) for edge in edges]
    counts = [b - a for a, b in itertools.pairwise(below)]
    return {
        # A lone outlier must stay visible beside a million others.
        "shares": [count and max(count / max(counts), 0.02) for count in counts],
        "tallest": max(counts),
        "median": show(values[len(values) // 2]),
        "most": show(values[-1]),
        "ticks": [(n / _SIZE_BINS, show(edges[n])) for n in range(0, _SIZE_BINS + 1, 10)],
        "marks": [(math.log(v / low, high / low), f"{k}: {show(v)}") for k, v in marks.items()],
    }


def _outline(shares: Iterable[float]) -> str:
    """An SVG path around bins that are 1 wide and up to 100 high."""
    heights = (min(round(100 * share), 100) for share in shares)
    steps = (f"V{height}h{len(list(run))}" for height, run in itertools.groupby(heights))
    return f"M0 0{''.join(steps)}V0z"


def _seconds(seconds: float) -> str:
    if seconds >= 1:
        return format_duration(seconds)
    return f"{float(f'{seconds * 1000:.2g}'):g}ms"


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{float(f'{hours:.3g}'):g}"
