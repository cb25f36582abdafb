"""The client through which a slot's tasks submit their children, one task after another."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from hpcdispatch.client.client import Client
from hpcdispatch.client.futures import Results
from hpcdispatch.client.local_connection import LocalConnection
from hpcdispatch.client.submit.calls import Calls
from hpcdispatch.client.submit.children import ChildSubmitter
from hpcdispatch.client.submit.templates import CallOptions
from hpcdispatch.client.views.console import Console
from hpcdispatch.client.watcher import Watcher
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.records import Key, RunConfig, Verdict, place_of
from hpcdispatch.journal.task import DONE, Status, Tasks
from hpcdispatch.processes import has_children
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.context import EndAttempt
from hpcdispatch.tasks.parent import Parent
from hpcdispatch.tasks.reads import decode_reads

#: The main thread sleeps if it has used less than this share of a CPU for so many seconds.
_SLEEPING_SHARE, _MEASURED_FOR = 0.1, 0.02
#: A busy parent lends its share once none of its children has run for so long: it may be spinning.
_STARVED_AFTER = 10.0


class _SlotWatcher(Watcher):
    """A stop or a pause reaches a task through its runner, which also keeps a manager alive."""

    follows_slots = False

    def configure(self, config: RunConfig, job_options: Mapping[str, Any] = {}) -> None:
        pass

    def _is_manager_followed(self) -> bool:
        return self._connection.manager.is_followed()

    def _ensure_manager(self) -> None:
        self._connection.manager.look()

    def _check_stop(self) -> None:
        self._state.notices.clear()  # They are for the user's own client.


class SlotClient(Client):
    """It lives as long as its slot. A Dispatcher that is shut down only waits for its tasks."""

    is_in_task = True

    def __init__(self, parent: Parent) -> None:
        self._console = Console(progress=False)
        self.connection = LocalConnection(parent.directory, job=parent.job)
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
            self._main = threading.main_thread().ident or 0
            self._measured, self._blocked = self._measure(), (False, False)
            self._children_ran_at, self._are_starved = time.monotonic(), False
            self._has_outcomes = self._has_progressed = False
            #: How many of the children it has looked at for reads, and the reads that it has taken.
            self._counted, self._adopted = 0, set[object]()
            watcher.subscribe(self._tick, self._resolve)

    def _wait_for_config(self) -> RunConfig:
        while not (config := self.client.connection.refresh().config):
            time.sleep(0.2)  # The submitter's journal has yet to show on this host.
        return config

    # What the watcher calls

    def _tick(self) -> None:
        self._submitter.tick()
        self._adopt_reads(self._newly_submitted())
        if time.monotonic() - self._measured[0] >= _MEASURED_FOR:
            self._update_blocked()

    def _resolve(self, tasks: Tasks, failure: DispatchError | None) -> Callable[[], None]:
        if tasks:
            self._adopt_reads(tasks)
            self._has_outcomes, self._children_ran_at = True, time.monotonic()
        if self._has_outcomes and not (self._has_progressed or self._submitter.starts_over):
            self._has_progressed = True
            self._parent.note_progress()
        if len(tasks) >= len(self.client.watcher.awaited):
            self._children_ran_at = time.monotonic()
            self._set_blocked(False)
        return self._results.resolve(tasks, failure)

    # Lending

    def _measure(self) -> tuple[float, float]:
        return time.monotonic(), time.clock_gettime(time.pthread_getcpuclockid(self._main))

    def _update_blocked(self) -> None:
        """Code waits in too many ways to hook them all, so this looks at what it uses."""
        (then, cpu_then), (now, cpu) = self._measured, self._measure()
        self._measured, awaited = (now, cpu), self.client.watcher.awaited
        if awaited and now - self._children_ran_at > _STARVED_AFTER and not self._are_starved:
            self._children_ran_at = now
            self._are_starved = not awaited.among(
                self._table.with_keys(self._table.running).numbers
            )
        is_asleep = bool(awaited) and cpu - cpu_then < _SLEEPING_SHARE * (now - then)
        is_idle = is_asleep and not (self._submitter.starts_over or self._may_await_program())
        self._set_blocked(is_asleep or (bool(awaited) and self._are_starved), is_idle)

    def _may_await_program(self) -> bool:
        frames = traceback.walk_stack(sys._current_frames()[self._main])
        modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        return has_children() and not any(m.startswith("hpcdispatch.client.") for m in modules)

    def _set_blocked(self, is_blocked: bool, is_idle: bool = False) -> None:
        if (is_blocked, is_idle) != self._blocked:
            self._blocked = is_blocked, is_idle
            self._parent.note_blocked(is_blocked, is_idle)

    # What the parent's slot calls

    def prepare_checkpoint(self) -> dict[Key, int]:
        with self._lock:
            self._adopt_reads(self._newly_submitted(), self.client.watcher.awaited_tasks())
            return self._submitter.finished_counts()

    def join(self) -> None:
        self._submitter.flush()
        self.client.finish()
        with self._lock:
            self._adopt_reads(self._newly_submitted())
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

    def _newly_submitted(self) -> Tasks:
        self._submitter.flush()
        keys = self._submitter.keys[self._counted :]
        self._counted += len(keys)
        return self._table.with_keys(keys)

    def _adopt_reads(self, *children: Tasks) -> None:
        """The parent's result rests on all that its children have read."""
        tracker, state = self._parent.tracker, self.client.state
        for task in (task for each in children for task in each.with_status(DONE, Status.FAILED)):
            directory = state.submissions[task.submission].code.directory
            for part in task.reads or ():
                if (place := (directory, place_of(part))) not in self._adopted:
                    self._adopted.add(place)
                    stored = self.client.connection.blobs.fetch(part, state.file_latency)
                    tracker.adopt(decode_reads(stored), directory)
            tracker.name_inputs(details.inputs if (details := task.details) else ())
        # At once, as for a program, so that a rerun can compare them while the parent runs.
        tracker.tell_news(is_program=True)
