"""What to do when a function's code differs from that of its earlier submission."""

from __future__ import annotations

from hpcdispatch.client.console import say
from hpcdispatch.client.session import Session
from hpcdispatch.errors import CodeChangedError
from hpcdispatch.journal.records import Submission, Withdrawn
from hpcdispatch.journal.state import Status, Task
from hpcdispatch.tasks.fingerprint import differences

_MAX_NAMED = 8


def next_generation(session: Session, new: Submission, policy: str) -> tuple[int, list[Task]]:
    """The generation that `new` belongs to, and earlier tasks that should take up its code."""
    state = session.state
    generation = state.generation(new.identity)
    lineage = [each for each in state.lineages[new.identity] if each.generation == generation]
    old = _counterpart(lineage, new, session.own_numbers)
    if old is None or old.fingerprint == new.fingerprint:
        return generation, []
    submissions = {each.id for each in lineage if each.id[0] not in session.own_numbers}
    tasks = [task for task in state.tasks.values() if task.submission in submissions]
    unfinished = [task for task in tasks if task.status is Status.OPEN]
    has_results = (
        any(task.status is Status.DONE or task.key in state.running for task in tasks)
        or any(any(session.directory.task(t.key).glob("checkpoint-*")) for t in tasks if t.job)
        or any(session.replay.unaccepted())
    )
    change = _describe(old, new)
    if not has_results:
        return generation, unfinished
    if policy == "keep":
        say(f"{change} Stored results are kept, and the other tasks run on the new code.")
        return generation, unfinished
    if policy == "rerun":
        say(f"{change} Its tasks run again; `hpcdispatch results --all` shows the old results.")
        session.write(Withdrawn([(task.key, task.round) for task in unfinished], submissions=0))
        return generation + 1, []
    raise CodeChangedError(
        f"{change} Nothing was submitted. To reuse the stored results and run only the rest, pass "
        'on_code_change="keep" (--on-code-change keep). To compute all again, pass "rerun".'
    )


def _counterpart(lineage: list[Submission], new: Submission, own: set[int]) -> Submission | None:
    """A script may submit a function several times, with other values in its globals. Our first
    such variant stands for the last client's first, our second for its second, and so on."""
    last = max((each.id[0] for each in lineage if each.id[0] not in own), default=None)
    theirs = _variants([each for each in lineage if each.id[0] == last])
    ours = _variants([*(each for each in lineage if each.id[0] in own), new])
    return theirs[len(ours) - 1] if ours[-1] is new and len(ours) <= len(theirs) else None


def _variants(submissions: list[Submission]) -> list[Submission]:
    variants: dict[frozenset[tuple[str, bytes]], Submission] = {}
    for submission in submissions:
        variants.setdefault(frozenset(submission.fingerprint.items()), submission)
    return list(variants.values())


def _describe(old: Submission, new: Submission) -> str:
    if old.code.python != new.code.python:
        what = f"Python went from {old.code.python} to {new.code.python}, so it cannot be compared"
    else:
        names = differences(old.fingerprint, new.fingerprint)
        what = ", ".join(names[:_MAX_NAMED]) + (" and more" if len(names) > _MAX_NAMED else "")
    return f"The code of {new.name} has changed since its results were stored: {what}."
