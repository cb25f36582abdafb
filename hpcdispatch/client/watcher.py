"""Waiting for tasks, with a thread that follows the run for as long as anything is awaited."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from hpcdispatch.client.connection import Connection
from hpcdispatch.client.run_config import check_live_jobs, tell_of_other_options, with_other_setups
from hpcdispatch.client.views.console import Console, say
from hpcdispatch.errors import DispatchError
from hpcdispatch.interrupts import deferred_interrupt
from hpcdispatch.journal.records import RunConfig, Stopped
from hpcdispatch.journal.task import OPEN, SETTLED, Status, Tasks, TaskSet
from hpcdispatch.limits import limits_behind
from hpcdispatch.timers import LISTING_PERIOD, Every, pause_after

#: Hears of awaited tasks that have settled, or of the error that ended the wait for all others.
#: It is called with the lock, and returns what is to be done without.
Listener = Callable[[Tasks, DispatchError | None], Callable[[], None]]

SHUTDOWN_TIMEOUT, _QUIET_SHUTDOWN = 120, 5


class Watcher:
    """The tasks that a client awaits. While there are any, it keeps a manager alive."""

    #: Whether it reads the journals of slots' clients, of which there may be many.
    follows_slots = True

    def __init__(self, connection: Connection, console: Console, starts_managers: bool) -> None:
        self._connection, self._state, self._lock = connection, connection.state, connection.lock
        self._console, self._starts_managers = console, starts_managers
        self.awaited = TaskSet()
        #: Why the wait ended early, until the next `configure`.
        self.failure: DispatchError | None = None
        self.has_configured = False
        #: For a program that is to go on after `resume`. Others take a pause as any stop.
        self.outlasts_pause = False
        self._told_of: Stopped | None = None
        #: How many of the awaited tasks have failed.
        self.failed = 0
        self._followed = self._polls = self._awaited_poll = 0
        #: The lease at which the wait for the run's jobs to go began, while it lasts.
        self._shutdown_since: int | None = None
        self._active_at, self._ensure_due = time.monotonic(), Every(0.2)
        self._thread: threading.Thread | None = None
        self._alarm = threading.Event()
        connection.on_news = self._alarm.set
        self.unsubscribe()
        self._state.table.take_changes()
        self._state.notices.clear()

    def subscribe(self, before_poll: Callable[[], None], listener: Listener) -> None:
        """Set the callbacks. Both are called on the watcher's thread, with the lock."""
        self._before_poll, self._listener = before_poll, listener

    def unsubscribe(self) -> None:
        self.subscribe(lambda: None, lambda tasks, failure: lambda: None)

    def configure(self, config: RunConfig, job_options: Mapping[str, Any] = {}) -> None:
        """Say how the waiting work is to be done, which also lifts a stop. `job_options` are
        those that the user has changed for all tasks."""
        connection = self._connection
        with self._lock:
            check_live_jobs(str(connection), connection.refresh(may_lag=True), config)
            if not job_options:
                tell_of_other_options(self._state, config)
            config = with_other_setups(connection.location, self._state, config, job_options)
            connection.append(self._state.numbered(config))
            self.has_configured, self.failure = True, None
            connection.manager.look()
            connection.manager.reset_starts()

    def follow(self, tasks: Tasks) -> None:
        """Await those of them that are open."""
        with self._connection.mutex:
            before = len(self.awaited)
            with deferred_interrupt():
                self.awaited.update(tasks.with_status(OPEN).numbers)
            self._followed += len(self.awaited) - before
            if self.awaited and not before:
                self._connection.sync(may_lag=True)
                if self._starts_managers:
                    self._connection.manager.start_early()
            self.wake()

    def awaited_tasks(self) -> Tasks:
        return Tasks(self._state.table, self.awaited)

    def forget(self) -> None:
        """Await nothing any more."""
        with self._lock:
            self.awaited.clear()

    def wake(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name="hpcdispatch", daemon=True)
            self._thread.start()
        elif len(self.awaited) <= 1 or self._quiet_seconds > 0.1:
            self._alarm.set()

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for the condition. Returns False at the time-out, and raises an earlier failure."""
        with self._lock:
            if not self._lock.wait_for(lambda: condition() or self.failure, timeout):
                return False
            if self.failure and not condition():
                raise self.failure
            return True

    def catch_up(self) -> None:
        """Return when the listener has heard of all that has settled so far."""
        with self._lock:
            if self._thread and self._thread is not threading.current_thread():
                self._awaited_poll = target = self._polls + 2  # This one may have begun too early.
                self._active_at = time.monotonic()
                self._alarm.set()
                self._lock.wait_for(lambda: self._polls >= target or not self._thread)

    def wait_for_shutdown(self, timeout: float = SHUTDOWN_TIMEOUT) -> bool:
        """If the run has ended, wait for its jobs and manager to go. False at the time-out."""
        manager = self._connection.manager
        with self._lock:
            state = self._connection.refresh()
            self._shutdown_since = since = manager.look()
            self._active_at = time.monotonic()
            self.wake()

            def is_over() -> bool:
                return state.has_work or state.may_get_work or manager.has_shut_down(since)

            try:
                if self._lock.wait_for(is_over, min(timeout, _QUIET_SHUTDOWN)):
                    return True
                if state.settings.on_end and not state.live_jobs():
                    say("Waiting for the `on_end` command. It continues after Ctrl-C.")
                return self._lock.wait_for(is_over, timeout - _QUIET_SHUTDOWN)
            finally:
                self._shutdown_since = None

    @property
    def _quiet_seconds(self) -> float:
        return time.monotonic() - max(self._active_at, self._connection.written_at)

    def _run(self) -> None:
        while True:
            # Where many results are awaited, they may as well be read many at a time.
            self._alarm.wait(pause_after(self._quiet_seconds + min(len(self.awaited) / 100, 2)))
            self._alarm.clear()
            with self._lock:
                settled, failure = self._poll()
                if failure:
                    self.failure = failure
                    self.awaited.clear()
                deliver = self._listener(settled, failure)
            deliver()  # Without the lock, as it runs the user's callbacks.
            with self._lock:
                self.awaited.difference_update(settled.with_status(*SETTLED).numbers)
                self._polls += 1
                if self._connection.is_disconnected or self.failure:
                    self._console.close()
                else:
                    finished = self._followed - len(self.awaited)
                    self._console.show(finished, self._followed, self._state)
                self._lock.notify_all()
                is_waiting = self.awaited or self._shutdown_since is not None
                if not (is_waiting or self._reads_input or self._hosts_cluster):
                    self._thread = None
                    return

    @property
    def _reads_input(self) -> bool:
        client = self._state.clients.get(self._connection.number)
        return bool(client and not client.closed and not self.failure and +client.open_inputs)

    @property
    def _awaits_open_task(self) -> bool:
        return bool(self.awaited_tasks().with_status(OPEN))

    @property
    def _hosts_cluster(self) -> bool:
        is_over = self._connection.is_closed or self.failure
        return bool(self._state.scaled and self.has_configured and not is_over)

    def _poll(self) -> tuple[Tasks, DispatchError | None]:
        connection, failure = self._connection, None
        try:
            self._before_poll()
            # While a manager is at work, folders are seldom listed. `ensure` finds its successor.
            is_awaited = self._shutdown_since is not None or self._polls < self._awaited_poll
            is_steady = not is_awaited and self._is_manager_followed()
            self._ensure_due.period = LISTING_PERIOD if is_steady else 0.2
            is_due = self._ensure_due(time.monotonic())
            connection.poll(
                new_clients=is_due or not is_steady,
                new_managers=not is_steady,
                of_slots=self.follows_slots,
            )
            self._check_stop()
            if is_due:
                self._ensure_manager()
        except DispatchError as error:
            failure = error
        except Exception as error:  # Whatever it is, those who wait must hear of it.
            why = f"{type(error).__name__}: {error}.{limits_behind(repr(error))}"
            failure = DispatchError(f"The run directory {connection} cannot be followed: {why}")
            failure.__cause__ = error
        changed = self._state.table.take_changes().with_status(*SETTLED)
        if settled := Tasks(self._state.table, self.awaited.among(changed.numbers)):
            if self._state.table.totals[Status.FAILED]:
                self.failed += len({*settled.with_status(Status.FAILED).numbers})
            self._active_at = time.monotonic()
            connection.manager.reset_starts()
        self._console.notify(self._state.notices)
        self._state.notices.clear()
        return settled, failure

    def _is_manager_followed(self) -> bool:
        return self._starts_managers and self._connection.manager.is_followed()

    def _check_stop(self) -> None:
        stop = self._state.stopped
        if not (stop and (self._awaits_open_task or self._hosts_cluster)):
            return
        if not (stop.is_pause and self.outlasts_pause):
            raise stop.to_error()
        if stop is not self._told_of:
            self._told_of = stop
            say(f"{stop.message} This process waits until then.")

    def _ensure_manager(self) -> None:
        if self._starts_managers:
            manager = self._connection.manager
            manager.ensure(for_work=bool(self.awaited), for_jobs_since=self._shutdown_since)
