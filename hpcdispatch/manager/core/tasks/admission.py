"""Which open tasks may start, and so belong in the ready queues."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from hpcdispatch.journal.records import Accepted, Key, Outcome, Verdict
from hpcdispatch.journal.task import DONE, OPEN, SETTLED, Status, Task, Tasks
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks import retry
from hpcdispatch.manager.core.tasks.assignments import Assignments
from hpcdispatch.manager.core.tasks.dependencies import Dependencies, UnmetDependency
from hpcdispatch.manager.core.tasks.orphans import Orphans


class Admission:
    """Follows the task table's changes. It fails the tasks whose dependencies cannot be met."""

    def __init__(self, recorder: Recorder, assignments: Assignments) -> None:
        self._recorder, self._state, self._assignments = recorder, recorder.state, assignments
        self._ready, self._holders = assignments.ready, assignments.holders
        self._dependencies, self._predecessors = Dependencies(self._state), assignments.predecessors
        self._orphans = Orphans(recorder)
        self._unknown_since: float | None = None
        #: Resumable commands, by the job that must leave the queue before they run again.
        self._blocked: defaultdict[str, list[Task]] = defaultdict(list)
        #: The tasks that can never run and are yet to be failed, each with the reason.
        self._to_fail: dict[Task, str] = {}
        self._has_begun = False
        self._state.table.take_changes()  # From now on the table notes them.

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
        if not self._has_begun:
            self._begin()
        while (changes := table.take_changes()) or self._to_fail or self._predecessors.ended:
            self._orphans.withdraw(changes)
            for group in changes.groups():
                (self._admit if group[0].status is OPEN else self._remove_all)(group)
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

    def _begin(self) -> None:
        """Take the run as it stands. Few of its settled tasks matter any more."""
        self._has_begun, table = True, self._state.table
        changed = table.take_changes().with_status(*SETTLED)
        halting = {id_ for id_, each in self._state.submissions.items() if each.halt_group}
        held = (task for key in self._holders if (task := table.get(key)))
        settled = [task for task in held if task.status in SETTLED]
        failed = table.of_submissions(halting, Status.FAILED)
        for task in itertools.chain(changed, settled, failed):
            self._remove(task)
        self._orphans.withdraw(changed, table.select(OPEN))
        for group in table.select(OPEN).groups():
            self._admit(group)

    def review(self, task: Task, *, first: bool) -> None:
        """Queue the task if it may start: with `first`, ahead of the others of its class."""
        self._ready.discard(task)
        if task.status is not OPEN or task.key in self._holders:
            return
        if task.facts.has_history and self._is_blocked(task):
            self._blocked[task.history[-1][0]].append(task)
            return
        try:
            if self._dependencies.are_met(task) and self._predecessors.have_ended(task):
                self._ready.add(task, first=first)
        except UnmetDependency as why:
            self._to_fail[task] = str(why)

    def _is_blocked(self, task: Task) -> bool:
        """Whether it must wait for its last job to go: two attempts would write the same files."""
        return (
            self._state.submissions[task.submission].options.get("resumable", False)
            and retry.ended_with_its_job(task.past_attempts)
            and not self._state.jobs[task.history[-1][0]].gone
        )

    def _admit(self, tasks: Tasks) -> None:
        """Queue open tasks that have the same facts. Most have no past and wait for nothing."""
        facts = tasks[0].facts
        if (
            facts.has_history
            or not facts.is_plain
            or self._dependencies.is_halted(tasks[0])
            or self._is_involved(tasks, self._state.table.predecessors)
        ):
            for task in tasks:
                self.review(task, first=facts.has_history)
        else:
            self._ready.extend(tasks)

    def _remove_all(self, tasks: Tasks) -> None:
        """Forget settled tasks. Most have succeeded, and leave nothing to be done."""
        awaited = self._dependencies.awaited, self._predecessors.awaited
        if tasks[0].status is not DONE or self._is_involved(tasks, *awaited):
            for task in tasks:
                self._remove(task)

    def _is_involved(self, tasks: Tasks, *others: Mapping[Key, object]) -> bool:
        places = [place.keys() for place in (self._holders, *others) if place]
        keys = tasks.keys() if places else []
        return self._ready.has_any(tasks) or not all(place.isdisjoint(keys) for place in places)

    def _remove(self, task: Task) -> None:
        self._ready.discard(task)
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
