"""Which open tasks may start, and so belong in the ready queues."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter

from hpcdispatch.journal.records import Accepted, Key, Outcome, Verdict
from hpcdispatch.journal.task_table import DONE, OPEN, Status, Task
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks import retry
from hpcdispatch.manager.core.tasks.assignments import Assignments
from hpcdispatch.manager.core.tasks.dependencies import Dependencies, UnmetDependency

_STATUS_AND_SUBMISSION = attrgetter("status", "origin.submission")


class Admission:
    """Follows the task table's changes. It fails the tasks whose dependencies cannot be met."""

    def __init__(self, recorder: Recorder, assignments: Assignments) -> None:
        self._recorder, self._state, self._assignments = recorder, recorder.state, assignments
        self._ready, self._holders = assignments.ready, assignments.holders
        self._dependencies, self._predecessors = Dependencies(self._state), assignments.predecessors
        self._unknown_since: float | None = None
        #: Resumable commands, by the job that must leave the queue before they run again.
        self._blocked: defaultdict[str, list[Task]] = defaultdict(list)
        #: The tasks that can never run and are yet to be failed, each with the reason.
        self._to_fail: dict[Task, str] = {}

    def step(self, now: float) -> None:
        for job in [job for job in self._blocked if self._state.jobs[job].gone]:
            for task in self._blocked.pop(job):
                self.review(task, first=True)
        self.update()
        if not self._dependencies.unknown:
            self._unknown_since = None
        elif now - (since := self._unknown_since or now) <= self._state.file_latency:
            self._unknown_since = since
        else:
            error = "It needs a task whose record is lost. Submit the same work again."
            self._to_fail = dict.fromkeys(self._dependencies.give_up_on_unknown(), error)

    @property
    def is_waiting(self) -> bool:
        """Whether tasks wait for something other than tasks."""
        return bool(self._blocked or self._dependencies.unknown)

    def update(self) -> None:
        """Bring the ready queues up to date with the state."""
        table = self._state.table
        while (changes := table.take_changes()) or self._to_fail or self._predecessors.ended:
            for (status, _), group in itertools.groupby(changes, _STATUS_AND_SUBMISSION):
                (self._admit if status is OPEN else self._remove_all)(list(group))
            for task in self._predecessors.take_released():
                self.review(task, first=False)
            to_fail, self._to_fail = self._to_fail, {}
            if failures := [
                Outcome(task.next_attempt, Verdict.DEPENDENCY_FAILED, error=error)
                for task, error in to_fail.items()
                if task.status is OPEN
            ]:
                self._recorder.record(Accepted("", failures))
        self._ready.refresh()

    def review(self, task: Task, *, first: bool) -> None:
        """Queue the task if it may start: with `first`, ahead of the others of its class."""
        self._ready.discard(task.key)
        if task.status is not OPEN or task.key in self._holders:
            return
        if task.past.history and self._is_blocked(task):
            self._blocked[task.past.history[-1][0]].append(task)
            return
        try:
            if self._dependencies.are_met(task) and self._predecessors.have_ended(task):
                self._ready.add([task], first=first)
        except UnmetDependency as why:
            self._to_fail[task] = str(why)

    def _is_blocked(self, task: Task) -> bool:
        """Whether it must wait for its last job to go: two attempts would write the same files."""
        return (
            self._state.submissions[task.submission].options.get("resumable", False)
            and retry.ended_with_its_job(task.past_attempts)
            and not self._state.jobs[task.past.history[-1][0]].gone
        )

    def _admit(self, tasks: list[Task]) -> None:
        """Queue open tasks of one submission. Most have no past and wait for nothing."""
        if (
            any([task.past.history or task.details or task.origin.after for task in tasks])  # noqa: C419
            or self._dependencies.is_halted(tasks[0])
            or self._is_involved(tasks, self._state.table.predecessors)
        ):
            for task in tasks:
                self.review(task, first=bool(task.past.history))
        else:
            self._ready.add(tasks, first=False)

    def _remove_all(self, tasks: list[Task]) -> None:
        """Forget settled tasks. Most have succeeded, and leave nothing to be done."""
        awaited = self._dependencies.awaited, self._predecessors.awaited
        if tasks[0].status is not DONE or self._is_involved(tasks, *awaited):
            for task in tasks:
                self._remove(task)

    def _is_involved(self, tasks: list[Task], *others: Mapping[Key, object]) -> bool:
        keys = [task.key for task in tasks]
        places: list[Mapping[Key, object]] = [self._ready.places, self._holders, *others]
        return any(place and not place.keys().isdisjoint(keys) for place in places)

    def _remove(self, task: Task) -> None:
        self._ready.discard(task.key)
        self._predecessors.notice(task.key)
        self._assignments.recall(task.key)
        if affected := self._dependencies.settled(task):
            for other in affected:
                self.review(other, first=False)
            if task.status is Status.FAILED:
                self._recall_halted()

    def _recall_halted(self) -> None:
        for node in self._assignments.nodes:
            for key in node.held.keys() - node.running():
                if (task := self._state.table.get(key)) and self._dependencies.is_halted(task):
                    node.drop(key)
