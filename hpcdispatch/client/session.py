"""One client's dealings with a run: its own journal, and a thread that follows the rest."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from hpcdispatch.client.manager_keeper import ManagerKeeper
from hpcdispatch.client.own_journal import OwnJournal
from hpcdispatch.client.views.console import Console, say
from hpcdispatch.errors import DispatchError, UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.environments import EnvironmentCleaner
from hpcdispatch.journal.records import (
    Asked,
    ClientRecord,
    Closed,
    JobState,
    Key,
    Stopped,
)
from hpcdispatch.journal.replay import Replay
from hpcdispatch.journal.state import DONE, OPEN, Status, Task
from hpcdispatch.journal.summary import stored_summary, write_summary
from hpcdispatch.options import restored
from hpcdispatch.settings import RunSettings
from hpcdispatch.timers import Every, pause_after
from hpcdispatch.units import count_of

#: Hears of awaited tasks that have settled, or of the error that ended the wait for all others.
#: It is called with the lock, and returns what is to be done without.
Listener = Callable[[list[Task], DispatchError | None], Callable[[], None]]

_TIDY_PATIENCE = 120


class Session:
    """Hold `lock` while using `state`."""

    def __init__(
        self, directory: RunDirectory, progress: bool | None = None, *, starts_managers: bool = True
    ) -> None:
        self.directory = directory
        #: The same lock as `lock`, but quicker to take.
        self.mutex = threading.RLock()
        self.lock = threading.Condition(self.mutex)
        self.replay = Replay(directory).refresh()
        self.state = self.replay.state
        self.state.take_changes()
        self.state.notices.clear()
        self.awaited: set[Key] = set()
        #: Why the wait ended early, until the next `ask`.
        self.failure: DispatchError | None = None
        self.listener: Listener = lambda tasks, failure: lambda: None
        #: Called on the session's thread, with the lock, each time that it looks around.
        self.on_tick: Callable[[], None] = lambda: None
        self._console = Console(progress)
        self.keeper = ManagerKeeper(self.replay)
        self.has_asked = self.is_closed = self.has_departed = False
        self._starts_managers = starts_managers
        self._journal = OwnJournal(directory)
        self._looks = 0
        #: How many of the awaited tasks have failed.
        self.failed = 0
        self._followed = 0
        self._active_at = time.monotonic()
        self._thread: threading.Thread | None = None
        self._nudge = threading.Event()
        self._look_at_lease = Every(0.2)
        for damage in self.replay.damage():
            say(damage)

    @property
    def number(self) -> int:
        self.register()
        return self._journal.number

    def register(self) -> None:
        """Become one of the run's clients, which any write also does."""
        if not self._journal.is_open:
            self.write()

    def write(self, *records: ClientRecord) -> None:
        with self.mutex:
            try:
                length = self._journal.append(*records)
                self.replay.take_own(self._journal.number, records, length)
                if self.has_departed:
                    self._journal.finish()
                    self.replay.read_client(self._journal.number)
            except OSError as error:
                if self._journal.is_open:
                    self.replay.read_client(self._journal.number)
                raise DispatchError(
                    f"The run {self.directory} cannot be written: {error.strerror}. "
                    "Free some space or quota, then run the same command again."
                ) from None
            self._active_at = time.monotonic()

    def sync(self) -> None:
        self._journal.sync()

    @property
    def needs_to_ask(self) -> bool:
        return not self.has_asked or self.failure is not None

    def check_live_jobs(self, asked: Asked) -> None:
        """They, and their manager, cannot follow every change."""
        if not (jobs := self.state.live_jobs()):
            return
        live = f"{self.directory} has {count_of(len(jobs), 'live job')}"
        ours, theirs = restored(RunSettings, asked.settings).backend, self.state.settings.backend
        if ours != theirs:
            raise UsageError(
                f"{live} on the backend {theirs!r}, so it cannot change to {ours!r} now. Wait, or "
                "cancel the run."
            )
        for old, new in itertools.product({job.pool for job in jobs}, asked.pools):
            for name, value in self.state.pools[old].setup_variables.items():
                if new.setup_variables.get(name, value) != value:
                    raise UsageError(
                        f"{live} whose `setup` read another value of ${name} than yours, and "
                        "later jobs would inherit that. Give yours in the jobs' `env`, or wait "
                        "for the run to end."
                    )

    def ask(self, asked: Asked) -> None:
        """Say how the waiting work is to be done, which also lifts a stop."""
        with self.lock:
            self.replay.refresh()
            self.check_live_jobs(asked)
            self.write(asked)
            self.has_asked, self.failure = True, None
            self.keeper.watch.look()
            self.keeper.forgive()

    def follow(self, tasks: Iterable[Task]) -> None:
        """Await these, where they are open. Someone who waits keeps a manager alive."""
        with self.mutex:
            before = len(self.awaited)
            self.awaited.update([task.key for task in tasks if task.status is OPEN])
            self._followed += len(self.awaited) - before
            if self.awaited and not before:
                self.sync()
                with suppress(DispatchError):  # The thread meets it again, and passes it on.
                    self._keep_manager()
            self.wake()

    def wake(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._watch, name="hpcdispatch", daemon=True)
            self._thread.start()
        elif time.monotonic() - self._active_at > 0.1 or len(self.awaited) <= 1:
            self._nudge.set()

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns False at the time-out. Raises the failure, if that comes first."""
        with self.lock:
            if not self.lock.wait_for(lambda: condition() or self.failure, timeout):
                return False
            if self.failure and not condition():
                raise self.failure
            return True

    def catch_up(self) -> None:
        """Return when the listener has heard of all that has settled so far."""
        with self.lock:
            if self._thread and self._thread is not threading.current_thread():
                # The look under way may have begun too early.
                target = self._looks + 2
                self._active_at = time.monotonic()
                self._nudge.set()
                self.lock.wait_for(lambda: self._looks >= target or not self._thread)

    def forget(self) -> None:
        """Await nothing any more."""
        with self.lock:
            self.awaited.clear()
            self._console.close()

    def _watch(self) -> None:
        while True:
            # Where many results are awaited, they may as well be read many at a time.
            quiet = time.monotonic() - self._active_at + min(len(self.awaited) / 100, 1)
            self._nudge.wait(pause_after(quiet))
            self._nudge.clear()
            with self.lock:
                settled, failure = self._look_around()
                if failure:
                    self.failure = failure
                    self.awaited.clear()
                deliver = self.listener(settled, failure)
            deliver()  # Without the lock, as it runs the user's callbacks.
            with self.lock:
                self.awaited.difference_update([t.key for t in settled if t.status is not OPEN])
                self._looks += 1
                self._show_progress()
                self.lock.notify_all()
                is_tidying = self.keeper.tidying_since is not None
                if not (self.awaited or is_tidying or self._is_feeding or self._hosts_cluster):
                    self._thread = None
                    return

    @property
    def _is_feeding(self) -> bool:
        client = self.state.clients.get(self._journal.number)
        return bool(client and not client.closed and not self.failure and +client.feeding)

    @property
    def _hosts_cluster(self) -> bool:
        return bool(self.state.scaled and self.has_asked and not (self.is_closed or self.failure))

    def _look_around(self) -> tuple[list[Task], DispatchError | None]:
        failure = None
        try:
            self.on_tick()
            self.sync()
            self.replay.refresh()
            if (self.awaited or self._hosts_cluster) and (stopped := self.state.stopped):
                raise stopped.to_error()
            if self._look_at_lease(time.monotonic()):
                self._keep_manager()
        except DispatchError as error:
            failure = error
        except Exception as error:  # Whatever it is, those who wait must hear of it.
            failure = DispatchError(
                f"The run directory {self.directory} cannot be followed: {error!r}"
            )
            failure.__cause__ = error
        changed = self.state.take_changes()
        settled = [t for t in changed if t.status is not OPEN and t.key in self.awaited]
        if settled:
            unsuccessful = {task for task in settled if task.status is not DONE}
            self.failed += sum(task.status is Status.FAILED for task in unsuccessful)
            self._active_at = time.monotonic()
            self.keeper.forgive()
        self._console.notify(self.state.notices)
        self.state.notices.clear()
        return settled, failure

    def _keep_manager(self) -> None:
        if self._starts_managers:
            self.keeper.keep_manager(is_awaited=bool(self.awaited))

    def _show_progress(self) -> None:
        if self.has_departed or self.failure:
            self._console.close()
            return
        jobs = Counter(job.state.value for job in self.state.live_jobs())
        detail = ", ".join(f"{count} {state}" for state, count in jobs.items()) or "none"
        failed = self.state.totals[Status.FAILED]
        detail = f"jobs: {detail}" + (f"; {failed:,} failed" if failed else "")
        self._console.show(self._followed - len(self.awaited), self._followed, detail)

    # Leaving

    def close(self) -> None:
        """Promise to add no more tasks, so that jobs need not wait for any."""
        with self.lock:
            self.is_closed = True
            if self._journal.is_open and not self.state.clients[self._journal.number].closed:
                self.write(Closed())
                self.sync()

    def wait_until_queued(self) -> None:
        """Until the awaited tasks will be run without this client."""

        def is_queued() -> bool:
            summary = stored_summary(self.directory)
            read = summary.client_lengths.get(self._journal.number, -1) if summary else -1
            return bool(summary and read >= length) and any(
                job.state in (JobState.PENDING, JobState.RUNNING)
                for job in self.state.jobs.values()
            )

        with self.lock:
            length = self.replay.client_lengths().get(self._journal.number, -1)
        self.wait_until(
            lambda: not (self.awaited or self.failure) or (self.awaited and is_queued())
        )

    def stop_run(self, message: str) -> None:
        with self.lock:
            self.replay.refresh()
            self.write(Stopped.by(DispatchError(message), self.state.asks))
            self.sync()

    def tidy(self, patience: float = _TIDY_PATIENCE) -> bool:
        """If the run has ended, wait for its jobs and manager to go. False at the time-out."""
        state, keeper = self.state, self.keeper
        with self.lock:
            self.replay.refresh()
            keeper.watch.look()
            keeper.tidying_since = keeper.watch.lease.number
            self._active_at = time.monotonic()
            self.wake()
            try:
                return self.lock.wait_for(
                    lambda: state.has_work or state.may_get_work or keeper.is_tidy(), patience
                )
            finally:
                keeper.tidying_since = None

    def depart(self) -> None:
        with self.lock, suppress(DispatchError, OSError):
            self.is_closed = self.has_departed = True
            self._console.close()
            if self._journal.is_open:
                self.write()  # Which now ends the journal.
                EnvironmentCleaner(self.replay).remove_unneeded()
                # Our last record has outdated the summary, and no manager will renew it.
                watch = self.keeper.watch
                watch.look()
                if watch.holder and watch.holder.released:
                    write_summary(self.replay.refresh(), watch.lease)


@contextmanager
def open_session(directory: RunDirectory) -> Iterator[Session]:
    """On a run that exists. It ends with the block, and awaits nothing beyond that."""
    directory.check().check_private()
    session = Session(directory.create())
    try:
        yield session
    finally:
        session.forget()
        session.depart()
