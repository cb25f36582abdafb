"""Tasks that wait for other tasks. The work done here is linear in the number of edges."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from hpcdispatch.journal.records import Key, Verdict
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import OPEN, UNSUCCESSFUL, Status, Task
from hpcdispatch.journal.task_table import TaskTable


@dataclass(eq=False)
class _WaitList:
    """One list of dependencies, which the tasks of a sweep share."""

    keys: list[Key]
    unmet: set[Key]
    tasks: list[Task] = field(default_factory=list)


class UnmetDependency(Exception):
    """A task can never run. The message says which other one is the cause."""


class Dependencies:
    """Tasks that need the results or the files of other tasks."""

    def __init__(self, state: RunState) -> None:
        #: Dependencies that no journal has shown yet.
        self.unknown: set[Key] = set()
        self._state = state
        self._wait_lists: dict[int, _WaitList] = {}
        self.awaited: defaultdict[Key, list[_WaitList]] = defaultdict(list)
        self._last_met: list[Key] | None = None
        self._last_failure: tuple[list[Key], Task] | None = None
        #: The failed task that stops each graph that was run without `keep_going`.
        self._halted_by: dict[str, Task] = {}

    def are_met(self, task: Task) -> bool:
        """Whether all are done. If not, `settled` returns the task when to ask again."""
        if self._halted_by and self.is_halted(task):
            cause = self._halted_by[self._halt_group(task)]
            raise UnmetDependency(self._explain(cause, "Its graph stopped at"))
        details = task.details
        for keys in (task.after, *((details.needs, details.makers) if details else ())):
            if keys and (wait_list := self._wait_list(keys)):
                wait_list.tasks.append(task)
                return False
        return True

    def settled(self, task: Task) -> list[Task]:
        """The tasks for which that changes something."""
        affected: list[Task] = []
        for wait_list in self.awaited.pop(task.key, ()):
            wait_list.unmet.discard(task.key)
            is_decided = task.status is not Status.DONE or not wait_list.unmet
            if is_decided and self._wait_lists.get(id(wait_list.keys)) is wait_list:
                affected += self._wait_lists.pop(id(wait_list.keys)).tasks
        group = self._halt_group(task) if task.status is Status.FAILED else ""
        if group and not self.is_halted(task):
            self._halted_by[group] = task
            ids = {id_ for id_, s in self._state.submissions.items() if s.halt_group == group}
            affected += self._state.table.of_submissions(ids, OPEN)
        return affected

    def is_halted(self, task: Task) -> bool:
        cause = self._halted_by.get(self._halt_group(task))
        return bool(cause and cause.status is Status.FAILED)

    def give_up_on_unknown(self) -> list[Task]:
        """The tasks that wait for a record that was lost."""
        lost = (key for key in self.unknown if not self._is_known(key))
        wait_lists = [each for key in lost for each in self.awaited.pop(key, ())]
        self.unknown.clear()
        undecided = (each for each in wait_lists if self._wait_lists.pop(id(each.keys), None))
        return [task for each in undecided for task in each.tasks]

    def _is_known(self, key: Key) -> bool:
        return key in self._state.table and self._state.table[key].status is not Status.UNKNOWN

    def _halt_group(self, task: Task) -> str:
        submission = self._state.submissions.get(task.submission)
        return submission.halt_group if submission else ""

    def _wait_list(self, keys: list[Key]) -> _WaitList | None:
        """The wait list for these keys, or None if all are done. The last answers are cached."""
        if keys is self._last_met:
            return None
        if wait_list := self._wait_lists.get(id(keys)):
            return wait_list
        last = self._last_failure
        if last and last[0] is keys and last[1].status in UNSUCCESSFUL:
            raise UnmetDependency(self._explain(last[1], "It needs"))
        unmet = set()
        for key in keys:
            needed = self._state.table.get(key)
            if needed and needed.status in UNSUCCESSFUL:
                self._last_failure = keys, needed
                raise UnmetDependency(self._explain(needed, "It needs"))
            if not (needed and needed.status is Status.DONE):
                unmet.add(key)
        if not unmet:
            self._last_met = keys if len(keys) > 2 else self._last_met
            return None
        wait_list = self._wait_lists[id(keys)] = _WaitList(keys, unmet)
        for key in unmet:
            self.awaited[key].append(wait_list)
            if not self._is_known(key):
                self.unknown.add(key)
        return wait_list

    def _explain(self, cause: Task, relation: str) -> str:
        outcome = cause.outcome if cause.status is Status.FAILED else None
        if outcome and outcome.verdict is Verdict.DEPENDENCY_FAILED and outcome.error:
            return outcome.error
        name = cause.details and cause.details.node
        name = name or self._state.submissions[cause.submission].name
        word = "forgotten" if cause.facts.is_forgotten else cause.status.value
        fate = f"failed: {(outcome.error or '')[:300]}" if outcome else f"was {word}."
        return f"{relation} {name!r} (task {cause.key.hex()[:10]}), which {fate}"


class Predecessors:
    """Tasks that start only once older ones have ended, since both may write the same files."""

    def __init__(self, table: TaskTable, held: Container[Key]) -> None:
        """`held` has the tasks that are on a node. A cancelled one runs until its node drops it."""
        self._table, self._held = table, held
        #: For a predecessor, the tasks that wait for it next.
        self.awaited: defaultdict[Key, dict[Task, None]] = defaultdict(dict)
        #: Those of them that may have ended.
        self.ended: set[Key] = set()
        #: By the id of a list that tasks share: that list, and how many in it have yet to end.
        self._left: dict[int, tuple[object, int]] = {}

    def have_ended(self, task: Task) -> bool:
        """Whether all have ended. If not, `take_released` returns the task when to ask again."""
        if not (earlier := self._table.predecessors.get(task.key)):
            return True
        _, left = self._left.get(id(earlier), (earlier, len(earlier)))
        while left and self._has_ended(*earlier[left - 1]):
            left -= 1
        self._left[id(earlier)] = earlier, left
        if left:
            self.awaited[earlier[left - 1][0]][task] = None
        return not left

    def _has_ended(self, key: Key, round_: int) -> bool:
        task = self._table.get(key)
        if not task or task.round > round_:
            return True
        return task.status is not OPEN and key not in self._held

    def notice(self, key: Key) -> None:
        """Note that the task has settled, or has left a node."""
        if key in self.awaited:
            self.ended.add(key)

    def take_released(self) -> list[Task]:
        ended, self.ended = self.ended, set()
        return [task for key in sorted(ended) for task in self.awaited.pop(key, ())]
