"""Tasks that wait for other tasks. The work done here is linear in the number of edges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from hpcdispatch.journal.records import Key, Verdict
from hpcdispatch.journal.state import OPEN, RunState, Status, Task

_HOPELESS = (Status.FAILED, Status.CANCELLED, Status.REPLACED)


@dataclass(eq=False)
class _Gate:
    """One list of dependencies, which the tasks of a sweep share."""

    keys: list[Key]
    unmet: set[Key]
    tasks: list[Task] = field(default_factory=list)


class Hopeless(Exception):
    """A task can never run. The message says which other one is the cause."""


class Dependencies:
    def __init__(self, state: RunState) -> None:
        #: Dependencies that no journal has shown yet.
        self.unknown: set[Key] = set()
        self._state = state
        self._gates: dict[int, _Gate] = {}
        self.awaited: defaultdict[Key, list[_Gate]] = defaultdict(list)
        self._last_met: list[Key] | None = None
        self._last_hopeless: tuple[list[Key], Task] | None = None
        #: The failed task that stops each graph that was run without `keep_going`.
        self._halted_by: dict[str, Task] = {}

    def are_met(self, task: Task) -> bool:
        """If not, `settled` gives the task back when it is worth asking again."""
        if self._halted_by and self.is_halted(task):
            culprit = self._halted_by[self._halt_group(task)]
            raise Hopeless(self._explain(culprit, "Its graph stopped at"))
        details = task.details
        for keys in (task.origin.after, *((details.needs, details.makers) if details else ())):
            if keys and (gate := self._gate(keys)):
                gate.tasks.append(task)
                return False
        return True

    def settled(self, task: Task) -> list[Task]:
        """The tasks for which that changes something."""
        affected: list[Task] = []
        for gate in self.awaited.pop(task.key, ()):
            gate.unmet.discard(task.key)
            is_decided = task.status is not Status.DONE or not gate.unmet
            if is_decided and self._gates.get(id(gate.keys)) is gate:
                affected += self._gates.pop(id(gate.keys)).tasks
        group = self._halt_group(task) if task.status is Status.FAILED else ""
        if group and not self.is_halted(task):
            self._halted_by[group] = task
            affected += (t for t in self._state.tasks.values() if self._halt_group(t) == group)
        return affected

    def is_halted(self, task: Task) -> bool:
        culprit = self._halted_by.get(self._halt_group(task))
        return bool(culprit and culprit.status is Status.FAILED)

    def give_up_on_unknown(self) -> list[Task]:
        """The tasks that wait for a record that was lost."""
        gates = [
            gate
            for key in self.unknown
            if not self._is_known(key)
            for gate in self.awaited.pop(key, ())
        ]
        self.unknown.clear()
        return [
            task for gate in gates if self._gates.pop(id(gate.keys), None) for task in gate.tasks
        ]

    def _is_known(self, key: Key) -> bool:
        return key in self._state.tasks and self._state.tasks[key].status is not Status.UNKNOWN

    def _halt_group(self, task: Task) -> str:
        submission = self._state.submissions.get(task.submission)
        return submission.halt_group if submission else ""

    def _gate(self, keys: list[Key]) -> _Gate | None:
        """None if all are done. Tasks that share a list come in a row, so the last answers stay."""
        if keys is self._last_met:
            return None
        if gate := self._gates.get(id(keys)):
            return gate
        last = self._last_hopeless
        if last and last[0] is keys and last[1].status in _HOPELESS:
            raise Hopeless(self._explain(last[1], "It needs"))
        unmet = set()
        for key in keys:
            needed = self._state.tasks.get(key)
            if needed and needed.status in _HOPELESS:
                self._last_hopeless = keys, needed
                raise Hopeless(self._explain(needed, "It needs"))
            if not (needed and needed.status is Status.DONE):
                unmet.add(key)
        if not unmet:
            self._last_met = keys if len(keys) > 2 else self._last_met
            return None
        gate = self._gates[id(keys)] = _Gate(keys, unmet)
        for key in unmet:
            self.awaited[key].append(gate)
            if not self._is_known(key):
                self.unknown.add(key)
        return gate

    def _explain(self, culprit: Task, relation: str) -> str:
        outcome = culprit.outcome if culprit.status is Status.FAILED else None
        if outcome and outcome.verdict is Verdict.DEPENDENCY_FAILED and outcome.error:
            return outcome.error
        name = culprit.details and culprit.details.node
        name = name or self._state.submissions[culprit.submission].name
        fate = (
            f"failed: {(outcome.error or '')[:300]}" if outcome else f"was {culprit.status.value}."
        )
        return f"{relation} {name!r} (task {culprit.key.hex()[:10]}), which {fate}"


class Predecessors:
    def __init__(self, state: RunState, held: Container[Key]) -> None:
        """`held` has the tasks that are on a node. A cancelled one runs until its node drops it."""
        self._state, self._held = state, held
        #: For a predecessor, the tasks that wait for it next.
        self.awaited: defaultdict[Key, dict[Task, None]] = defaultdict(dict)
        #: Those of them that may have ended.
        self.ended: set[Key] = set()
        #: By the id of a list that tasks share: that list, and how many in it have yet to end.
        self._left: dict[int, tuple[object, int]] = {}

    def have_ended(self, task: Task) -> bool:
        """If not, `take_released` gives the task back when it is worth asking again."""
        if not (earlier := self._state.predecessors.get(task.key)):
            return True
        _, left = self._left.get(id(earlier), (earlier, len(earlier)))
        while left and self._has_ended(*earlier[left - 1]):
            left -= 1
        self._left[id(earlier)] = earlier, left
        if left:
            self.awaited[earlier[left - 1][0]][task] = None
        return not left

    def _has_ended(self, key: Key, round_: int) -> bool:
        task = self._state.tasks.get(key)
        if not task or task.round > round_:
            return True
        return task.status is not OPEN and key not in self._held

    def notice(self, key: Key) -> None:
        """The task has settled, or has left a node."""
        if key in self.awaited:
            self.ended.add(key)

    def take_released(self) -> list[Task]:
        ended, self.ended = self.ended, set()
        return [task for key in sorted(ended) for task in self.awaited.pop(key, ())]
