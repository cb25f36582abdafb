"""Carrying errands to the queues, and bringing their answers back."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress

from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Pool
from hpcdispatch.manager.core.messages import Cancel, Errand, Find, Poll, Submit
from hpcdispatch.schedulers import queue_of
from hpcdispatch.schedulers.queue import Queue, QueueError
from hpcdispatch.timers import in_background
from hpcdispatch.variables import with_marks


class Courier:
    def __init__(
        self, directory: RunDirectory, pools: Mapping[str, Pool], wake: Callable[[], None]
    ) -> None:
        self._directory, self._pools, self._wake = directory, pools, wake
        # Jobs inherit this, and should not see what an engine adds later.
        self._environ = with_marks(os.environ)
        self._queues: dict[str, Queue] = {}
        self._under_way: dict[Future[object], Errand] = {}

    @property
    def is_idle(self) -> bool:
        return not self._under_way

    def send(self, errand: Errand) -> None:
        self._under_way[in_background(lambda: self.run(errand), self._wake)] = errand

    def answers(self) -> Iterator[tuple[Errand, object]]:
        for answer in [each for each in self._under_way if each.done()]:
            yield self._under_way.pop(answer), answer.result()

    def run(self, errand: Errand) -> object:
        """What the queue's method returned, or the QueueError that it raised."""
        jobs = errand.jobs if isinstance(errand, Poll | Cancel) else [errand.job]
        pool, ids = self._pools[jobs[0].pool], [job.id for job in jobs if job.id]
        if pool.id not in self._queues:
            self._queues[pool.id] = queue_of(pool, self._directory, self._environ)
        queue = self._queues[pool.id]
        try:
            match errand:
                case Submit(job, after_id):
                    with suppress(OSError):  # The job would make it, but NFS would show that late.
                        self._directory.job(job.name).path.mkdir(mode=0o700)
                    return queue.submit(job.name, pool.script, after_id)
                case Find(job):
                    return queue.find(job.name)
                case Poll():
                    return queue.poll(ids)
                case Cancel():
                    for job in jobs:
                        self._directory.job(job.name).mark_cancelled()
                    queue.cancel(ids)
                    return None
        except QueueError as error:
            return error
