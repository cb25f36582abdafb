"""The engine's head, which starts in the background while the first jobs are submitted."""

import time
from concurrent.futures import Future, wait
from typing import NamedTuple

from hpcdispatch.engines import load_engine
from hpcdispatch.engines.addresses import LOOPBACK, head_hosts
from hpcdispatch.engines.base import ClusterHead, EngineError, Head, HeadConfig
from hpcdispatch.events import EventLog
from hpcdispatch.journal.lease import HeadAddress, HeldLease
from hpcdispatch.journal.state import RunState
from hpcdispatch.schedulers import limits_of
from hpcdispatch.timers import WakeUp, in_background

#: Short enough that a manager which gives up counts among those that die young.
_MAX_START_SECONDS = 300


class _Plan(NamedTuple):
    backend: str
    interface: str | None
    is_loopback: bool


class HeadServer:
    """The head of Dask or Ray, in the manager's process or as its child."""

    def __init__(
        self,
        held_lease: HeldLease,
        state: RunState,
        events: EventLog,
        wake: WakeUp,
        is_in_job: bool,
    ) -> None:
        self._held_lease, self._state, self._events, self._wake = held_lease, state, events, wake
        self._is_in_job = is_in_job
        self._head: Future[Head | ClusterHead] | None = None
        self._plan: _Plan | None = None
        self._deadline = 0.0

    def _wanted(self) -> _Plan:
        settings = self._state.settings
        # After a takeover we are on a compute node, and the option was meant for the login node.
        is_displaced = self._is_in_job and settings.manager == "here"
        interface = None if is_displaced else settings.head_interface
        is_loopback = all(limits_of(pool).is_loopback for pool in self._state.current_pools)
        return _Plan(settings.backend, interface, is_loopback)

    @property
    def has_head(self) -> bool:
        return self._head is not None

    @property
    def is_outdated(self) -> bool:
        """Whether a client has asked for another kind of head, which takes another manager."""
        return self.has_head and self._plan != self._wanted()

    def head(self) -> Head | ClusterHead | None:
        """The head, or None until there is work and it has started. Raises what its start did."""
        # Out of memory, a thread may die unnoticed and leave the start waiting for ever.
        timeout = min(10 * self._state.settings.takeover_after, _MAX_START_SECONDS)
        if not self._head and self._state.has_work:
            self._plan = plan = self._wanted()
            self._deadline = time.monotonic() + timeout
            self._head = in_background(lambda: self._start(plan), self._wake)
        if not (started := self._head):
            return None
        if not started.done():
            if time.monotonic() > self._deadline:
                raise EngineError(f"The head of Dask or Ray did not start within {timeout:g} s")
            return None
        if started.exception():
            self._head = None
        return started.result()

    def _start(self, plan: _Plan) -> Head | ClusterHead:
        is_private = plan.is_loopback and not plan.interface
        hosts = [LOOPBACK] if is_private else head_hosts(plan.interface)
        scaled, size = self._state.scaled, self._state.current_pools[0].size
        credential = self._held_lease.lease.credential
        has_dashboard = bool(scaled and scaled.dashboard)
        engine = load_engine(plan.backend, for_cluster=bool(scaled))
        head = engine.start_head(HeadConfig(hosts, credential, size, has_dashboard))
        dashboard = head.dashboard if isinstance(head, ClusterHead) else None
        self._held_lease.announce(contact=HeadAddress(plan.backend, head.addresses, dashboard))
        self._events.info("head started", backend=plan.backend, addresses=head.addresses)
        return head

    def close(self) -> None:
        if head := self._head:
            while not head.done() and time.monotonic() < self._deadline:
                wait([head], 1)  # The watchdog would take one long wait for a hang.
            if head.done() and not head.exception():
                head.result().close()
