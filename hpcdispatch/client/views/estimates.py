"""The time that a run has left, and the core-hours that it has taken."""

from hpcdispatch.journal.records import Job, JobState, Verdict
from hpcdispatch.journal.summary import Summary, Timing

#: With fewer finished tasks of a name, nothing is known of the others.
_FEWEST_DONE = 3
#: A task that has run for so much longer than any that finished may take any time.
_OVERDUE, _OVERDUE_SECONDS = 1.2, 1.5
#: Less than this says only that tasks are about to end, and one of them may well not.
_SHORTEST_SHOWN = 5


def time_left(summary: Summary, names: list[str], now: float) -> float | None:
    """Seconds until the tasks of these names have ended, or None if that cannot be told."""
    counts = {n: c for n, c in summary.counts.items() if c["waiting"] + c["running"]}
    is_held_back = summary.unread_inputs or summary.stopped_names
    # Other names' tasks may come first, or not.
    if is_held_back or not summary.rate or not counts.keys() <= set(names):
        return None
    # The running tasks tell how many run at once only if the others are of their size.
    if len({demand for name in counts for demand in summary.timings[name].demands}) != 1:
        return None
    work = last_task = 0.0
    running = sum(count["running"] for count in counts.values())
    for name, count in counts.items():
        timing = summary.timings[name]
        if not _is_predictable(timing, now):
            return None
        usage = timing.usage
        mean = max(usage.seconds / usage.done, usage.recent, timing.expected_time)
        if mean < 1:  # Such tasks are seldom seen running, and much of their time is ours.
            work += count["waiting"] / summary.rate * max(running, 1)
        elif not running:
            return None
        else:
            spent = count["running"] * now - timing.sum_of_starts if timing.first_start else 0
            work += count["waiting"] * mean + max(0, count["running"] * mean - spent)
        youngest = now - timing.last_start if timing.last_start and not count["waiting"] else 0
        last_task = max(last_task, max(usage.longest, timing.expected_time) - youngest)
    seconds = max(work / max(running, 1), last_task)
    return seconds if seconds >= _SHORTEST_SHOWN else None


def _is_predictable(timing: Timing, now: float) -> bool:
    usage = timing.usage
    # The time of a task that went on from a checkpoint is only that of its last attempt.
    if usage.done < _FEWEST_DONE or usage.verdicts & {Verdict.CONTINUED, Verdict.UNFINISHED}:
        return False
    limit = _OVERDUE * max(usage.longest, timing.expected_time) + _OVERDUE_SECONDS
    return not timing.first_start or now - timing.first_start <= limit


def core_hours(summary: Summary, jobs: list[Job], now: float) -> dict[str, float]:
    """Cores are used by running tasks, and by attempts that were not cut off with their job."""
    timings = summary.timings.values()
    used = sum(timing.usage.core_seconds for timing in timings)
    if any(job.state is JobState.RUNNING for job in jobs):
        used += sum(max(0, timing.cores * now - timing.sum_of_core_starts) for timing in timings)
    held = 0.0
    for job in jobs:
        end = job.ended_at or (now if job.state is JobState.RUNNING else None)
        held += job.cores * (end - job.started_at) if end and job.started_at else 0
    return {"used": used / 3600, "idle": max(0, held - used) / 3600}
