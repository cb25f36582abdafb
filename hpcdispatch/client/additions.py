"""Gathering tasks into records."""

from __future__ import annotations

from hpcdispatch.journal.records import Added, Arguments, Details, Key, SubmissionId

#: The most tasks in one record.
CHUNK = 2000


class Additions:
    """The order is kept, so that no reader meets a task before its dependencies."""

    def __init__(self) -> None:
        self.records: list[Added] = []

    def add(
        self,
        submission: SubmissionId,
        round_: int,
        after: list[Key] | None,
        key: Key,
        arguments: Arguments,
        details: Details | None,
    ) -> None:
        last = self.records[-1] if self.records else None
        if not (
            last
            and (last.submission, last.round) == (submission, round_)
            and last.after is after
            and len(last.keys) < CHUNK
        ):
            self.records.append(last := Added(submission, round_, [], [], None, after))
        if details and last.details is None:
            last.details = [None] * len(last.keys)
        if last.details is not None:
            last.details.append(details)
        last.keys.append(key)
        last.arguments.append(arguments)
