"""How many tasks go to a slot at once, how many wait on the node, and how often it replies."""

import math

from hpcdispatch.engines.messages import SHORTEST_INTERVAL
from hpcdispatch.runner.slots.handle import MAX_BATCH

#: The time that a batch should take.
BATCH_SECONDS = 0.1
#: Intervals between exchanges that the prefetched tasks should bridge.
_PREFETCH_INTERVALS = 3
_MEMORY = 0.7
_TOLERATED_IDLENESS = 0.02


class BatchSizer:
    """Chooses the size of batches and of the prefetch from how long the last tasks took."""

    def __init__(self) -> None:
        self.batch_size = 1
        self._task_seconds = math.inf
        self._recent_tasks = self._recent_seconds = 0.0

    def learn(self, tasks: int, seconds: float) -> None:
        if not tasks:
            return
        latest = max(seconds / tasks, 1e-7)
        self._recent_tasks = _MEMORY * self._recent_tasks + tasks
        self._recent_seconds = _MEMORY * self._recent_seconds + seconds
        self._task_seconds = max(latest, self._recent_seconds / self._recent_tasks)
        # Growing by steps limits the harm when a few quick tasks are followed by slow ones.
        fitting = int(BATCH_SECONDS / latest)
        self.batch_size = max(1, min(fitting, 8 * max(tasks, self.batch_size // 8), MAX_BATCH))

    def prefetch_count(self, slots: int, interval: float) -> int:
        """How many tasks should wait on the node. Long ones are better left to other nodes."""
        per_slot = min(interval / self._task_seconds, self.batch_size)
        return int(slots * per_slot * _PREFETCH_INTERVALS)


def reply_gap(interval: float, idle_share: float) -> float:
    """The least time between a node's replies. The more of it is idle, the sooner it asks."""
    if not idle_share:
        return interval
    return (interval - SHORTEST_INTERVAL) * min(1, _TOLERATED_IDLENESS / idle_share)
