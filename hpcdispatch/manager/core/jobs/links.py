"""Telling the user of nodes that do not answer over the network."""

import math

from hpcdispatch.manager.core.jobs.lifecycle import TrackedJob
from hpcdispatch.manager.core.jobs.tracker import JobTracker
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.nodes import Node

#: A node replies every few seconds. An engine's worker may take a minute to start.
_LATE, _LATE_AT_FIRST = 25.0, 90.0
_REPEAT_AFTER = 600.0


class LinkMonitor:
    """Decides nothing: a node that lives is waited for, and `exits` gives up a silent one."""

    def __init__(self, recorder: Recorder, tracker: JobTracker) -> None:
        self._recorder, self._state, self._tracker = recorder, recorder.state, tracker
        self._told_at = -math.inf
        self._told_of: Node | None = None

    def step(self, now: float) -> None:
        if self._state.scaled:  # A Cluster's nodes are not asked.
            return
        troubled: list[tuple[TrackedJob, Node]] = []
        for job in self._tracker:
            nodes = job.nodes.values() if job.is_wanted and self._state.has_work else ()
            late = next((node for node in nodes if _is_late(node, now)), None)
            job.set_trouble(f"{late.host} does not answer over the network" if late else "")
            troubled += [(job, late)] if late else []
        if troubled and now - self._told_at > _REPEAT_AFTER:
            self._told_at, self._told_of = now, troubled[0][1]
            self._recorder.tell(_describe(*troubled[0], others=len(troubled) - 1))
        elif self._told_of and self._told_of.replied_at > self._told_at:
            self._recorder.tell(f"{self._told_of.host} answers again.", routine=True)
            self._told_of = None


def _is_late(node: Node, now: float) -> bool:
    limit = _LATE if node.has_replied else _LATE_AT_FIRST
    return bool(node.hello) and node.is_open and now - node.replied_at > limit


def _describe(job: TrackedJob, node: Node, others: int) -> str:
    also = f", like {others:,} more" if others else ""
    return (
        f"{job} on {node.host} does not answer over the network{also}, so it gets no tasks. "
        "Unless it has died, it is waited for, and its results are read from disk. If this lasts "
        f"and the job is not suspended, the network is cut or loses large packets: compare "
        f"`ping {node.host}` with `ping -s 8000 {node.host}` on the manager's host, and try "
        "`--manager job` or another `--interface`."
    )
