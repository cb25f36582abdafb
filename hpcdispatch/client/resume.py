"""Going on with the tasks that a run already has, and redoing them, with their stored code."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from hpcdispatch.client.client import Client
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.moves import Move
from hpcdispatch.client.resubmit import Resubmitter
from hpcdispatch.client.run_config import update_config
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.stored_environment import (
    check_stored,
    stored_environment,
    with_own_environment,
)
from hpcdispatch.client.submit.checks import check_fit
from hpcdispatch.client.submit.task_files import is_taken_over
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.journal import records as r
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import DONE, OPEN, Status, Task, Tasks, TaskSet
from hpcdispatch.options import changed, restored, stored
from hpcdispatch.settings import TaskOptions
from hpcdispatch.units import count_of

_UNFINISHED = OPEN, Status.FAILED, Status.CANCELLED


def resume(
    client: Client,
    selection: Selection,
    *,
    force: bool = False,
    scheduler: str | None = None,
    job_options: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
    task_options: Mapping[str, Any] = {},
    failed_only: bool = False,
) -> Tasks:
    """Retry failed tasks, undo a standing cancel, and follow all that is unfinished. With `force`,
    the chosen tasks and their dependants start over, finished or not."""
    if TaskOptions(**task_options).unfilled:
        raise UsageError("`resume` fills no placeholders. Give a value, or submit again.")
    if force and not selection:
        raise UsageError("--force redoes chosen tasks. Add --task, --name or --status.")
    with (connection := client.connection).lock:
        state, location = connection.refresh(), connection.location
        chosen = selection.tasks(connection)
        if force:
            tasks, outdated = _to_redo(connection, chosen)
        else:
            tasks = _unfinished(connection, chosen, selection)
        if not (state.config and (tasks or (state.is_paused and not selection))):
            return tasks[:0]
        submissions = {id_: state.submissions[id_] for id_ in tasks.submissions()}
        may_lack_variables = force or selection.is_narrow
        for each in submissions.values():
            check_stored(connection, each, None if may_lack_variables else each.code.environment)
        move = Move(location, state.config.pools)
        submissions = {id_: move.submission(each) for id_, each in submissions.items()}
        config = update_config(location, state.config, move, scheduler, job_options, settings)
        options = {
            id_: changed(restored(TaskOptions, each.options), **task_options)
            for id_, each in submissions.items()
        }
        if job_options or task_options or scheduler:
            for id_, each_options in options.items():
                check_fit(state.submissions[id_].name, each_options, config.pools)
        if may_lack_variables:
            _renew_variables(client, submissions, tasks if force else _ended(tasks))
        client.watcher.configure(config, job_options)
        altered = {id_: replace(submissions[id_], options=stored(options[id_])) for id_ in options}
        (is_chosen := TaskSet()).update(chosen.numbers if task_options else ())

        def submission_for(task: Task) -> r.Submission:
            is_altered = task.number in is_chosen and (_failed_by_itself(task) or not failed_only)
            return (altered if is_altered else submissions)[task.submission]

        failed, resubmitter = (
            len(tasks.with_status(Status.FAILED)),
            Resubmitter(client, submission_for),
        )
        if force:
            what = f"Redoing {count_of(len(tasks), 'task')}, dependants included"
            tasks = resubmitter.redo(tasks, outdated)
        else:
            what = f"Resuming {count_of(len(tasks), 'task')}, of which {failed:,} had failed"
            # Open tasks are added again only if they change, so a large run need not visit them.
            has_moved = any(
                each.code.directory != state.submissions[id_].code.directory
                for id_, each in submissions.items()
            )
            resubmitter.add_again(
                tasks if task_options or has_moved else _ended(tasks), are_alike=not task_options
            )
        say(f"{what}. Python code is as it was submitted, and other files are as they are now.")
        client.watcher.follow(tasks)
        return tasks


def _unfinished(connection: Connection, chosen: Tasks, selection: Selection) -> Tasks:
    """The chosen tasks that can go on, and those that have failed for want of them."""
    state, table, tasks = connection.state, chosen.table, chosen.with_status(*_UNFINISHED)
    if not selection.is_narrow:
        tasks = without_given_up(state, tasks)
    if selection and table.links.with_dependencies:
        failed_with = table.with_keys(table.links.with_dependants(_ended(tasks).keys()))
        tasks = _union(tasks, without_given_up(state, failed_with.with_status(*_UNFINISHED)))
    if selection and table.children:  # A child runs only while its parent does.
        tasks = _union(tasks, Tasks.of(table, _ended_ancestors(tasks)))
    return _without_superseded(connection, tasks, _ended(tasks))


def _ended_ancestors(tasks: Tasks) -> Iterator[Task]:
    for task in tasks:
        parent = tasks.table.parent_of(task)
        while parent and parent.status in (Status.FAILED, Status.CANCELLED):
            yield parent
            parent = tasks.table.parent_of(parent)


def _to_redo(connection: Connection, chosen: Tasks) -> tuple[Tasks, Tasks]:
    """Those to run again, and those to replace: also the dependants that were given up."""
    state, table, tasks = connection.state, chosen.table, chosen.with_status(*_UNFINISHED, DONE)
    tasks = _without_superseded(connection, tasks, tasks)
    if not table.links.with_dependencies:
        return tasks, tasks
    dependants = table.with_keys(table.links.with_dependants(tasks.keys()))
    tasks, checked = _union(tasks, without_given_up(state, dependants)), None
    tasks = _roots_to_redo(tasks) if table.children else tasks
    for task in tasks.with_facts(lambda facts: not facts.is_plain):
        details, is_new = task.details or r.Details(), task.after is not checked
        needs = [*details.needs, *details.makers, *((is_new and task.after) or ())]
        if any((each := table.get(key)) and each.is_replaced for key in needs):
            raise UsageError(
                f"Task {task.key.hex()[:10]} of {state.submissions[task.submission].name} cannot "
                "be redone, since a task that it needs was forgotten. Submit both again."
            )
        checked = task.after
    return tasks, _union(tasks, dependants)


def _roots_to_redo(tasks: Tasks) -> Tasks:
    """A parent that starts over submits its children anew. One that does not keeps its result."""
    table, keys = tasks.table, set(tasks.keys())
    for task in tasks:
        if (parent := table.parent_of(task)) and parent.key not in keys:
            raise UsageError(
                f"Task {task.key.hex()[:10]} was submitted by another, which has used its result. "
                f"Redo that one, with --task {parent.key.hex()[:10]}."
            )
    return Tasks.of(table, itertools.filterfalse(table.parent_of, tasks))


def without_given_up(state: RunState, tasks: Tasks) -> Tasks:
    if not state.table.totals[Status.CANCELLED]:
        return tasks
    given_up = tasks.with_status(Status.CANCELLED).with_facts(state.is_given_up)
    (skipped := TaskSet()).update(given_up.numbers)
    return Tasks(tasks.table, itertools.filterfalse(skipped.__contains__, tasks.numbers))


def _union(*lists: Tasks) -> Tasks:
    both = TaskSet()
    for each in lists:
        both.update(each.numbers)
    return Tasks(lists[0].table, both)


def _ended(tasks: Tasks) -> Tasks:
    return tasks.with_status(Status.FAILED, Status.CANCELLED)


def _without_superseded(connection: Connection, tasks: Tasks, doubtful: Tasks) -> Tasks:
    with_details = doubtful.with_facts(lambda facts: not facts.is_plain)
    if not (superseded := {task for task in with_details if _would_overwrite(connection, task)}):
        return tasks
    say(
        f"Skipping {count_of(len(superseded), 'task')} whose outputs later tasks have "
        "made. To run such a task anyway, submit it again."
    )
    return Tasks.of(tasks.table, (task for task in tasks if task not in superseded))


def _would_overwrite(connection: Connection, task: Task) -> bool:
    outputs = task.details.outputs if task.details else []
    return any(is_taken_over(connection.site, connection.state, task, path) for path in outputs)


def _failed_by_itself(task: Task) -> bool:
    """Also if `redo` has just replaced it."""
    status = task.facts._replace(is_replaced=False).status(task.has_result)
    verdict = task.outcome and task.outcome.verdict
    return status is Status.FAILED and verdict is not r.Verdict.DEPENDENCY_FAILED


def _renew_variables(
    client: Client, submissions: dict[r.SubmissionId, r.Submission], tasks: Tasks
) -> None:
    """No task may need their submitter's any more, so those are gone or may go at any moment."""
    connection, ids = client.connection, sorted(tasks.submissions())
    gone = {
        submissions[i].name for i in ids if not stored_environment(connection, submissions[i].code)
    }
    for id_ in ids:
        submissions[id_] = with_own_environment(connection, submissions[id_], tasks)
    if gone:
        say(
            f"The variables of {', '.join(sorted(gone))} are no longer stored, so your current "
            "ones are used. Those that the tasks have read are unchanged."
        )
