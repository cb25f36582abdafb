"""Whether a task is retried after an attempt that brought no result, and on what conditions."""

import math
from collections.abc import Sequence

from hpcdispatch.journal.records import Cause, JobEnd, Outcome, Verdict
from hpcdispatch.settings import TaskOptions

#: The verdicts that cost a task one of its retries.
CHARGED = (Verdict.RAISED, Verdict.CRASHED, Verdict.TIMED_OUT)
_GOING_ON = (Verdict.CONTINUED, Verdict.UNFINISHED)


def verdict_on_cut(
    cause: Cause | None, end: JobEnd | None, *, saved: bool, had_whole_job: bool
) -> Verdict:
    """How the attempt ended of a task that was running when its node did. `cause` is what the
    runner said, if anything, and `end` what the scheduler said."""
    if saved:
        return Verdict.CONTINUED
    if cause is Cause.WALLTIME or end is JobEnd.WALLTIME:
        return Verdict.OUTGREW_JOB if had_whole_job else Verdict.CUT_OFF
    if end is JobEnd.MEMORY or (cause is None and end not in (JobEnd.PREEMPTED, JobEnd.OUTSIDE)):
        return Verdict.JOB_DIED
    return Verdict.INTERRUPTED


def reason_not_to_retry(
    outcome: Outcome, earlier: Sequence[Outcome], options: TaskOptions
) -> str | None:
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
                f"{test} What it saved is kept: `hpcdispatch resume` continues from there."
            )
        case Verdict.OUTGREW_JOB if _since_checkpoint(earlier).count(Verdict.OUTGREW_JOB):
            return (
                "The task had the whole walltime of two jobs, and neither finished nor saved a "
                "checkpoint. Resume with a longer --walltime, call hpcdispatch.checkpoint, "
                "or make a command --resumable."
            )
        case Verdict.JOB_DIED if outcome.suspects == 1 and isolation_limit(earlier):
            return (
                f"The task crashed its job {count(Verdict.JOB_DIED)} times, the last time with "
                f"no other task running ({outcome.error}). It may need more memory."
            )
    return None


def _since_checkpoint(past_attempts: Sequence[Outcome]) -> list[Verdict]:
    verdicts: list[Verdict] = []
    for attempt in past_attempts:
        verdicts = [] if attempt.verdict in _GOING_ON else [*verdicts, attempt.verdict]
    return verdicts


def isolation_limit(past_attempts: Sequence[Outcome]) -> int | None:
    """The most tasks that its next job may run, if it may kill jobs: half as many as last time."""
    deaths = [attempt for attempt in past_attempts if attempt.verdict is Verdict.JOB_DIED]
    return math.ceil(deaths[-1].suspects / 2) if len(deaths) >= 2 else None


def ended_with_its_job(past_attempts: Sequence[Outcome]) -> bool:
    alone = (*CHARGED, Verdict.UNFINISHED, Verdict.OUT_OF_MEMORY, Verdict.HOST_SUSPECTED)
    return bool(past_attempts) and past_attempts[-1].verdict not in alone


def host_to_avoid(past_attempts: Sequence[Outcome]) -> str:
    blamed = (*CHARGED, Verdict.HOST_SUSPECTED, Verdict.JOB_DIED)
    return next((each.host for each in reversed(past_attempts) if each.verdict in blamed), "")


def needs_fresh_job(past_attempts: Sequence[Outcome]) -> bool:
    return not {Verdict.CUT_OFF, Verdict.OUTGREW_JOB}.isdisjoint(_since_checkpoint(past_attempts))
