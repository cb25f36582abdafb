"""What becomes of an attempt that has ended: its outcome is accepted, or its task is requeued."""

import math
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from hpcdispatch.journal import records as r
from hpcdispatch.journal.records import KEY_BYTES, Accepted, Attempt, Key, Outcome
from hpcdispatch.journal.task import OPEN
from hpcdispatch.manager.core.recorder import Recorder
from hpcdispatch.manager.core.tasks import retry
from hpcdispatch.manager.core.tasks.admission import Admission
from hpcdispatch.manager.core.tasks.assignments import Assignments
from hpcdispatch.manager.core.tasks.gangs import Gang
from hpcdispatch.manager.core.tasks.hosts import HostMonitor
from hpcdispatch.manager.core.tasks.memory import MemoryScales
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.options import restored
from hpcdispatch.settings import TaskOptions

#: Seconds between two records of which tasks are running.
_RUNNING_PERIOD = 0.2
_DONE = r.Verdict.DONE


class OutcomeHandler:
    """Reads the nodes' records, and journals how each attempt ended. `retry` has the rules."""

    def __init__(
        self, recorder: Recorder, assignments: Assignments, admission: Admission, hosts: HostMonitor
    ) -> None:
        self._hosts, self._limits = hosts, assignments.failure_limits
        self._memory = MemoryScales(recorder)
        self._recorder, self._state, self._table = recorder, recorder.state, recorder.state.table
        self._assignments, self._admission, self._nodes = assignments, admission, assignments.nodes
        self._progressed: defaultdict[str, bool] = defaultdict(bool)
        self._running_recorded_at = -math.inf

    def note_progress(self, job: str) -> None:
        self._progressed[job] = True

    def take_progress(self) -> dict[str, bool]:
        """The jobs seen to make progress since the last call, and if no manager knew of it yet."""
        progressed, self._progressed = self._progressed, defaultdict(bool)
        return progressed

    def observe(self, node: Node, records: Iterable[r.NodeRecord], now: float) -> None:
        successes: list[Outcome] = []
        # Those of an earlier manager. Most have ended further on, and so need no adopting.
        inherited: dict[Key, Attempt] = {}
        record = None
        for record in records:
            # Nearly all are successes, and `match` is slow.
            if (
                type(record) is Outcome
                and record.verdict is _DONE
                and len(record.attempt.key) == KEY_BYTES
            ):
                successes.append(record)
                continue
            if isinstance(record, Outcome | r.Assigned | r.Returned):
                self._take_successes(node, successes, inherited)  # A success ends a host's streak.
                successes = []
            node.observe(record, now)
            match record:
                case r.Assigned(attempts) if not node.is_dead:
                    held = node.held.get
                    inherited |= {each.key: each for each in attempts if held(each.key) != each}
                case r.Returned(keys, interrupted):
                    self._adopt(node, {key: inherited.pop(key) for key in keys if key in inherited})
                    self._record_withdrawn(node, interrupted)
                    self._take_back(node, keys)
                case r.Blocked(key) if key in inherited:
                    self._adopt(node, inherited)
                    node.observe(record, now)
                case Outcome():
                    self._adopt(node, inherited)
                    self._take_other(node, record, now)
                case r.Checkpointed(key, is_unrestored):
                    self._progressed[node.job] |= node.has_replied
                    if is_unrestored:
                        self._warn_of_no_restore(key)
        if record:
            node.hear(now)
        self._take_successes(node, successes, inherited)
        self._adopt(node, inherited)

    def _warn_of_no_restore(self, key: Key) -> None:
        if task := self._table.get(key[:KEY_BYTES]):
            name = self._state.submissions[task.submission].name
            self._recorder.tell(
                f"{name} has saved a checkpoint again without calling `restore`, so it may start "
                "over in every job. Begin it with `state = hpcdispatch.restore(initial_state)`.",
                topic=f"unrestored {name}",
            )

    def _adopt(self, node: Node, inherited: dict[Key, Attempt]) -> None:
        for attempt in inherited.values():
            self._assignments.adopt(node, attempt)
        inherited.clear()

    def _take_successes(
        self, node: Node, successes: list[Outcome], inherited: dict[Key, Attempt]
    ) -> None:
        if not successes:
            return
        keys = [each.attempt.key for each in successes]
        for key in keys if inherited else ():
            inherited.pop(key, None)
        self._assignments.release_all(node, keys)
        self._progressed[node.job] |= False
        self._accept(node, news := self._table.first_successes(successes))
        if len(news) < len(successes):  # The result of such an attempt may have been lost since.
            for task in self._table.with_keys(keys).with_status(OPEN):
                self._admission.review(task, first=True)

    def _take_other(self, node: Node, outcome: Outcome, now: float) -> None:
        if self._may_be_for_lost_node(node, outcome):
            self._assignments.withhold(outcome.attempt.key)
            self._assignments.release(node, outcome.attempt.key)
            node.defer_failure(outcome, now)
        else:
            self._end_attempt(node, outcome, is_reported=True)

    def _may_be_for_lost_node(self, node: Node, outcome: Outcome) -> bool:
        has_whole_job = node.demand_of(outcome.attempt.key).whole_job
        is_failure = outcome.verdict in retry.CHARGED and self._is_due(outcome)
        return has_whole_job and is_failure and self._pool_of(node).size.nodes > 1

    def _pool_of(self, node: Node) -> r.Pool:
        return self._state.pools[self._state.jobs[node.job].pool]

    def resolve_deferred(self, node: Node, before: float) -> None:
        """Conclude its deferred failures up to a time, for which the job's nodes are now known."""
        for failure in node.take_deferred(before):
            self._assignments.let_go(failure.attempt.key)
            if self._state.jobs[node.job].has_lost_node:
                failure = replace(failure, verdict=r.Verdict.INTERRUPTED, error="lost a node")
            self._end_attempt(node, failure, is_reported=False)

    def judge_failures(self, *, after_placement: bool = False) -> None:
        """Conclude the failures whose hosts have been judged."""
        self._hosts.judge(after_placement=after_placement)
        self._conclude(self._hosts.take_released())

    def mark_dead(self, node: Node, end: r.JobEnd | None, reason: str, *, was_short: bool) -> bool:
        """Take its tasks from a node that has ended. Returns whether that helped to find a task
        that kills jobs: the suspects became fewer, or a task failed for good."""
        node.mark_dead()
        running = (n.died_running or n.running() for n in self._nodes.of(node.job).values())
        idle = {key for each in self._nodes.of(node.job).values() for key in each.idle}
        suspects = len({key[:KEY_BYTES] for keys in running for key in {*keys} - idle})
        was_isolated, failed = any(kind.isolation_limit for kind in node.active_kinds), False
        for key in node.died_running:
            saved, first = key in node.checkpointed, key in node.first_tasks and not was_short
            verdict = retry.verdict_on_cut(node.cause, end, saved=saved, had_whole_job=first)
            outcome = Outcome(node.held[key], verdict, error=reason, suspects=suspects)
            demand = node.demand_of(key)
            is_shared = not demand.spans_job and demand.on(node.size).cores < node.size.cores
            if verdict is r.Verdict.JOB_DIED and end is r.JobEnd.MEMORY and is_shared:
                outcome.next_scale = 2 * demand.scale
            failed |= self._end_attempt(node, outcome, is_reported=False)
        for key in sorted(node.idle):
            outcome = Outcome(node.held[key], r.Verdict.INTERRUPTED, error=reason)
            self._end_attempt(node, outcome, is_reported=False)
        self._take_back(node, list(node.held))
        self._conclude(self._hosts.take_released(ended=node))
        return failed or (was_isolated and node.cause is None)

    def runs_retried_task(self, node: Node) -> bool:
        tasks = (self._table.get(key[:KEY_BYTES]) for key in node.running())
        return any(task and task.past_attempts for task in tasks)

    def record_running(self, now: float) -> None:
        if now - self._running_recorded_at < _RUNNING_PERIOD:
            return
        self._running_recorded_at = now
        for node in self._nodes:
            started = dict.fromkeys(key[:KEY_BYTES] for key in node.take_started())
            if keys := [key for key in started if key not in self._table.running]:
                self._recorder.record(r.Running(node.job, keys, self._recorder.time_of_day))

    def abort_partial_gangs(self) -> None:
        """Abort the gangs whose manager died while sending them out."""
        for gang in list(self._assignments.gangs.values()):
            nodes = self._nodes.of(gang.job).values()
            if len(gang.seen) < gang.size and all(n.has_replied or n.is_dead for n in nodes):
                gang.abort()
                self._end_gang(gang)

    def _end_attempt(self, node: Node, outcome: Outcome, *, is_reported: bool) -> bool:
        """End a rank, or an attempt with no new result. Returns whether its task has failed."""
        key = outcome.attempt.key
        was_idle = key in node.idle
        if outcome.verdict is not r.Verdict.DONE:
            outcome.host, outcome.has_saved = node.host, key in node.checkpointed
        if outcome.next_scale and self._is_due(outcome):
            self._memory.note_kill(node, node.demand_of(key), outcome)
            self._hosts.note_kill(outcome, self._table[key])
        self._assignments.release(node, key)
        if len(key) > KEY_BYTES:
            return self._end_rank(node, outcome.attempt, outcome, is_reported=is_reported)
        # A failure is progress only once it is known to be the task's own.
        is_doubtful = outcome.verdict in retry.CHARGED and self._is_due(outcome)
        if is_reported and not (is_doubtful or was_idle):
            self._progressed[node.job] |= self._is_due(outcome)
        return self._hold_or_conclude(node.job, outcome)

    def _record_withdrawn(self, node: Node, interrupted: list[Outcome]) -> None:
        """Keep the time, output and progress of tasks that were cancelled while they ran."""
        for outcome in interrupted:
            key, rank = r.split_key(outcome.attempt.key)
            if rank or outcome.attempt.key not in node.held or not (task := self._table.get(key)):
                continue
            if task.facts.cancelled_round >= outcome.attempt.round or task.is_replaced:
                outcome.host, outcome.has_saved = (
                    node.host,
                    outcome.attempt.key in node.checkpointed,
                )
                outcome.attempt = replace(outcome.attempt, key=key)
                self._recorder.record(r.Requeued(node.job, [outcome]))

    def _take_back(self, node: Node, keys: list[Key]) -> None:
        for key in reversed(keys):
            attempt = node.held.get(key)
            self._assignments.release(node, key)
            if attempt and len(key) > KEY_BYTES:
                self._end_rank(node, attempt, None)
            elif task := self._table.get(key):
                self._admission.review(task, first=True)

    def _end_rank(
        self, node: Node, attempt: Attempt, outcome: Outcome | None, *, is_reported: bool = True
    ) -> bool:
        if not (gang := self._assignments.gang_of(node.job, attempt)):
            return False
        options = self._state.submissions[self._table[gang.attempt.key].submission].options
        gang.end(attempt.key, outcome, ranks_save_alone=options.get("resumable", False))
        if outcome and is_reported:
            self._progressed[node.job] |= node.has_replied
        return self._end_gang(gang)

    def _end_gang(self, gang: Gang) -> bool:
        """End the gang if its last rank has ended. Returns whether its task has failed."""
        if gang.held or not (gang.is_aborted or len(gang.seen) == gang.size):
            return False
        self._assignments.release_gang(gang)
        if not self._table.first_successes([outcome := gang.outcome()]):
            return self._hold_or_conclude(gang.job, outcome)
        first, *others = gang.nodes
        for node in others:
            self._hosts.note_successes(node.host, [outcome])
        self._accept(first, [outcome])
        return False

    def _accept(self, node: Node, successes: list[Outcome]) -> None:
        if successes:
            self._progressed[node.job] = True
            self._recorder.record(Accepted(node.job, successes, node.host))
            self._hosts.note_successes(node.host, successes)
            self._limits.note_successes(successes)
            self._memory.note_successes(node, successes)

    def _hold_or_conclude(self, job: str, outcome: Outcome) -> bool:
        is_failure = outcome.verdict in retry.CHARGED and self._is_due(outcome)
        if is_failure and self._hosts.hold(job, outcome, self._table[outcome.attempt.key]):
            self._assignments.withhold(outcome.attempt.key)
            return False
        return self._retry_or_fail(job, outcome)

    def _conclude(self, failures: list[tuple[str, Outcome]]) -> None:
        for job, outcome in failures:
            self._assignments.let_go(outcome.attempt.key)
            self._retry_or_fail(job, outcome)

    def _is_due(self, outcome: Outcome) -> bool:
        """Whether the task waits for this very attempt, and not one that was handled before."""
        task = self._table.get(outcome.attempt.key)
        return bool(task and task.status is OPEN and outcome.attempt == task.next_attempt)

    def _retry_or_fail(self, job: str, outcome: Outcome) -> bool:
        """Handle an attempt that brought no result. Returns whether its task has failed."""
        task = self._table.get(outcome.attempt.key)
        if not (task and task.status is OPEN):
            return False
        if not self._is_due(outcome):
            self._admission.review(task, first=True)
            return False
        if outcome.verdict in retry.CHARGED:
            self._progressed[job] = True
        options = restored(TaskOptions, self._state.submissions[task.submission].options)
        if error := retry.reason_not_to_retry(outcome, task.past_attempts, options):
            self._recorder.record(Accepted(job, [replace(outcome, error=error)], outcome.host))
            self._limits.note_failure(task, replace(outcome, error=error))
        else:
            self._recorder.record(r.Requeued(job, [replace(outcome, value=None)]))
        return bool(error)
