"""How many tasks to hand a slot at once, judged from how long the last ones took."""

import math

from hpcdispatch.runner.slot import MAX_BATCH

#: The time that a batch should take.
BATCH_SECONDS = 0.1
#: Batches to keep in store for each slot, to bridge the wait for the next exchange.
_SPARE_BATCHES = 3


class Pace:
    def __init__(self) -> None:
        self.batch_size = 1
        self._task_seconds = math.inf

    def learn(self, tasks: int, seconds: float) -> None:
        if not tasks:
            return
        self._task_seconds = max(seconds / tasks, 1e-7)
        # Growing by steps limits the harm when a few quick tasks are followed by slow ones.
        fitting = int(BATCH_SECONDS / self._task_seconds)
        self.batch_size = max(1, min(fitting, 8 * max(tasks, self.batch_size // 8), MAX_BATCH))

    def spare_tasks(self, slots: int) -> int:
        """How many tasks should wait on the node. Long ones are better left to other nodes."""
        per_slot = min(BATCH_SECONDS / self._task_seconds, self.batch_size)
        return int(slots * per_slot * _SPARE_BATCHES)
