"""Finding bad hosts: those on which tasks or jobs fail that work elsewhere.

Where there is another host to compare with, a failure is held until its host's next outcomes show
whose fault it is. A host that fails task after task becomes a suspect: it gets no more, and those
are checked elsewhere. If they succeed there, and it fails one more, it is excluded. While no other
host is up, a suspect gets a sample of the waiting tasks, since it may have met a corner that fails.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from hpcdispatch.journal.records import Host, HostState, JobState, Key, Outcome, Verdict
from hpcdispatch.journal.task import Task, Tasks
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks.nodes import Node, Nodes
from hpcdispatch.manager.core.tasks.ready import ReadyQueues, TaskClass
from hpcdispatch.units import count_of

#: Failures in a row that make a suspect. Where tasks fail anyway it takes a streak that has no
#: more than that chance, and none is awaited beyond the longest.
_STREAK, _CHANCE, _LONGEST_STREAK = 3, 1e-6, 50
#: A failure is held for twice as long as it took, within these bounds.
_SHORTEST_HOLD, _LONGEST_HOLD = 5.0, 600.0
#: Until a host has had a success, its other slots may be slow to start.
_SHORTEST_FIRST_HOLD = 60.0
_MAX_CHECKS_OF_A_TASK = 5
#: After a false alarm, it takes so many times the streak.
_LENIENCY = 4
#: Nodes get repaired.
_EXCLUDED_FOR = 12 * 3600.0
#: These are so seldom a host's fault that they are not worth a wait in the queue.
_OF_THE_CODE = re.compile(
    "(Name|UnboundLocal|Type|Value|Syntax|Attribute|Key|Index|ZeroDivision|Assertion)Error"
)

#: An attempt's job, and its outcome.
Failure = tuple[str, Outcome]


@dataclass(eq=False)
class _History:
    """What one manager has seen of one host."""

    succeeded: int = 0
    failed: int = 0
    streak: int = 0
    error: str = ""
    #: How many times the usual streak it takes.
    leniency: int = 1
    held: list[Failure] = field(default_factory=list)
    hold_until: float = 0
    #: As a suspect: its tasks that are yet to end elsewhere, and their successes less failures.
    checks: set[Key] = field(default_factory=set)
    votes: int = 0
    was_sampled: bool = False
    #: The streak at which it was offered one last task.
    retested_at: int | None = None
    #: How many more tasks it may have as a suspect.
    allowance: int = 0
    #: The pool of a job that failed on it before it ran a task.
    failed_pool: str = ""
    excluded_at: float | None = None


class HostMonitor:
    """Judges hosts. It says which nodes may have tasks, and when a held failure counts."""

    def __init__(self, recorder: Recorder, nodes: Nodes, ready: ReadyQueues) -> None:
        self._recorder, self._state = recorder, recorder.state
        self._nodes, self._ready = nodes, ready
        self._hosts: defaultdict[str, _History] = defaultdict(_History)
        #: The hosts that have a streak, or are not in use.
        self._watched: set[str] = set(self._state.bad_hosts)
        self._released: list[Failure] = []
        self._now, self._config_count = 0.0, self._state.config_count

    def allowance(self, node: Node) -> float:
        """How many tasks the node may be given now."""
        if node.host not in self._watched or node.host not in self._state.bad_hosts:
            return math.inf
        return self._hosts[node.host].allowance

    def admits(self, node: Node, kind: TaskClass) -> bool:
        allowance = self.allowance(node)
        return allowance == math.inf or (allowance > 0 and kind.failed_on != node.host)

    def note_given(self, node: Node, count: int) -> None:
        if node.host in self._watched:
            host = self._hosts[node.host]
            host.allowance = max(0, host.allowance - count)

    # Tasks

    def hold(self, job: str, outcome: Outcome, task: Task) -> bool:
        """Keep a failure until `take_released` gives it back. False if it counts at once."""
        name, host = outcome.host, self._hosts[outcome.host]
        suspected = sum(each.verdict is Verdict.HOST_SUSPECTED for each in task.past_attempts)
        is_confirmed = suspected and host.succeeded and not host.streak
        if is_confirmed or suspected >= _MAX_CHECKS_OF_A_TASK or not name:
            self._charge(outcome)
            return False
        self._watched.add(name)
        host.failed_pool = ""
        host.streak, host.error = host.streak + 1, outcome.error or ""
        host.held.append((job, outcome))
        shortest = _SHORTEST_HOLD if host.succeeded else _SHORTEST_FIRST_HOLD
        host.hold_until = self._now + min(max(2 * (outcome.seconds or 0), shortest), _LONGEST_HOLD)
        return True

    def note_kill(self, outcome: Outcome, task: Task) -> None:
        """A task's first kill for memory adds to the streak: the host may have none to spare."""
        if not any(each.next_scale for each in task.past_attempts):
            self._watched.add(outcome.host)
            self._hosts[outcome.host].streak += 1

    def note_successes(self, name: str, successes: list[Outcome]) -> None:
        self._hosts[name].succeeded += len(successes)
        for other in self._watched - {name}:
            if checks := self._hosts[other].checks:
                passed = checks.intersection(each.attempt.key for each in successes)
                checks -= passed
                self._hosts[other].votes += len(passed)
        if name in self._watched and self._state_of(name) is not HostState.EXCLUDED:
            host = self._hosts[name]
            host.streak = 0
            host.leniency *= _LENIENCY if host.was_sampled else 1
            self._release(host, is_charged=True)
            self._clear_suspicion(name)

    def _charge(self, outcome: Outcome) -> None:
        self._hosts[outcome.host].failed += 1
        for other in map(self._hosts.__getitem__, self._watched - {outcome.host}):
            if outcome.attempt.key in other.checks:
                other.checks.remove(outcome.attempt.key)
                other.votes -= 1

    def _release(self, host: _History, *, is_charged: bool) -> None:
        for job, outcome in host.held:
            if is_charged:
                self._charge(outcome)
                self._released.append((job, outcome))
            else:
                host.checks.add(outcome.attempt.key)
                self._released.append((job, replace(outcome, verdict=Verdict.HOST_SUSPECTED)))
        host.held = []

    def take_released(self, ended: Node | None = None) -> list[Failure]:
        """The failures that are decided. Those of a node that has `ended` cannot wait longer."""
        if ended and ended.host in self._watched:
            self._judge(ended.host, may_wait=False)
        released, self._released = self._released, []
        return released

    # Jobs

    def note_failed_start(self, name: str, pool: str, reason: str) -> None:
        """A job has failed on this host before it ran any task."""
        if name not in self._state.bad_hosts and not self._working_nodes(name):
            self._watched.add(name)
            self._hosts[name].failed_pool = pool
            self._set(name, HostState.SUSPECT, f"a job failed there ({reason})")

    def forget_failed_starts(self) -> None:
        """Jobs have turned out to fail for the code that they loaded."""
        for name in sorted(self._watched):
            if self._hosts[name].failed_pool and self._state_of(name) is HostState.SUSPECT:
                self._clear_suspicion(name)

    def readmit_all(self) -> None:
        names = ", ".join(self._state.bad_hosts)
        self._recorder.tell(f"No other host is available, so tasks go to {names} again.")
        for name in self._state.bad_hosts:
            self._clear_suspicion(name)
        for host in self._hosts.values():
            host.succeeded = 0  # Or they would vouch for a job elsewhere, which does not come.

    # Judging

    def begin_step(self, now: float) -> None:
        self._now = now
        if self._config_count != self._state.config_count:
            self._config_count = self._state.config_count
            for name in sorted(self._watched):
                self._hosts[name].streak = 0
                self._release(self._hosts[name], is_charged=True)
                self._clear_suspicion(name)

    def judge(self, *, after_placement: bool) -> None:
        """A host that has no task after placement will tell nothing more."""
        for name in sorted(self._watched):
            is_busy = not after_placement or any(n.active for n in self._nodes if n.host == name)
            self._judge(name, may_wait=is_busy)

    def _judge(self, name: str, *, may_wait: bool) -> None:
        host, state = self._hosts[name], self._state_of(name)
        if state is not HostState.USED:
            self._release(host, is_charged=False)
        if host.failed_pool:
            self._judge_jobs(name, host)
        elif state is HostState.SUSPECT:
            self._judge_suspect(name, host, may_wait)
        elif host.held:
            needed = self._streak_needed(name)
            can_check = needed <= _LONGEST_STREAK and self._can_check(name)
            if can_check and host.streak >= needed:
                self._release(host, is_charged=False)
                reason = f"{count_of(host.streak, 'task')} in a row failed there: {host.error}"
                self._set(name, HostState.SUSPECT, reason)
                self._recorder.tell(f"Trying another host than {name}, since {reason}")
            elif not (can_check and may_wait and self._now < host.hold_until):
                self._release(host, is_charged=True)
        if self._state_of(name) is HostState.EXCLUDED:
            host.excluded_at = host.excluded_at or self._now
            if self._now > host.excluded_at + _EXCLUDED_FOR:
                self._clear_suspicion(name)

    def _judge_suspect(self, name: str, host: _History, may_wait: bool) -> None:
        if host.retested_at is not None:
            if host.streak > host.retested_at or not may_wait:
                self._exclude(name, "tasks failed there and succeeded elsewhere", host.error)
        elif host.votes >= (2 if host.checks else 1):
            host.retested_at, host.allowance = host.streak, 1
        elif host.votes <= -2 or not (host.checks and self._can_check(name)):
            host.leniency *= _LENIENCY if host.votes < 0 else 1
            self._clear_suspicion(name)
        elif not (host.was_sampled or self._has_sound_peer(name)):
            queues = (queue for queue in self._ready if not queue.kind.failed_on)
            rest = Tasks.of(self._state.table, self._ready.in_queues(queues))
            host.was_sampled, host.allowance = True, len(self._ready.promote_sample(rest))

    def _judge_jobs(self, name: str, host: _History) -> None:
        if self._working_nodes(name):
            self._clear_suspicion(name)
        elif self._state_of(name) is HostState.SUSPECT:
            peers = (n for n in self._nodes if self._state.jobs[n.job].pool == host.failed_pool)
            if any(self._hosts[node.host].succeeded for node in peers if node.host != name):
                reason = self._state.bad_hosts[name].reason
                self._exclude(name, f"{reason}, and others work elsewhere")

    def _streak_needed(self, name: str) -> float:
        others = [host for other, host in self._hosts.items() if other != name]
        failed, succeeded = sum(h.failed for h in others), sum(h.succeeded for h in others)
        by_chance = math.log(_CHANCE, failed / (failed + succeeded + 1)) if failed else 0
        return max(_STREAK * self._hosts[name].leniency, by_chance)

    def _peers(self, name: str) -> set[str]:
        return {node.host for node in self._nodes if node.hello and node.is_open} - {name}

    def _has_sound_peer(self, name: str) -> bool:
        peers = self._peers(name).difference(self._state.bad_hosts)
        return any(self._hosts[other].streak < _STREAK for other in peers)

    def _can_check(self, name: str) -> bool:
        """Whether there is, or will be, another host that is not failing too."""
        if self._has_sound_peer(name):
            return True
        if _OF_THE_CODE.match(self._hosts[name].error):
            return False
        if any(self._state_of(other) is not HostState.EXCLUDED for other in self._peers(name)):
            return False
        jobs = (self._state.jobs[job] for job, nodes in self._nodes.by_job.items() if not nodes)
        if any(job.state is not JobState.ENDED and not job.after for job in jobs):
            return True
        has_worked = (h.succeeded and not h.streak for h in self._hosts.values())
        return not self._hosts[name].succeeded and any(has_worked)

    def _working_nodes(self, name: str) -> list[Node]:
        return [n for n in self._nodes if n.host == name and n.has_replied and n.is_open]

    def _state_of(self, name: str) -> HostState:
        return host.state if (host := self._state.bad_hosts.get(name)) else HostState.USED

    def _exclude(self, name: str, why: str, error: str = "") -> None:
        reason = f"{why}: {error}" if error else why
        self._set(name, HostState.EXCLUDED, reason)
        self._recorder.tell(f"{name} is excluded, since {reason}", topic=f"excluded {name}")

    def _clear_suspicion(self, name: str) -> None:
        old = self._hosts[name]
        streak = old.streak if self._state_of(name) is HostState.SUSPECT else 0
        if name in self._state.bad_hosts:
            self._set(name, HostState.USED)
        self._hosts[name] = _History(old.succeeded, old.failed, streak, old.error, old.leniency)
        self._hosts[name].held = old.held
        if not (streak or old.held):
            self._watched.discard(name)

    def _set(self, name: str, state: HostState, reason: str = "") -> None:
        self._recorder.record(Host(self._state.config_count, name, state, reason[:500]))
