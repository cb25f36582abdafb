"""Keeping a manager alive for as long as a client needs one."""

from __future__ import annotations

from hpcdispatch.client.views.console import say
from hpcdispatch.journal.launcher import Succession
from hpcdispatch.journal.replay import Replay
from hpcdispatch.units import format_duration

_SILENCE_WORTH_TELLING = 20


class ManagerKeeper:
    def __init__(self, replay: Replay) -> None:
        self._replay, self._state = replay, replay.state
        self._succession = Succession(replay.directory)
        self.watch = self._succession.watch
        #: The lease at which the client began to wait for the run's jobs to go, if it does.
        self.tidying_since: int | None = None
        self._told_of_silence = False

    def forgive(self) -> None:
        self._succession.forgive()

    def keep_manager(self, *, is_awaited: bool) -> None:
        self.watch.look()
        holder = self.watch.holder
        if self._is_vacant():
            self._told_of_silence = False
            self._replay.refresh()  # Its last words may be that the work is done.
            if (is_awaited and self._state.has_work) or self._has_loose_ends():
                self._succession.start_manager()
        elif holder and self.watch.silence > _SILENCE_WORTH_TELLING and not self._told_of_silence:
            self._told_of_silence = True
            say(
                f"The manager on {holder.process.host} has gone silent. Another takes over after "
                f"{format_duration(holder.takeover_after)} of that."
            )

    def is_tidy(self) -> bool:
        started = self._succession.started
        is_running = started is not None and started.poll() is None
        return self._is_vacant() and not is_running and not self._has_loose_ends()

    def _is_vacant(self) -> bool:
        return self.watch.is_vacant(self._state.settings.takeover_after)

    def _has_loose_ends(self) -> bool:
        """Whether a job needs a manager. One that let go in good order has done what it could."""
        if self.tidying_since is None:
            return False
        holder = self.watch.holder
        has_tried = holder and holder.released and self.watch.lease.number > self.tidying_since
        return not has_tried and not all(job.settled for job in self._state.jobs.values())
