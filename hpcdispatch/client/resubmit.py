"""Adding stored tasks again, for `resume`: in a new round, or as new tasks in their place."""

import itertools
import pickle
import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from hpcdispatch.client.client import Client
from hpcdispatch.client.moves import moved_details
from hpcdispatch.client.submit.buffer import TaskBuffer
from hpcdispatch.journal import records as r
from hpcdispatch.journal.directory import Blobs
from hpcdispatch.journal.task import OPEN, Task, Tasks
from hpcdispatch.tasks.keys import next_generation

_BEFORE_A_KEY = pickle.SHORT_BINBYTES + bytes([r.KEY_BYTES])


class Resubmitter:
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
            self._copies[id(new)] = replace(new, id=id_, origin=old.origin_client)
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
