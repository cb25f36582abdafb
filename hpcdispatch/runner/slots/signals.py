"""A slot's signal handling, and its wait for a signal that is still on its way.

Batch systems signal a job's steps one by one, and the processes of each step one by one, often
children first. So a program may end of a signal that has yet to reach its slot.
"""

import functools
import os
import resource
import signal
import threading
from contextlib import suppress

import psutil

from hpcdispatch.processes import wait_until_asleep
from hpcdispatch.schedulers import BATCH_SYSTEMS
from hpcdispatch.tasks.context import MAX_SIGNAL_DELAY

_WAIT_SHARE = 0.02


def signal_wait(seconds: float) -> float:
    """How long to wait for a signal after work of so many seconds."""
    return min(_WAIT_SHARE * seconds, MAX_SIGNAL_DELAY)


def is_in_batch_job() -> bool:
    return any(batch.job_id_variable in os.environ for batch in BATCH_SYSTEMS)


def wait_for_daemon() -> None:
    """Wait until the batch system's daemon above us sleeps. By then it has sent all its signals."""
    if pid := _daemon():
        wait_until_asleep(pid, MAX_SIGNAL_DELAY)


@functools.cache
def _daemon() -> int | None:
    names = {batch.node_daemon for batch in BATCH_SYSTEMS}
    with suppress(psutil.Error, OSError):  # A site or a container may hide it.
        return next((p.pid for p in psutil.Process().parents() if p.name() in names), None)
    return None


def outlive(*_: object) -> None:
    """A handler that does nothing. Unlike SIG_IGN, it is not passed on to programs."""


class _Signals:
    """TERM kills an ordinary task, and warns one that can save."""

    def __init__(self) -> None:
        self._catches_termination = False
        self._child_faults = 0
        self._forking = threading.local()

    def may_have_gone_unseen(self) -> bool:
        """Whether, since the last call, a finished child or the task's handler may have had one."""
        earlier = self._child_faults
        self._child_faults = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        has_handler = signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, outlive)
        return has_handler or self._child_faults != earlier

    def outlive_termination(self) -> bool:
        """Returns whether this call has made it so."""
        if self._catches_termination or threading.current_thread() is not threading.main_thread():
            return False
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, outlive)
            self._catches_termination = True
        return self._catches_termination

    def restore_termination(self) -> None:
        if self._catches_termination:
            self._catches_termination = False
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def hold_termination(self) -> None:
        """Block TERM across a fork, or our handler would swallow an early one in the child."""
        if self._catches_termination:
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            self._forking.holds = signal.SIGTERM not in blocked

    def release_termination(self) -> None:
        if vars(self._forking).pop("holds", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


signals = _Signals()
# multiprocessing ends its workers with TERM.
os.register_at_fork(
    before=signals.hold_termination,
    after_in_parent=signals.release_termination,
    after_in_child=signals.restore_termination,
)
os.register_at_fork(after_in_child=signals.release_termination)
