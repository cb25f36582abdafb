"""Carrying out the core's requests to the queues."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress

from hpcdispatch.file_io import make_folder
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Pool
from hpcdispatch.manager.core.messages import Answer, Cancel, Find, Poll, QueueRequest, Submit
from hpcdispatch.schedulers import explained, queue_of
from hpcdispatch.schedulers.queue import Queue, QueueError
from hpcdispatch.schedulers.script import named
from hpcdispatch.tasks.variables import with_marks
from hpcdispatch.timers import WakeUp, in_background


class SchedulerClient:
    """Runs each request in a thread of its own, so that one that hangs holds up nothing."""

    def __init__(self, directory: RunDirectory, pools: Mapping[str, Pool], wake: WakeUp) -> None:
        self._directory, self._pools, self._wake = directory, pools, wake
        # Jobs inherit this, and should not see what an engine adds later.
        self._environ = with_marks(os.environ)
        self._queues: dict[str, Queue] = {}
        self._under_way: dict[Future[object], QueueRequest] = {}

    @property
    def is_idle(self) -> bool:
        return not self._under_way

    def send(self, request: QueueRequest) -> None:
        self._under_way[in_background(lambda: self.run(request), self._wake)] = request

    def answers(self) -> Iterator[Answer]:
        for answer in [each for each in self._under_way if each.done()]:
            yield Answer(self._under_way.pop(answer), answer.result())

    def run(self, request: QueueRequest) -> object:
        """What the queue's method returned, or the QueueError that it raised."""
        jobs = request.jobs if isinstance(request, Poll | Cancel) else [request.job]
        pool, ids = self._pools[jobs[0].pool], [job.id for job in jobs if job.id]
        if pool.id not in self._queues:
            self._queues[pool.id] = queue_of(pool, self._directory, self._environ)
        queue = self._queues[pool.id]
        try:
            match request:
                case Submit(job, after_id):
                    with suppress(OSError):  # The job would make it, but NFS would show that late.
                        make_folder(self._directory.job(job.name).path)
                    return queue.submit(
                        job.name, named(pool.script, job.name), after_id, job.avoids
                    )
                case Find(job):
                    return queue.find(job.name)
                case Poll():
                    reports = queue.poll(ids)
                    return {
                        job.id: explained(reports[job.id], self._directory, job)
                        for job in jobs
                        if job.id in reports
                    }
                case Cancel():
                    for job in jobs:
                        self._directory.job(job.name).mark_cancelled()
                    queue.cancel(ids)
                    return None
        except QueueError as error:
            return error
