"""The signals that a job gets, and which of its processes they reach.

A scheduler sends a signal to the job's script, to its steps, or to every process. Tasks are to hear
it once, so the runner must know which. Idle processes tell it, by dying: those of a step that the
job's script has started, and a child of the runner.
"""

import os
import signal
import subprocess

from hpcdispatch.processes import Child, has_ended
from hpcdispatch.runner.deadline import Deadline

#: For a signal to reach all the processes that it is going to.
SPREAD = 0.3
_SIGNALS = (int(signal.SIGTERM), int(signal.SIGUSR1))


class JobSignals:
    def __init__(self, deadline: Deadline) -> None:
        pids = map(int, os.environ.get("HPCDISPATCH_IDLE_STEP", "").split())
        #: For each signal, the process of the idle step that dies of it. A container may hide them.
        self.idle_step = {n: p for n, p in zip(_SIGNALS, pids, strict=False) if not has_ended(p)}
        self.reached_steps: set[int] = set()
        self.reached_all: set[int] = set()
        self._received: list[int] = []
        for number in _SIGNALS:
            signal.signal(number, lambda number, _: self._received.append(number))
        signal.signal(signal.SIGCONT, deadline.note_continued)
        self._parent, self._idle_child = os.getppid(), _start_idle_child()
        #: For slots to look at, since the runner may be a tick late. It stays that of a child that
        #: has died of the job's signal, and is 0 where there is no /proc.
        self.idle_pid = 0 if has_ended(pid := self._idle_child.process.pid) else pid

    def take(self) -> list[int]:
        """The signals since the last call. The end of the job's script counts as a TERM."""
        if (status := self._idle_child.reap()) is not None:
            self.reached_all.add(-status)
            self.close()
            self._idle_child = _start_idle_child()
            if -status in _SIGNALS:
                self._received.append(-status)
            elif self.idle_pid:
                self.idle_pid = self._idle_child.process.pid
        if os.getppid() != self._parent:
            self._parent = os.getppid()
            self._received.append(signal.SIGTERM)
        for number, pid in self.idle_step.items():
            if number not in self.reached_steps and has_ended(pid):
                self.reached_steps.add(number)
                self._received.append(number)
        return [self._received.pop(0) for _ in range(len(self._received))]

    def close(self) -> None:
        with self._idle_child.process:
            self._idle_child.kill()


def _start_idle_child() -> Child:
    return Child(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE)
