"""Whose fault it is when an attempt ends without a result, and what follows for the task."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hpcdispatch.journal.records import Cause, End, Outcome, Verdict
from hpcdispatch.settings import TaskOptions

CHARGED = (Verdict.RAISED, Verdict.CRASHED, Verdict.TIMED_OUT)
_GOING_ON = (Verdict.CONTINUED, Verdict.UNFINISHED)


def verdict_on_cut(
    cause: Cause | None, end: End | None, *, saved: bool, had_whole_job: bool
) -> Verdict:
    """For a task that was running when its node ended: `cause` is what the runner said, if
    anything, and `end` what the scheduler did."""
    if saved:
        return Verdict.CONTINUED
    if cause is Cause.WALLTIME or end is End.WALLTIME:
        return Verdict.OUTGREW_JOB if had_whole_job else Verdict.CUT_OFF
    if end is End.MEMORY or (cause is None and end not in (End.PREEMPTED, End.OUTSIDE)):
        return Verdict.JOB_DIED
    return Verdict.INTERRUPTED


def final_error(outcome: Outcome, earlier: Sequence[Outcome], options: TaskOptions) -> str | None:
    """Why the task has now failed for good, or None if it is to be tried again."""

    def count(*verdicts: Verdict) -> int:
        return 1 + sum(each.verdict in verdicts for each in earlier)

    match outcome.verdict:
        case verdict if verdict in CHARGED and count(*CHARGED) > options.max_retries:
            return outcome.error
        case verdict if verdict in _GOING_ON and count(*_GOING_ON) > options.max_continuations:
            test = f" `{options.until}` does not pass." if verdict is Verdict.UNFINISHED else ""
            return (
                f"The task is unfinished after max_continuations={options.max_continuations}."
                f"{test} What it saved is kept: `hpcdispatch resume` goes on from there."
            )
        case Verdict.OUTGREW_JOB if _since_checkpoint(earlier).count(Verdict.OUTGREW_JOB):
            return (
                "The task had the whole walltime of two jobs, and neither finished nor saved a "
                "checkpoint. Resume with a longer --walltime, call hpcdispatch.checkpoint, "
                "or make a command --resumable."
            )
        case Verdict.JOB_DIED if outcome.suspects == 1 and company_limit(earlier):
            return (
                f"The task took its job down {count(Verdict.JOB_DIED)} times, the last time with "
                f"no other task running ({outcome.error}). It may need more memory."
            )
    return None


def _since_checkpoint(setbacks: Sequence[Outcome]) -> list[Verdict]:
    verdicts: list[Verdict] = []
    for setback in setbacks:
        verdicts = [] if setback.verdict in _GOING_ON else [*verdicts, setback.verdict]
    return verdicts


def company_limit(setbacks: Sequence[Outcome]) -> int | None:
    """For a suspect, the most tasks that its next job may run at once: half of the last time's."""
    deaths = [setback for setback in setbacks if setback.verdict is Verdict.JOB_DIED]
    return math.ceil(deaths[-1].suspects / 2) if len(deaths) >= 2 else None


def went_with_its_job(setbacks: Sequence[Outcome]) -> bool:
    return bool(setbacks) and setbacks[-1].verdict not in (*CHARGED, Verdict.UNFINISHED)


def needs_fresh_job(setbacks: Sequence[Outcome]) -> bool:
    return not {Verdict.CUT_OFF, Verdict.OUTGREW_JOB}.isdisjoint(_since_checkpoint(setbacks))
