"""Cancelling the unfinished children of a task that has ended."""

from hpcdispatch.journal.records import Key, Withdrawn
from hpcdispatch.journal.task import OPEN, SETTLED, UNSUCCESSFUL, Tasks
from hpcdispatch.manager.core.recorder import Recorder


class Orphans:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._state, self._table = recorder, recorder.state, recorder.state.table

    def withdraw(self, *changes: Tasks) -> None:
        """Look at tasks that have changed. Either a parent's end or its child may show first."""
        if not self._table.children:
            return
        ended: set[Key] = set()
        for tasks in changes:
            ended |= self._table.children.keys() & tasks.with_status(*SETTLED).keys()
            for id_ in tasks.with_status(OPEN).submissions():
                attempt = self._state.submissions[id_].parent
                # A finished parent's failed child may still be resumed.
                parent = attempt and self._table.get(attempt.key)
                if parent and parent.status in UNSUCCESSFUL:
                    ended.add(parent.key)
        for chunk in self._table.children_of(ended, OPEN)[::-1].chunks():
            self._recorder.record(Withdrawn([(task.key, task.round) for task in chunk], 0))
