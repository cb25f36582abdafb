"""Going on with the tasks that a run already has, and redoing them, with their stored code."""

import itertools
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from hpcdispatch.client.client import Client
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.moves import Move, moved_details
from hpcdispatch.client.run_config import update_config
from hpcdispatch.client.selection import Selection
from hpcdispatch.client.stored_environment import (
    check_stored,
    stored_environment,
    with_own_environment,
)
from hpcdispatch.client.submit.buffer import TaskBuffer
from hpcdispatch.client.submit.checks import check_fit
from hpcdispatch.client.submit.task_files import is_taken_over
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import Blobs
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import DONE, OPEN, Status, Task, Tasks, TaskSet
from hpcdispatch.options import changed, restored, stored
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.keys import next_generation
from hpcdispatch.units import count_of

_BEFORE_A_KEY = pickle.SHORT_BINBYTES + bytes([r.KEY_BYTES])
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

        failed, adder = len(tasks.with_status(Status.FAILED)), _Adder(client, submission_for)
        if force:
            what = f"Redoing {count_of(len(tasks), 'task')}, dependants included"
            tasks = adder.redo(tasks, outdated)
        else:
            what = f"Resuming {count_of(len(tasks), 'task')}, of which {failed:,} had failed"
            # Open tasks are added again only if they change, so a large run need not visit them.
            has_moved = any(
                each.code.directory != state.submissions[id_].code.directory
                for id_, each in submissions.items()
            )
            adder.add_again(
                tasks if task_options or has_moved else _ended(tasks), are_alike=not task_options
            )
        say(f"{what}, with the code as it was submitted. To run edited code, submit again instead.")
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
        "made. To run such a task all the same, submit it again."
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
            f"The variables of {', '.join(sorted(gone))} are no longer stored, so yours stand "
            "in. They match in all that those tasks are known to read."
        )


class _Adder:
    """Adds stored tasks again. A submission that is not the stored one gets a new id."""

    def __init__(self, client: Client, submission_for: Callable[[Task], r.Submission]) -> None:
        self._connection, self._state = client.connection, client.state
        self._submission_for, self._buffer = submission_for, TaskBuffer()
        self._copies: dict[int, r.Submission] = {}

    def _place_for(
        self, task: Task
    ) -> tuple[r.SubmissionId, Callable[[r.Details], r.Details | None]]:
        """The submission that it gets, and how its files move with that."""
        old, new = self._state.submissions[task.submission], self._submission_for(task)
        if new is old:
            return old.id, lambda details: details
        if id(new) not in self._copies:
            id_ = self._connection.next_submission_id()
            self._copies[id(new)] = replace(new, id=id_, origin=old.origin or old.id[0])
            self._connection.append(self._copies[id(new)])
        folders = old.code.directory, new.code.directory
        return self._copies[id(new)].id, lambda details: moved_details(details, *folders)

    def add_again(self, tasks: Tasks, *, are_alike: bool) -> None:
        """`are_alike` if tasks that have the same submission get the same one."""
        buffer = self._buffer
        for group in tasks.groups() if are_alike else tasks.chunks(1):
            id_, moved = self._place_for(first := group[0])
            if first.status is OPEN and id_ == first.submission:
                continue
            round_ = first.round_to_run
            for key, arguments, details, record in group.additions():
                new = moved(details) if details else None
                if buffer.add(id_, round_, record.after, key, arguments, new):
                    self._connection.append(*buffer.take())
        self._connection.append(*buffer.take())

    def redo(self, tasks: Tasks, outdated: Tasks) -> Tasks:
        """Add the next generation of each key, as `force` does. Returns those tasks."""
        table, buffer = self._state.table, self._buffer
        links, first_keys = table.links, self._state.first_keys
        redone = set(tasks.keys()) if links.with_dependencies else set()
        renamed = _Renaming(redone, self._connection.blobs)
        needed = [key for key in sorted(redone) if links.direct_dependants([key])]
        pairs = [(next_generation(key), first_keys.get(key, key)) for key in needed]
        # All at once and first, so that a kill leaves no result that rests on a replaced one.
        replaced = (r.Replaced(chunk[::-1].keys()) for chunk in outdated[::-1].chunks())
        self._connection.append(*replaced, *([r.Redone(pairs)] if pairs else []))
        numbers: list[Sequence[int]] = []
        for chunk in tasks.chunks(500):
            records: list[r.ClientRecord] = []
            new_keys = list(map(next_generation, chunk.keys()))
            for task, key in zip(chunk, new_keys, strict=True):
                id_, moved = self._place_for(task)
                details = moved(task.details) if task.details else None
                arguments = renamed.arguments(task.arguments, details)
                if not task.has_result:  # A node may still run it, and write the same files.
                    records.append(r.Ordered([key], [(task.key, task.round)]))
                place = id_, 0, renamed.after(task.after)
                if buffer.add(*place, key, arguments, renamed.details(details)):
                    records += buffer.take()
            self._connection.append(*records, *buffer.take())
            numbers.append(table.with_keys(new_keys).numbers)
        return Tasks(table, itertools.chain(*numbers))


class _Renaming:
    """Has a task depend on the next generations of these keys."""

    def __init__(self, keys: set[r.Key], blobs: Blobs) -> None:
        self._keys, self._blobs = keys, blobs
        self._last: tuple[list[r.Key] | None, list[r.Key] | None] = None, None

    def _all(self, keys: list[r.Key]) -> list[r.Key]:
        return [next_generation(key) if key in self._keys else key for key in keys]

    def after(self, keys: list[r.Key] | None) -> list[r.Key] | None:
        """Tasks that shared a list share the new one."""
        if keys is not self._last[0]:
            self._last = keys, keys and self._all(keys)
        return self._last[1]

    def details(self, old: r.Details | None) -> r.Details | None:
        return old and replace(old, needs=self._all(old.needs), makers=self._all(old.makers))

    def arguments(self, old: r.Arguments, details: r.Details | None) -> r.Arguments:
        """In a pickle a future is its task's key, which no other bytes there can equal."""
        if not (keys := self._keys.intersection(details.needs if details else ())):
            return old

        def renamed(part: r.Stored) -> bytes:
            data = bytearray(self._blobs.fetch(part))
            for start in [found.end() for found in re.finditer(_BEFORE_A_KEY, data)]:
                if (key := bytes(data[start : start + r.KEY_BYTES])) in keys:
                    data[start : start + r.KEY_BYTES] = next_generation(key)
            return bytes(data)

        if isinstance(old, bytes):
            return renamed(old)
        store = self._blobs.store
        return [store(renamed(p)) for p in old[0]], {
            n: store(renamed(p)) for n, p in old[1].items()
        }
