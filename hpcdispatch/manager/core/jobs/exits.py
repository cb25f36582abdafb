"""What the end of a node or a job means: for its tasks, for the brake, and for the run."""

from __future__ import annotations

from collections.abc import Callable

from hpcdispatch.errors import MaxRestartsReachedError, SubmitError
from hpcdispatch.journal.records import Brake, Cause, End, Job, JobState
from hpcdispatch.manager.core.jobs import breaker
from hpcdispatch.manager.core.jobs.tracker import Roster, Watch
from hpcdispatch.manager.core.recorder import Books
from hpcdispatch.manager.core.tasks.nodes import Node
from hpcdispatch.manager.core.tasks.outcomes import TaskPolicy
from hpcdispatch.units import count_of, format_duration

_REASONS = {
    Cause.DISMISSED: "no longer needed",
    Cause.WALLTIME: "reached its walltime",
    Cause.WARNED: "warned of its end",
    Cause.TERMINATED: "terminated",
    Cause.BROKEN: "could not run tasks",
}


def _was_warned(node: Node) -> bool:
    return bool(node.leaving and node.leaving.cause in (Cause.WALLTIME, Cause.WARNED))


class Endings:
    def __init__(
        self,
        books: Books,
        tasks: TaskPolicy,
        roster: Roster,
        needed_pools: Callable[[], set[str]],
        log_tail: Callable[[Job], str],
        now: float,
    ) -> None:
        self.saw_progress = False
        self._books, self._state, self._tasks, self._roster = books, books.state, tasks, roster
        self._needed_pools, self._log_tail = needed_pools, log_tail
        self._judged_at = now

    def judge(self, now: float) -> None:
        self._forgive_absence(now)
        self._note_progress()
        for watch in self._roster:
            if not watch.job.settled:
                for node in watch.nodes.values():
                    if not node.is_written_off:
                        self._judge_node(watch, node, now)
                if watch.ended_at is None:
                    self._judge_live_job(watch, now)
                elif self._can_settle(watch, watch.ended_at, now):
                    self._settle(watch, now)
        self._stop_if_stuck()

    def judge_own_job(self, now: float) -> None:
        """The job that this manager runs in is ending, and no other manager may come."""
        self._note_progress()
        if (own := self._roster.own) and all(node.has_left for node in own.nodes.values()):
            causes = (node.leaving.cause for node in own.nodes.values() if node.leaving)
            self._roster.end(own, _REASONS[next(causes, Cause.TERMINATED)], now)
            if not any(node.was_signalled for node in own.nodes.values()):
                self._settle(own, now)
                self._roster.update(own, gone=True)
        self._stop_if_stuck()

    def _forgive_absence(self, now: float) -> None:
        """Silence counts only while we listen: what held us up may have held up the nodes too."""
        absence, self._judged_at = now - self._judged_at, now
        if absence > self._state.settings.takeover_after / 3:
            for node in self._tasks.all_nodes():
                node.heard_at = min(now, node.heard_at + absence)

    def _set_brake(self, new: Brake) -> None:
        if new != self._state.brake(new.pool):
            self._books.record(new)

    def _note_progress(self) -> None:
        for name, is_news in self._tasks.take_progress().items():
            self.saw_progress |= is_news
            if watch := self._roster.watches.get(name):
                is_probe, watch.made_progress = watch.is_probing, True
                if is_news:
                    self._set_brake(
                        breaker.after_progress(self._state.brake(watch.job.pool), of_probe=is_probe)
                    )

    def _judge_node(self, watch: Watch, node: Node, now: float) -> None:
        ended_at, settings = node.ended_at or watch.ended_at, self._state.settings
        if ended_at is None:
            if watch.looked_at - node.heard_at > settings.takeover_after:
                self._write_off(watch, node, "its node fell silent", End.OUTSIDE)
        elif node.has_left:
            # Only the queue knows whether the signal came for using too much memory.
            in_doubt = node.was_signalled and self._tasks.has_history(node)
            if not (in_doubt and self._awaits_poll(watch, ended_at, now)):
                self._write_off(watch, node, watch.job.reason)
        elif watch.looked_at >= ended_at + (self._books.file_latency if node.held else 0):
            self._write_off(watch, node, watch.job.reason or "its runner died")

    def _judge_live_job(self, watch: Watch, now: float) -> None:
        nodes, patience = watch.nodes.values(), self._state.settings.takeover_after
        if not nodes:
            if watch.job.state is JobState.RUNNING and now - watch.running_since > patience:
                self._books.tell(
                    f"{watch.label} is running, but its runner has not started. Is `setup` stuck? "
                    f"Its log ends:\n{self._log_tail(watch.job) or '(nothing)'}",
                    topic="no runner",
                )
                watch.running_since = now
        elif all(node.is_written_off and now - node.heard_at > patience for node in nodes):
            self._roster.end(watch, f"given up after {format_duration(patience)} of silence", now)
            self._roster.cancel(watch)

    def _can_settle(self, watch: Watch, ended_at: float, now: float) -> bool:
        nodes = watch.nodes.values()
        # Only the queue knows whether the signal was a preemption, which the brake forgives.
        in_doubt = not watch.made_progress and any(node.was_signalled for node in nodes)
        return (
            watch.looked_at >= ended_at
            and all(node.is_written_off for node in nodes)
            and not (in_doubt and self._awaits_poll(watch, ended_at, now))
        )

    def _awaits_poll(self, watch: Watch, ended_at: float, now: float) -> bool:
        is_overdue = now > ended_at + 2 * self._books.poll_interval(watch.job.pool) + 10
        return self._state.has_work and not (watch.job.gone or watch.is_cancelled or is_overdue)

    def _write_off(self, watch: Watch, node: Node, reason: str, end: End | None = None) -> None:
        watch.was_trial |= self._tasks.write_off(node, end or watch.job.end, reason)

    def _settle(self, watch: Watch, now: float) -> None:
        reason = watch.job.reason
        for node in watch.nodes.values():
            if not node.is_written_off:
                self._write_off(watch, node, reason)
            if node.leaving and watch.job.end in (None, End.OTHER, End.FORGOTTEN):
                reason = watch.misfit or _REASONS[node.leaving.cause]
        if killed := sum(node.died_saving for node in watch.nodes.values() if _was_warned(node)):
            reason += f", and killed {count_of(killed, 'task')} yet to save: raise warn_before"
        self._roster.settle(watch, reason)
        if not self._state.has_work or (watch.is_excused and not watch.nodes):
            return
        is_needed = watch.job.pool in self._needed_pools()
        is_harmless = not (is_needed and breaker.is_failure(watch))
        so_far = self._state.brake(watch.job.pool)
        if not is_harmless and breaker.is_forgiven_as_trial(so_far, watch):
            self._set_brake(breaker.after_trial(so_far))
            is_harmless = True
        if is_harmless:
            is_routine = reason in (_REASONS[Cause.WALLTIME], _REASONS[Cause.DISMISSED])
            self._books.tell(f"{watch.label} ended: {reason}.", routine=is_routine)
            return
        self._roster.failed_at[watch.job.pool] = now
        self._set_brake(breaker.after_failure(so_far, watch.job))
        last_words = "\n".join(self._log_tail(watch.job).splitlines()[-2:])
        said = f" Its log ends:\n{last_words}" if last_words else ""
        self._books.tell(f"{watch.label} ended without progress: {reason}.{said}")

    def _stop_if_stuck(self) -> None:
        """The run stops only when no pool is left for any task that could start."""
        refusals, has_given_up_on = self._roster.refusals, self._books.has_given_up_on
        troubled = {pool for pool in self._state.pools if pool in refusals or has_given_up_on(pool)}
        if not (self._state.has_work and troubled):
            return
        needed = self._needed_pools()
        is_stuck = bool(needed) and needed <= troubled
        is_busy = any(node.held for node in self._tasks.all_nodes())
        is_busy |= any(watch.is_live and watch.job.workers for watch in self._roster)
        for pool in sorted(troubled, key=lambda pool: pool not in needed):
            if pool in refusals:
                self._heed_refusal(refusals[pool], is_stuck)
            elif is_stuck and not is_busy:
                message = (
                    f"The run stopped, since its jobs end without progress. "
                    f"{self._last_words(pool)}\nMend the cause or the options, then submit again. "
                    f"No result is lost."
                )
                self._books.stop(MaxRestartsReachedError(message))
            elif len(self._books.pools) > 1:
                message = "A pool's jobs keep failing; going on with the others."
                self._books.tell(f"{message} {self._last_words(pool)}", topic=f"brake {pool}")

    def _last_words(self, pool: str) -> str:
        job = self._state.jobs[self._state.brake(pool).job]
        tail = self._log_tail(job) or "(nothing)"
        return f"The last was job {job.id or job.name}: {job.reason}. The end of its log:\n{tail}"

    def _heed_refusal(self, refusal: str, is_stuck: bool) -> None:
        if self._roster.own_job:
            advice = "If compute nodes may not submit, run `hpcdispatch resume` on a login node."
        else:
            advice = "Change the options, or the scheduler, to suit. Then submit again."
        # Our own job takes this manager along, so nobody would be left to stop the run after it.
        jobs = (w.job for w in self._roster if w.is_live or not self._roster.is_own(w))
        has_jobs = any(job.id and not job.settled for job in jobs)
        if has_jobs or not (is_stuck or self._roster.own_job):
            message = f"A job was refused; going on with those that there are. {refusal}\n{advice}"
            self._books.tell(message, topic="refusal")
        else:
            self._books.stop(SubmitError(f"The job was refused. {refusal}\n{advice}"))
