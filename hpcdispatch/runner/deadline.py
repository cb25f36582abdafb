"""When a node's job ends. The scheduler may change its limit, and does not count suspensions."""

import math
import time

#: A loop that stands still for longer than this, and is then continued, was suspended.
_SHORTEST_SUSPENSION = 1.0
#: The least that running tasks get when the limit is cut.
_SHORTEST_NOTICE = 7.0


class Deadline:
    """The job's limit, and a clock that stands still while the job is suspended."""

    def __init__(self, started_at: float, used: float, limit: float, warning: float | None) -> None:
        """At `started_at`, on the monotonic clock, the job had `used` so much of its `limit`."""
        self.limit, self.suspended = limit, 0.0
        self._started_at, self._used, self._asked_warning = started_at, used, warning
        self._read_at, self._earliest_end = time.monotonic(), -math.inf

    def now(self) -> float:
        self._read_at = time.monotonic()
        return self._read_at - self.suspended

    def note_continued(self, *_: object) -> None:
        """The handler of SIGCONT."""
        if (gap := time.monotonic() - self._read_at) > _SHORTEST_SUSPENSION:
            self.suspended += gap
            self._read_at += gap

    def change_limit(self, limit: float) -> None:
        if limit != self.limit:
            self.limit, self._earliest_end = limit, self.now() + _SHORTEST_NOTICE

    @property
    def _span(self) -> float:
        return self.limit - self._used

    @property
    def _warning(self) -> float:
        if self._asked_warning is None:
            return min(max(self._span / 10, 10), 300, self._span / 2)
        return self._asked_warning if self._asked_warning < self.limit else self._span / 2

    @property
    def warn_at(self) -> float:
        """When to start no more tasks."""
        return self._started_at + self._span - max(self._warning, 2)

    @property
    def notice(self) -> float:
        """How long running tasks have after a warning."""
        return max(self._warning, 2) - min(max(self._warning * 0.4, 1.5), 30)

    @property
    def leave_at(self) -> float:
        """When to end the tasks that still run."""
        return max(self.warn_at + self.notice, self._earliest_end)
