"""How many jobs there should be, what the end of each one means, and when the run is over."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from hpcdispatch.journal.records import Brake, Cause, Job, JobState, Stopped
from hpcdispatch.manager import brake
from hpcdispatch.manager.books import Books
from hpcdispatch.manager.errands import Errand
from hpcdispatch.manager.node import Node
from hpcdispatch.manager.roster import Roster, Watch
from hpcdispatch.manager.task_policy import TaskPolicy
from hpcdispatch.schedulers import scheduler_of
from hpcdispatch.schedulers.queue import End
from hpcdispatch.units import count_of, format_duration

#: How long a job is kept for tasks that other nodes may yet give back.
_SPARE_GRACE = 5.0
_PENDING_GRACE = 30.0
#: From the end of a job's script until the queue no longer counts the job.
_EXIT_GRACE = 1.0
_DISMISSAL_PATIENCE = 30.0
_WIND_DOWN_PATIENCE = 90.0


class JobPolicy:
    def __init__(
        self,
        books: Books,
        tasks: TaskPolicy,
        now: float,
        *,
        new_name: Callable[[], str],
        log_tail: Callable[[Job], str],
        own_job: str | None = None,
    ) -> None:
        self.roster = Roster(books, tasks, now)
        self.made_progress = False
        self._books, self._state, self._tasks = books, books.state, tasks
        self._new_name, self._log_tail, self._own_job = new_name, log_tail, own_job
        self._asks = -1
        self._failed_at = now
        self._vacated_at: list[float] = []
        self._winding_down_since: float | None = None

    def step(self, now: float) -> list[Errand]:
        if self._asks != self._state.asks:
            self._follow_ask(now)
        self.roster.note_starts(now)
        self._note_progress()
        for watch in list(self.roster.watches.values()):
            if not watch.job.settled:
                self._close_out(watch, now)
        self._tasks.assign(now)
        self._stop_if_stuck()
        self._give_back(now)
        submissions = list(self._submit(now))
        return [*submissions, *self.roster.errands(now, self._poll_interval(now))]

    def is_over(self, now: float) -> bool:
        if self._winding_down_since is None:
            return False
        if self.roster.watches and now - self._winding_down_since > _WIND_DOWN_PATIENCE:
            ids = " ".join(w.job.id or w.job.name for w in self.roster.watches.values())
            self._books.tell(f"These jobs may still be in the queue; cancel them by hand: {ids}")
            return True
        return not self.roster.watches

    def leave_with_own_job(self, now: float) -> None:
        """The job that this manager runs in is ending. Judge it, as no successor may come."""
        watch = self.roster.watches.get(self._own_job or "")
        if watch and all(node.has_left for node in self._nodes(watch)):
            self.roster.end(watch, "its runner left", now)
            if not any(node.was_signalled for node in self._nodes(watch)):
                self._settle(watch, now)
                self.roster.update(watch, gone=True)
        self._stop_if_stuck()

    def stop(self, error: str, message: str) -> None:
        if not self._state.stopped:
            self._books.record(Stopped(self._state.asks, error, message))

    def _follow_ask(self, now: float) -> None:
        self._asks, self._settings = self._state.asks, self._state.settings
        if self._state.asked:
            self._pool = self._state.asked.pool
            self._scheduler = scheduler_of(self._pool)
        self.roster.adopt(now)
        self.roster.try_again()

    def _nodes(self, watch: Watch) -> list[Node]:
        return list(self._tasks.nodes[watch.job.name].values())

    def _live(self) -> list[Watch]:
        """The jobs that are queued or running, apart from successors that wait for their turn."""
        return [w for w in self.roster.watches.values() if w.is_live and not self._is_chained(w)]

    def _is_chained(self, watch: Watch) -> bool:
        predecessor = self.roster.watches.get(watch.job.after or "")
        return bool(predecessor and predecessor.is_live and not self._nodes(watch))

    def _set_brake(self, new: Brake) -> None:
        if new != self._state.brake:
            self._books.record(new)

    def _note_progress(self) -> None:
        for name in self._tasks.take_progress():
            self.made_progress = True
            if watch := self.roster.watches.get(name):
                is_first, watch.made_progress = not watch.made_progress, True
                job = watch.job if is_first else replace(watch.job, probe=False)
                self._set_brake(brake.after_progress(self._state.brake, job))

    # Ends

    def _close_out(self, watch: Watch, now: float) -> None:
        nodes = self._nodes(watch)
        for node in nodes:
            if not node.is_written_off:
                self._close_out_node(watch, node, now)
        if watch.is_live and nodes and all(node.is_written_off for node in nodes):
            if not any(node.ended_at for node in nodes):
                silence = format_duration(self._settings.takeover_after)
                self.roster.end(watch, f"given up after {silence} of silence", now)
                self.roster.cancel(watch)
            elif now - max(node.heard_at for node in nodes) > self._settings.takeover_after:
                self.roster.cancel(watch)
        elif (
            watch.job.state is JobState.RUNNING
            and not nodes
            and now - watch.since > self._settings.takeover_after
        ):
            self._books.tell(
                f"{watch.label} is running, but its runner has not started. Is `setup` stuck? "
                f"Its log ends:\n{self._log_tail(watch.job)}",
                topic="no runner",
            )
        if watch.ended_at is not None and watch.looked_at >= watch.ended_at:
            unexplained = any(node.was_signalled for node in nodes) and not watch.made_progress
            if all(node.is_written_off for node in nodes) and not (
                unexplained and self._awaits_poll(watch, watch.ended_at, now)
            ):
                self._settle(watch, now)

    def _close_out_node(self, watch: Watch, node: Node, now: float) -> None:
        ended_at = node.ended_at or watch.ended_at
        if ended_at is None:
            if now - node.heard_at > self._settings.takeover_after and watch.looked_at > now - 5:
                self._write_off(watch, node, "its node fell silent")
        elif node.has_left:
            # Only the queue knows whether the signal was for using too much memory.
            in_doubt = node.was_signalled and self._tasks.has_history(node)
            if not (in_doubt and self._awaits_poll(watch, ended_at, now)):
                self._write_off(watch, node, watch.job.reason)
        else:
            latency = 0 if self._scheduler._is_loopback else self._settings.file_latency
            if watch.looked_at >= ended_at + (latency if node.held else 0):
                self._write_off(watch, node, watch.job.reason or "its runner died")

    def _awaits_poll(self, watch: Watch, ended_at: float, now: float) -> bool:
        is_overdue = now > ended_at + 2 * self._scheduler.poll_interval + 10
        return self._state.has_work and not (watch.job.gone or watch.is_cancelled or is_overdue)

    def _write_off(self, watch: Watch, node: Node, reason: str) -> None:
        watch.is_excused |= self._tasks.write_off(node, watch.end, reason)

    def _settle(self, watch: Watch, now: float) -> None:
        reason = watch.job.reason
        for node in self._nodes(watch):
            if not node.is_written_off:
                self._write_off(watch, node, reason)
            if node.leaving and watch.end in (None, End.OTHER, End.FORGOTTEN):
                reason = _REASONS[node.leaving.cause]
        self._tasks.nodes.pop(watch.job.name, None)
        self.roster.update(watch, settled=True, reason=reason)
        if watch.made_progress:
            self.roster.try_again()
        if not self._state.has_work or (watch.is_excused and not watch.has_greeted):
            return
        self._vacated_at.append(watch.ended_at or now)
        harmless = watch.made_progress or watch.is_excused or watch.end is End.PREEMPTED
        if harmless or not self._tasks.unplaced:
            self._books.tell(
                f"{watch.label} ended: {reason}.",
                routine=watch.end is None and watch.exit_status == 0,
            )
            return
        self._failed_at = now
        self._set_brake(brake.after_failure(self._state.brake, watch.job))
        last_words = "\n".join(self._log_tail(watch.job).splitlines()[-2:])
        said = f" Its log ends:\n{last_words}" if last_words else ""
        self._books.tell(f"{watch.label} ended without progress: {reason}.{said}")

    def _stop_if_stuck(self) -> None:
        if not self._state.has_work:
            return
        if refusal := self.roster.refusal:
            where = (
                " Jobs may not be submitted from compute nodes here, it seems: run `hpcdispatch resume` on a login node."
                if self._own_job
                else ""
            )
            if any(w.is_live or not w.job.settled for w in self.roster.watches.values()):
                self._books.tell(
                    f"Going on with the jobs that there are. {refusal}{where}", topic="refusal"
                )
            else:
                self.stop("SubmitError", f"The job was refused. {refusal}\n{where}".strip())
        elif brake.has_tripped(self._state.brake, self._settings.max_failed_jobs) and not any(
            node.held for node in self._tasks.all_nodes()
        ):
            job = self._state.jobs[self._state.brake.job]
            self.stop(
                "MaxRestartsReachedError",
                "The run stopped, since jobs kept ending without progress "
                f"({count_of(self._state.brake.failed_probes, 'probe')} failed). The last was job "
                f"{job.id or job.name}: {job.reason}. The end of its log:\n"
                f"{self._log_tail(job) or '(nothing)'}\n"
                "Mend the cause, then run the same command again. No result is lost.",
            )

    # Numbers

    def _slots_per_job(self) -> int:
        real = (
            sum(node.slots for node in self._nodes(w))
            for w in self._live()
            if w.job.pool == self._pool.id
        )
        return max([self._pool.slots, *real])

    def _coming(self) -> list[Watch]:
        """The jobs whose slots are yet to ask for tasks, oldest first."""
        return [
            watch
            for watch in self._live()
            if not watch.is_cancelled
            and watch.dismissed_at is None
            and all(node.is_open and not node.has_replied for node in self._nodes(watch))
        ]

    def _jobs_lacking(self) -> int:
        """Below zero if more are coming than the waiting work can fill."""
        coming = self._coming()
        # A job that was adopted is already at work on some of the tasks.
        at_work = sum(min(len(node.held), node.slots) for w in coming for node in self._nodes(w))
        backlog = self._tasks.backlog + at_work if self._state.has_work else 0
        return math.ceil(backlog / self._slots_per_job()) - len(coming) if backlog else -len(coming)

    def _submit(self, now: float) -> Iterator[Errand]:
        if not (self._state.has_work and self.roster.can_submit(now)):
            return
        braked = self._state.brake
        if brake.has_tripped(braked, self._settings.max_failed_jobs):
            return
        own = self.roster.watches.get(self._own_job or "")
        if (
            own
            and own.is_live
            and own.job.id
            and not any(
                w.job.after == own.job.name and w.is_live and not w.is_cancelled
                for w in self.roster.watches.values()
            )
        ):
            job = Job(self._new_name(), self._pool.id, probe=bool(braked.delay), after=own.job.name)
            yield self.roster.submit(job, now)
            return
        self._vacated_at = [when for when in self._vacated_at if now < when + _EXIT_GRACE]
        # A job keeps its place until it has been judged, or its failure could not brake the next.
        placed = [
            w for w in self.roster.watches.values() if not w.job.settled and not self._is_chained(w)
        ]
        if (
            len(placed) + len(self._vacated_at) >= self._scheduler.max_jobs
            or self._jobs_lacking() <= 0
        ):
            return
        if any(not w.is_live and not w.made_progress for w in placed):
            return
        if braked.delay and (
            now < self._failed_at + braked.delay
            or any(w.job.probe and not w.made_progress for w in placed)
        ):
            return
        yield self.roster.submit(
            Job(self._new_name(), self._pool.id, probe=bool(braked.delay)), now
        )

    def _give_back(self, now: float) -> None:
        grace = (
            self._settings.idle_timeout
            if self._state.may_get_work
            else min(_SPARE_GRACE, self._settings.idle_timeout) * self._state.has_work
        )
        coming = self._coming()
        surplus = {w.job.name for w in coming[len(coming) + min(0, self._jobs_lacking()) :]}
        for watch in list(self.roster.watches.values()):
            if not watch.is_live or watch.is_cancelled:
                continue
            patience = self._patience(watch, grace, watch.job.name in surplus)
            if patience is None:
                watch.spare_since = None
            else:
                watch.spare_since = now if watch.spare_since is None else watch.spare_since
                if now - watch.spare_since >= patience:
                    self._dismiss(watch, now)
        if self._state.has_work or any(
            w.is_live
            and w.dismissed_at is None
            and not w.is_cancelled
            and w.job.name != self._own_job
            for w in self.roster.watches.values()
        ):
            self._winding_down_since = None
        elif self._winding_down_since is None:
            self._winding_down_since = now

    def _patience(self, watch: Watch, grace: float, is_surplus: bool) -> float | None:
        """For how long a job that is of no use now is kept, or None if it is of use."""
        nodes, is_own = self._nodes(watch), watch.job.name == self._own_job
        if is_own and not self._state.has_work and len(self.roster.watches) > 1:
            return None  # It goes last, since this manager goes with it.
        if self._state.stopped or watch.dismissed_at is not None or watch.job.pool != self._pool.id:
            return 0
        if self._is_chained(watch):
            return None if self._state.has_work and watch.job.after == self._own_job else 0
        if any(node.held for node in nodes):
            return None
        if not any(node.has_replied for node in nodes):
            return min(grace, _PENDING_GRACE) if is_surplus else None
        if self._tasks.unplaced:
            return 1.0  # Tasks wait that it cannot take, and may need its place.
        return None if self._tasks.backlog or (is_own and self._state.has_work) else grace

    def _dismiss(self, watch: Watch, now: float) -> None:
        nodes = self._nodes(watch)
        if watch.dismissed_at is None:
            watch.dismissed_at = now
            watch.is_excused |= (
                not self._tasks.unplaced
                or watch.job.pool != self._pool.id
                or self._is_chained(watch)
            )
        for node in nodes:
            node.is_dismissed = True
        is_at_work = any(node.held for node in nodes)
        if is_at_work and not self._state.stopped:
            watch.dismissed_at = now
        elif (
            is_at_work
            or not any(node.has_replied for node in nodes)
            or now - watch.dismissed_at > _DISMISSAL_PATIENCE
        ):
            self.roster.cancel(watch)

    def _poll_interval(self, now: float) -> float:
        """At the very end a few quick polls make sure that no job is left behind."""
        interval = self._scheduler.poll_interval if self._state.asked else math.inf
        if self._winding_down_since is None:
            return interval
        if any(w.is_live and not w.is_cancelled for w in self.roster.watches.values()):
            return interval
        return min(interval, max(0.3, (now - self._winding_down_since) / 2))


_REASONS = {
    Cause.DISMISSED: "no longer needed",
    Cause.WALLTIME: "reached its walltime",
    Cause.WARNED: "warned of its end",
    Cause.TERMINATED: "terminated",
    Cause.BROKEN: "could not run tasks",
}
