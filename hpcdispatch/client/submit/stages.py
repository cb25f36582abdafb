"""Waiting for all the tasks of a name, as `after="align"` does."""

from collections.abc import Container

from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.records import Key
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Status, Task, Tasks
from hpcdispatch.units import count_of


def stage_of(state: RunState, name: str, tasks: Tasks, depth: int) -> list[Key]:
    """A name's tasks of this depth, apart from cancelled ones and those corrected since."""
    if state.table.children and tasks:
        ids = {id_ for id_, each in state.submissions.items() if each.depth == depth}
        tasks = tasks.with_facts(lambda facts: facts.submission in ids)
        if not tasks:
            raise UsageError(
                f"The tasks named {name!r} were submitted by other tasks, so more may come. "
                "Wait for their parents instead."
            )
    wanted = [t.key for t in tasks if not (t.status is Status.CANCELLED or _is_corrected(state, t))]
    if not wanted:
        raise UsageError(f"No task of {name} is done or will run. Submit those again first.")
    # A task that was given up, or withdrawn by a newer one, has no place in the count of cancels.
    if cancelled := sum(bool(t.facts.cancelled_at) for t in tasks.with_status(Status.CANCELLED)):
        say(f"Not waiting for {count_of(cancelled, 'cancelled task')} of {name}.")
    if failed := len({*tasks.with_status(Status.FAILED).keys()} & {*wanted}):
        say(
            f"{name} has {count_of(failed, 'failed task')}, so those that wait for it fail too. "
            "Submit it again, or drop those with `hpcdispatch cancel --failed` and its --name."
        )
    return wanted


def _is_corrected(state: RunState, task: Task) -> bool:
    """Whether it has failed, and a newer task has one of its outputs."""
    outputs = task.details.outputs if task.status is Status.FAILED and task.details else []
    newest = filter(None, map(state.table.newest_maker, outputs))
    return any(maker.submission[0] > task.submission[0] for maker in newest)


def check_stages(name: str, stages: Container[str]) -> None:
    if name in stages:
        raise UsageError(
            f"Tasks named {name!r} cannot wait for that name. Give each stage a name of its own, "
            "with --name or options(name=...)."
        )
