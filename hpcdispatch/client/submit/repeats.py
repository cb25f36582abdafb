"""Counting equal calls, each of which is a task of its own."""

from hpcdispatch.journal.records import Key
from hpcdispatch.journal.task import Status, Task, Tasks, TaskSet

_UNKNOWN = Status.UNKNOWN


class CallCounts:
    """How often each call was made. A call is known by its key and the first task that it made."""

    def __init__(self) -> None:
        self._once = TaskSet()
        #: For a call that was repeated, or whose task has yet to get its final number.
        self._by_key: dict[Key, int] = {}

    def get(self, key: Key, first: Task | None) -> int:
        """`first` is None for a task that is yet to be journalled."""
        if key in self._by_key:
            return self._by_key[key]
        return 1 if first is None or first.number in self._once else 0

    def count(self, key: Key, first: Task | None) -> int:
        """Count a call. Returns how many there were before."""
        if (earlier := self.get(key, first)) or not first or first.status is _UNKNOWN:
            self._by_key[key] = earlier + 1
        else:
            self._once.add(first.number)
        return earlier

    def count_if_first(self, key: Key, first: Task) -> bool:
        return key not in self._by_key and self._once.add(first.number)

    def count_new(self, tasks: Tasks) -> None:
        self._once.update(tasks.numbers)
