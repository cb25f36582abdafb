"""A run's report. Tasks are summed into bins, so its size does not grow with them."""

import bisect
import itertools
import math
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hpcdispatch.client.views.templates import format_date, render_page
from hpcdispatch.journal.records import Job, JobState, Outcome, SubmissionId, Verdict
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Tasks
from hpcdispatch.units import count_of, format_duration, format_hours, format_memory

_DONE = Verdict.DONE
_TIME_BINS, _SIZE_BINS = 445, 60
_MAX_ROWS, _MAX_TASKS_DRAWN = 300, 100
_TIME_STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)

#: Positions along an axis, from 0 to 1, with their words.
Labels = list[tuple[float, str]]


class _Attempts:
    """Those of one job, in arrays, since they may be millions."""

    def __init__(self) -> None:
        self.starts, self.ends, self.cores = array("d"), array("d"), array("I")
        #: The ends of those that settled their tasks.
        self.done, self.failed = array("d"), array("d")

    def __iter__(self) -> Iterator[tuple[float, float, int]]:
        return zip(self.starts, self.ends, self.cores, strict=True)


class _Usage:
    """What the tasks' attempts took, gathered in one pass."""

    def __init__(self, state: RunState, tasks: Tasks) -> None:
        self.by_job: defaultdict[str, _Attempts] = defaultdict(_Attempts)
        self.seconds, self.peak_memory = array("d"), array("d")
        self._state = state
        for group in tasks.groups():
            id_ = group[0].submission
            for task in group if group[0].facts.has_history else ():
                for job, attempt in task.history:
                    self._add(job, [attempt], id_, is_final=False)
            for job, some in itertools.groupby(group.endings(), lambda ending: ending[1].job):
                self._add(job, outcomes := [outcome for outcome, _ in some], id_, is_final=True)
                self.seconds.extend([each.seconds for each in outcomes if each.seconds])
                self.peak_memory.extend([each.peak_memory for each in outcomes if each.peak_memory])

    def _add(self, job: str, outcomes: list[Outcome], id_: SubmissionId, *, is_final: bool) -> None:
        if job not in self._state.jobs:
            return
        attempts, cores = self.by_job[job], self._state.cores_of(id_, job)
        for outcome in outcomes:
            if outcome.started:
                attempts.starts.append(outcome.started)
                attempts.ends.append(end := outcome.started + (outcome.seconds or 0))
                attempts.cores.append(cores)
                if is_final:
                    (attempts.done if outcome.verdict is _DONE else attempts.failed).append(end)


@dataclass
class _JobRow:
    job: Job
    attempts: _Attempts

    def __post_init__(self) -> None:
        # A job that no manager saw start or end has only its tasks to go by.
        job, is_live = self.job, self.job.state is not JobState.ENDED
        ended_at = job.ended_at or (time.time() if is_live else 0)
        last_end = max(self.attempts.ends, default=0)
        self.ended = max(ended_at, last_end, job.started_at or 0, job.queued_at or 0)
        self.started = min(
            min(self.attempts.starts, default=self.ended), job.started_at or math.inf
        )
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
        attempts, scale = row.attempts, _TIME_BINS / self.seconds
        for times, sign in ((attempts.starts, 1), (attempts.ends, -1)):
            for when, cores in zip(times, attempts.cores, strict=True):
                place = int(at := (when - self.start) * scale)
                changes[place] += sign * cores * (1 - at + place)
                changes[place + 1] += sign * cores * (at - place)
        return [cores / row.cores for cores in itertools.accumulate(changes[:_TIME_BINS])]

    def progress(self, ends: Iterable[float], total: int) -> list[float]:
        scale = _TIME_BINS / self.seconds
        counts = Counter(int((end - self.start) * scale) for end in ends)
        counts[_TIME_BINS - 1] += counts[_TIME_BINS]
        return [
            n / max(total, 1)
            for n in itertools.accumulate(map(counts.__getitem__, range(_TIME_BINS)))
        ]

    def draw(self, row: _JobRow) -> dict[str, Any]:
        ends = row.attempts.ends
        words = f"{count_of(len(ends), 'task')} in {format_duration(row.ended - row.started)}"
        return {
            "id": row.job.number,
            "words": f"{words}; {row.job.reason or row.job.state.value}",
            **{edge: self.share(getattr(row, edge)) for edge in ("queued", "started", "ended")},
            "busy": self.busy(row),
            "task_ends": list(map(self.share, ends if len(ends) <= _MAX_TASKS_DRAWN else ())),
            "failures": sorted({round(self.share(end) * 300) / 300 for end in row.attempts.failed}),
        }


def render_report(
    title: str, state: RunState, tasks: Tasks, status: Mapping[str, Any], code: Mapping[str, Any]
) -> str:
    usage = _Usage(state, tasks)
    rows = [_JobRow(job, usage.by_job[job.name]) for job in state.jobs.values() if job.id]
    rows = [row for row in rows if row.ended]
    timeline, counts = _Timeline(rows), status["tasks"]
    longest = sorted(rows, key=lambda row: row.started - row.ended)[:_MAX_ROWS]
    done, failed = [row.attempts.done for row in rows], [row.attempts.failed for row in rows]
    times, sizes = _asked_for(state, tasks)
    return render_page(
        "report.html",
        title=title,
        status=status,
        code=code,
        began=rows and format_date(timeline.start),
        figures={
            "tasks done": f"{counts['done']:,} of {counts['total']:,}",
            "failed": f"{counts['failed']:,}",
            "jobs": f"{len(rows):,}",
            "elapsed": format_duration(timeline.seconds if rows else 0),
            "core-hours used": format_hours(status["core_hours"]["used"]),
            "core-hours idle or cut off": format_hours(status["core_hours"]["idle"]),
        },
        rows=[timeline.draw(row) for row in sorted(longest, key=lambda row: row.queued)],
        jobs_left_out=len(rows) - len(longest),
        time_ticks=timeline.ticks(),
        settled=timeline.progress(itertools.chain(*done, *failed), counts["total"]),
        done=timeline.progress(itertools.chain(*done), counts["total"]),
        durations=_histogram(usage.seconds, times, _seconds),
        memory=_histogram(usage.peak_memory, sizes, format_memory),
        outline=_outline,
    )


def _asked_for(state: RunState, tasks: Tasks) -> tuple[dict[str, float], dict[str, float]]:
    """The times and the bytes that a task was given, by the words for them."""
    times, sizes = {}, {}
    if state.config:
        jobs = [pool.size for pool in state.config.pools]
        times["Walltime"] = max(job.walltime or 0 for job in jobs)
        sizes["Memory for each core"] = max((job.memory or 0) / job.cores for job in jobs) * 2**20
    for id_ in sorted(tasks.submissions()):
        options = state.submissions[id_].options
        for words, option in (("Expected time", "expected_time"), ("Time limit", "time_limit")):
            times[words] = max(times.get(words, 0), options.get(option, 0))
        sizes["Task memory"] = max(sizes.get("Task memory", 0), options.get("memory", 0) * 2**20)
    return times, sizes


def _histogram(
    values: Sequence[float], asked: Mapping[str, float], show: Callable[[float], str]
) -> dict[str, Any] | None:
    """A histogram, on a logarithmic axis that includes what was asked for."""
    if not values:
        return None
    values = sorted(values)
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
