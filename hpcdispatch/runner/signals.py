"""The signals that a job gets, and which of its processes they reach.

A scheduler sends a signal to the job's script, to its steps, or to every process. Tasks are to hear
it once, so the runner must know which. Two idle processes tell it, by dying: one that is a step of
its own, and one that is only a child of the runner.
"""

import os
import signal
import subprocess

from hpcdispatch.processes import Child, has_ended
from hpcdispatch.runner.deadline import Deadline

#: For a signal to reach all the processes that it is going to.
SPREAD = 0.3


class JobSignals:
    def __init__(self, deadline: Deadline) -> None:
        #: The process of the idle step, or zero. In a container we may be unable to see it.
        self.idle_step = int(os.environ.get("HPCDISPATCH_IDLE_STEP") or 0)
        if self.idle_step and has_ended(self.idle_step):
            self.idle_step = 0
        self.reached_steps = False
        self.reached_all: set[int] = set()
        self._received: list[int] = []
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._received.append(number))
        signal.signal(signal.SIGCONT, deadline.note_continued)
        self._parent, self._idle_child = os.getppid(), _start_idle_child()

    def take(self) -> list[int]:
        """The signals since the last call. The end of the script or of the idle step is a TERM."""
        if (status := self._idle_child.reap()) is not None:
            self.reached_all.add(-status)
            self.close()
            self._idle_child = _start_idle_child()
        if os.getppid() != self._parent:
            self._parent = os.getppid()
            self._received.append(signal.SIGTERM)
        if self.idle_step and not self.reached_steps and has_ended(self.idle_step):
            self.reached_steps = True
            self._received.append(signal.SIGTERM)
        return [self._received.pop(0) for _ in range(len(self._received))]

    def close(self) -> None:
        with self._idle_child.process:
            self._idle_child.kill()


def _start_idle_child() -> Child:
    return Child(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE)
