"""Submitting from within a task. A child belongs to one parent, whose key is part of its own."""

from collections.abc import Collection
from typing import Any

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.reuse.changes import ChangeFinder
from hpcdispatch.client.reuse.guard import CodeChange, ReuseGuard, Stale
from hpcdispatch.client.submit.submitter import Submitter
from hpcdispatch.client.submit.task_order import TaskOrder
from hpcdispatch.client.submit.templates import CallOptions, TaskTemplate
from hpcdispatch.client.watcher import Watcher
from hpcdispatch.errors import TooDeepError, UsageError
from hpcdispatch.journal.records import Attempt, Key, Pool, RunConfig, Submission, split_key
from hpcdispatch.journal.task import DONE, OPEN, Status, Task, Tasks
from hpcdispatch.manager.core.tasks.retry import CHARGED
from hpcdispatch.tasks.function import Args, Call, Function
from hpcdispatch.tasks.inputs.checker import Change
from hpcdispatch.tasks.keys import digest, next_generation, repeat_key
from hpcdispatch.tasks.parent import Parent
from hpcdispatch.tasks.variables import Environment

#: Each level holds a process while it waits. A balanced tree of a million tasks has 20.
MAX_DEPTH = 50


class _ChildGuard(ReuseGuard):
    """Redoes a child without asking where the change is none of the user's."""

    def __init__(
        self, connection: Connection, policy: str, changes: ChangeFinder, parent: Parent
    ) -> None:
        super().__init__(connection, policy, changes)
        self._round, self._code_id = parent.attempt.round, parent.inheritance.submission.code_id

    def resolve(self, stale: Stale, name: str, files: Collection[Task] = ()) -> None:
        if self.policy == "error":
            self.replace([task.key for task in stale if self._is_redone(task, stale[task])])
            stale = {task: changes for task, changes in stale.items() if not task.is_replaced}
        if stale:
            super().resolve(stale, name, files)

    def _is_redone(self, task: Task, changes: list[Change]) -> bool:
        """Whether the same parent has started again by itself, or has set other globals."""
        old = self._state.submissions[task.submission]
        has_restarted = bool(old.parent and old.parent.round == self._round)
        is_of_code = all(isinstance(each, CodeChange) for each in changes)
        return old.parent_code_id == self._code_id and (has_restarted or is_of_code)


class ChildSubmitter(Submitter):
    """Submits the children of one attempt. It leaves the run's pools and settings as they are."""

    def __init__(
        self, connection: Connection, watcher: Watcher, config: RunConfig, parent: Parent
    ) -> None:
        self._parent, self._inherited = parent, parent.inheritance
        key, attempt = split_key(parent.attempt.key)[0], parent.attempt
        self.attempt = Attempt(key, attempt.round, attempt.number)
        self._ancestors = [*self._inherited.submission.ancestors, key]
        super().__init__(connection, watcher, config, self._inherited.setup)
        self._depth, self._states = len(self._ancestors), self._inherited.states
        self._is_rerun = self._has_format_1 = False
        self._base_environment = self._inherited.base
        #: The keys of its children, reused ones too, in the order of submission.
        self.keys: list[Key] = []
        self.has_ended = False
        #: The children of this round's earlier attempts, and how many of them it has met again.
        self._earlier, self._met = set(self._earlier_children().keys()), 0

    def _reset(self) -> None:
        super()._reset()
        self.guard = _ChildGuard(self._connection, self.guard.policy, self._changes, self._parent)
        self.order = TaskOrder(self._connection, self._ancestors)

    def _earlier_children(self) -> Tasks:
        table, submissions = self._state.table, self._state.submissions
        parents = {id_: submissions[id_].parent for id_ in table.children.get(self.attempt.key, ())}
        ids = {id_ for id_, then in parents.items() if then and then.round == self.attempt.round}
        return table.of_submissions(ids, OPEN, DONE, Status.FAILED) if ids else Tasks(table)

    @property
    def starts_over(self) -> bool:
        """Whether it makes new calls, and has use for under half of its earlier attempts' children.
        Such a parent is judged by its walltimes, as any task is."""
        new, half = len(self.keys) - self._met, len(self._earlier) / 2
        if not new or self._met >= half:
            return False
        met_or_checkpointed = sum(self._parent.call_counts.values()) - new
        return met_or_checkpointed < half

    def check_open(self) -> None:
        if self.has_ended:
            raise UsageError(
                "This dispatcher was that of a task which has ended. "
                "Get `hd.current_task().dispatcher` anew in each task."
            )
        if self._depth > MAX_DEPTH:
            name = self._inherited.submission.name
            raise TooDeepError(
                f"Tasks that submit tasks are nested {MAX_DEPTH} deep, which is the limit, in "
                f"{name}. Check that its recursion ends, or call it directly below some size."
            )

    def add_pools(self, pools: list[Pool]) -> None:
        raise UsageError("A task cannot add a pool. Add it where its parent is submitted.")

    def tasks(self, name: str | None, *statuses: Status) -> Tasks:
        self.flush()
        named = {s.id for s in self._state.submissions.values() if name in (None, s.name)}
        own = self._state.table.with_keys(dict.fromkeys(self.keys))
        own = own.with_facts(lambda facts: facts.submission in named)
        if name is not None and not own:
            raise UsageError(f"This task has submitted none named {name!r}. It sees only its own.")
        return own.with_status(*statuses) if statuses else own

    def finished_counts(self) -> dict[Key, int]:
        """The counts of its calls, up to the last of each that has settled."""
        counts = {}
        for call, count in self._parent.call_counts.items():
            while count and self._is_open(repeat_key(call, count - 1)):
                count -= 1
            counts[call] = count
        return {call: count for call, count in counts.items() if count}

    def _is_open(self, key: Key) -> bool:
        while (task := self._state.table.get(key)) and task.is_replaced:
            key = next_generation(key)
        return bool(task and task.status is OPEN)

    def _call(
        self, function: Function, call_options: CallOptions, args: Args, kwargs: dict[str, Any]
    ) -> Call:
        call = super()._call(function, call_options, args, kwargs)
        call.key, counts = digest(self._parent.attempt.key + call.key), self._parent.call_counts
        if call_options.label is None and call_options.node is None:
            with self._connection.mutex:  # Counted here, since a checkpoint keeps the counts.
                counts[call.key] = (earlier := counts.get(call.key, 0)) + 1
            call.key = repeat_key(call.key, earlier)
        return call

    def add(self, template: TaskTemplate, call_options: CallOptions, call: Call) -> Key:
        with self._connection.mutex:
            self.keys.append(key := super().add(template, call_options, call))
            self._met += key in self._earlier
            return key

    def _is_final(self, task: Task, name: str) -> bool:
        """A failure stands until the parent itself is retried. Else a child that outgrows its job
        would be tried for ever, by a parent that starts again with each job."""
        then = self._state.submissions[task.submission].parent
        if task.status is not Status.FAILED or not then or then.round != self.attempt.round:
            return super()._is_final(task, name)
        parent = self._state.table.get(self.attempt.key)
        since = parent.past_attempts[then.number :] if parent else []
        return not any(each.verdict in CHARGED for each in since)

    def _order_task(
        self,
        key: Key,
        task: Task | None,
        submission: Submission,
        call_options: CallOptions,
        call: Call,
    ) -> None:
        """It waits for none but its siblings. Others may need the room that its parent has."""
        table, details = self._state.table, call.details
        for maker in filter(None, map(table.get, details.makers if details else ())):
            theirs = self._state.submissions[maker.submission]
            if maker.status is OPEN and not (
                theirs.parent and theirs.parent.key == self.attempt.key
            ):
                raise UsageError(
                    f"An input of {submission.name} is yet to be made by {theirs.name}, and a task "
                    "can wait only for its own children. List it in the parent's `inputs` too."
                )
        if details and details.outputs and not (task and task.status is Status.DONE):
            needs = [*details.needs, *details.makers, *(call_options.after or ())]
            self.order.withdraw_older(key, details.outputs, needs)

    def _environment(self) -> Environment:
        return self._inherited.environment()

    def _place(self, draft: Submission) -> None:
        # Its code is compared with that of the parent's earlier children alone.
        draft.lineage = digest(self._parent.attempt.key + draft.lineage)
        draft.parent, draft.ancestors = self.attempt, self._ancestors
        draft.parent_code_id = self._inherited.submission.code_id
        draft.code.environment = self._inherited.submission.code.environment

    def _note_origin(self, submission: Submission) -> None:
        submission.origin = self._inherited.submission.origin_client
