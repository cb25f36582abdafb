"""Gathering tasks into records."""

from hpcdispatch.journal.records import Added, Arguments, Details, Key, SubmissionId, size_of

#: About the most that one record should hold, counting a hundred bytes for a task's other parts.
_RECORD_BYTES = 2**18
_NONE = Added((0, 0), -1, [], [])


class TaskBuffer:
    """The order is kept, so that no reader meets a task before its dependencies."""

    def __init__(self) -> None:
        self._records: list[Added] = []
        self._last = _NONE
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._records)

    def add(
        self,
        submission: SubmissionId,
        round_: int,
        after: list[Key] | None,
        key: Key,
        arguments: Arguments,
        details: Details | None,
    ) -> bool:
        """Returns whether it is time to `take`."""
        last = self._last
        if last.submission != submission or last.round != round_ or last.after is not after:
            self._records.append(last := Added(submission, round_, [], [], None, after))
            self._last = last
        if details or last.details:
            last.details = last.details or [None] * len(last.keys)
            last.details.append(details)
        last.keys.append(key)
        last.arguments.append(arguments)
        self._bytes += 100 + size_of(arguments)
        return self._bytes > _RECORD_BYTES

    def take(self) -> list[Added]:
        records, self._records, self._last, self._bytes = self._records, [], _NONE, 0
        return records
