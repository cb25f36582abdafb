"""The client through which a slot's tasks submit their children, one task after another."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from hpcdispatch.client.client import Client
from hpcdispatch.client.connection import Connection
from hpcdispatch.client.futures import Results
from hpcdispatch.client.submit.calls import Calls
from hpcdispatch.client.submit.children import ChildSubmitter
from hpcdispatch.client.submit.templates import CallOptions
from hpcdispatch.client.views.console import Console
from hpcdispatch.client.watcher import Watcher
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.records import Key, RunConfig, Verdict, place_of
from hpcdispatch.journal.task import DONE, OPEN, Status, Tasks
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.context import EndAttempt
from hpcdispatch.tasks.parent import Parent
from hpcdispatch.tasks.reads import decode_reads

#: A task is blocked if its main thread has used less than this share of a CPU for so many seconds,
#: or has asked its futures so often a second whether they are done.
_IDLE_SHARE, _MEASURED_FOR, _SPINNING = 0.1, 0.02, 10_000


class _SlotWatcher(Watcher):
    """A stop or a pause reaches a task through its runner, which also keeps a manager alive."""

    follows_slots = False

    def configure(self, config: RunConfig) -> None:
        pass

    def _is_manager_followed(self) -> bool:
        return self._connection.manager.is_followed()

    def _ensure_manager(self) -> None:
        self._connection.manager.monitor.refresh()

    def _check_stop(self) -> None:
        self._state.notices.clear()  # They are for the user's own client.


class SlotClient(Client):
    """It lives as long as its slot. A Dispatcher that is shut down only waits for its tasks."""

    is_in_task = True

    def __init__(self, parent: Parent) -> None:
        self._console = Console(progress=False)
        self.connection = Connection(parent.directory, job=parent.job)
        self.watcher = _SlotWatcher(self.connection, self._console, starts_managers=False)
        self.state = self.connection.state
        parent.note_journal(parent.directory.clients[self.connection.register()] / "journal")

    def close(self) -> None:
        pass

    def finish(self) -> None:
        self.watcher.wait_until(lambda: not self.watcher.awaited)
        self.watcher.catch_up()

    def detach(self) -> None:
        pass

    def interrupt(self) -> None:
        pass


_client: SlotClient | None = None


class ChildTasks:
    """The children of the running task: see `tasks.parent.Children`."""

    def __init__(self, parent: Parent) -> None:
        global _client
        self.client = _client = _client or SlotClient(parent)
        self._parent, connection, watcher = parent, _client.connection, _client.watcher
        self._lock, self._table = connection.lock, connection.state.table
        with self._lock:
            config = self._wait_for_config()
            watcher.failure, watcher.failed = None, 0
            self._submitter = submitter = ChildSubmitter(connection, watcher, config, parent)
            self._results = Results(connection, watcher, submitter.settings.file_latency)
            options = CallOptions(TaskOptions(), connection.state.first_keys)
            self.calls = Calls(submitter, self._results, options)
            self._clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
            self._measured, self._is_blocked = self._measure(), False
            self._has_progressed = False
            #: How many of the children have had their reads counted, apart from those still open.
            self._counted, self._uncounted = 0, list[Key]()
            watcher.subscribe(self._tick, self._resolve)

    def _wait_for_config(self) -> RunConfig:
        while not (config := self.client.connection.refresh().config):
            time.sleep(0.2)  # The submitter's journal has yet to show on this host.
        return config

    # Lending

    def _measure(self) -> tuple[float, float, int]:
        return time.monotonic(), time.clock_gettime(self._clock), self._results.polls

    def _tick(self) -> None:
        """Code waits in too many ways to hook them all, so this looks at what it uses."""
        self._submitter.tick()
        now = self._measure()
        seconds, cpu, polls = (new - old for new, old in zip(now, self._measured, strict=True))
        if seconds >= _MEASURED_FOR:
            self._measured = now
            is_idle = cpu < _IDLE_SHARE * seconds or polls > _SPINNING * seconds
            self._set_blocked(is_idle and bool(self.client.watcher.awaited))

    def _resolve(self, tasks: Tasks, failure: DispatchError | None) -> Callable[[], None]:
        if tasks and not self._has_progressed:
            self._has_progressed = True
            self._parent.note_progress()
        if len(tasks) >= len(self.client.watcher.awaited):
            self._set_blocked(False)
        return self._results.resolve(tasks, failure)

    def _set_blocked(self, is_blocked: bool) -> None:
        if is_blocked != self._is_blocked:
            self._is_blocked = is_blocked
            self._parent.note_blocked(is_blocked)

    # What the parent's slot calls

    def prepare_checkpoint(self) -> dict[Key, int]:
        with self._lock:
            self._count_reads()
            return self._submitter.finished_counts()

    def join(self) -> None:
        self._submitter.flush()
        self.client.finish()
        with self._lock:
            self._count_reads()
            own = self._table.get(self._submitter.attempt.key)
            is_cancelled = own and own.facts.cancelled_round >= self._parent.attempt.round
            # It may have caught the errors of children that were cancelled with it.
            if is_cancelled or (own and own.is_replaced):
                raise EndAttempt(Verdict.INTERRUPTED)

    def release(self) -> None:
        with self._lock:
            self._submitter.has_ended = True
            self._set_blocked(False)
            self.client.watcher.forget()
            self.client.watcher.unsubscribe()

    def _count_reads(self) -> None:
        """The parent's result rests on all that its children have read."""
        self._submitter.flush()
        keys, tracker, state = self._submitter.keys, self._parent.tracker, self.client.state
        tasks = self._table.with_keys([*self._uncounted, *keys[self._counted :]])
        self._counted, self._uncounted = len(keys), tasks.with_status(OPEN).keys()
        seen = set()
        for task in tasks.with_status(DONE, Status.FAILED):
            directory = state.submissions[task.submission].code.directory
            for part in task.reads or ():
                if (place := (directory, place_of(part))) not in seen:
                    seen.add(place)
                    stored = self.client.connection.blobs.fetch(part, state.file_latency)
                    tracker.adopt(decode_reads(stored), directory)
            tracker.name_inputs(details.inputs if (details := task.details) else ())
