"""Tasks that start only once older ones have ended, since both may write the same files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from hpcdispatch.journal.records import Key
from hpcdispatch.journal.state import OPEN, RunState, Task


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
