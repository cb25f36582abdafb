"""A node's slots and the tasks that it holds. All that happens to a task goes into the journal."""

import math
import signal
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from subprocess import TimeoutExpired

from hpcdispatch.engines.messages import SHORTEST_INTERVAL, Work
from hpcdispatch.journal import records as r
from hpcdispatch.journal.log import JournalWriter
from hpcdispatch.journal.records import Key, Outcome, Submission
from hpcdispatch.limits import limits_behind
from hpcdispatch.processes import kill_tree
from hpcdispatch.resources import Demand, Room
from hpcdispatch.runner.slots.batching import BATCH_SECONDS, BatchSizer
from hpcdispatch.runner.slots.binding import Binder, Binding
from hpcdispatch.runner.slots.handle import Slot
from hpcdispatch.runner.slots.memory import NodeMemory
from hpcdispatch.runner.slots.messages import BatchDone, Broken, Exhausted, Failed, Lending, Waiting
from hpcdispatch.schedulers.user_script import EnvChanges
from hpcdispatch.tasks.context import MAX_SIGNAL_DELAY
from hpcdispatch.units import describe_exit, format_duration, format_memory

#: A task that runs this long gives the tasks behind it to other slots, and then to other nodes.
_STALLED_AFTER = 3 * BATCH_SECONDS
_RETURN_AFTER = 1.0
#: Batch systems signal a job's processes one by one, so a task may fail just before its runner
#: hears why. A failure is charged only after this wait, which is longer for a death by signal.
_CONFIRM_FAILURE, _CONFIRM_KILL = 0.5, MAX_SIGNAL_DELAY
#: Waits for late signals extend a time limit by at most its own length and these seconds.
_EXTRA_WAIT = 5.0
_MAX_DEATHS_WHILE_LOADING = 3
_SAMPLED_FROM = 0.1
#: A task that fails this soon after the kernel has killed for memory has likely lost a child.
_AFTER_A_KILL = 30.0
#: Seconds for a slot's exit handlers, and for those of one whose GPU another task waits for.
_EXIT_GRACE, _GPU_EXIT_GRACE = 30.0, 3.0
#: Once the node starts no more tasks, an idle parent has so long to hear of that and to save.
_IDLE_PARENT_GRACE = 3.0
#: For an idle slot beyond one for each core, which recursion may soon need again.
_SURPLUS_GRACE = 30.0


class SlotPool:
    """Runs the tasks that a node holds on its slots, in batches."""

    def __init__(
        self, binder: Binder, journal: JournalWriter, start_slot: Callable[[EnvChanges], Slot]
    ) -> None:
        #: Whether the manager should hear of something soon. Whoever tells it resets this.
        self.has_news = False
        self.finished = 0
        #: Between exchanges, as the manager last asked.
        self.interval = SHORTEST_INTERVAL
        #: A task that starts before this has the whole job, near enough.
        self.early_until = math.inf
        #: Why this node cannot run tasks, once that is known.
        self.fault: Broken | None = None
        self._binder, self._size = binder, binder.size.cores
        self._memory = NodeMemory()
        #: Tasks that met an exhausted slot, and run again in a new one.
        self._needs_new_slot: set[Key] = set()
        self._journal = journal
        self._start_slot = start_slot
        # One starts while the engine attaches; the rest only when there is work for them.
        self._slots = {0: start_slot(binder.changes({}, [Binding(Demand(), [], [])], None))}
        self._submissions: dict[r.SubmissionId, Submission] = {}
        self._queue: deque[Work] = deque()
        self._queue_moved_at = 0.0
        #: Dismissed slots, each with the time at which it is killed.
        self._exiting: dict[Slot, float] = {}
        self._unconfirmed: list[tuple[float, Outcome]] = []
        self._sizer = BatchSizer()
        #: How many tasks like the latest the node can run together.
        self._at_once = self._size
        self._is_open, self._closed_at = True, math.inf
        self._is_signalled = False
        self._deaths_while_loading = 0

    @property
    def running(self) -> int:
        return sum(slot.is_busy for slot in self._slots.values())

    @property
    def is_empty(self) -> bool:
        return not (self.running or self._queue or self._unconfirmed)

    @property
    def idle_share(self) -> float:
        return max(0, self.room().cores) / self._size

    def _unused(self, depth: int | None = None) -> tuple[Room, list[int]]:
        """A blocked task lends its share to tasks of other depths. Those of its own could all
        become blocked in their turn, and each would hold a process."""
        slots = self._slots.values()
        room, cpus = self._binder.unused(slot.binding for slot in slots if slot.is_active)
        if depth in self._blocked_depths:
            peers = (slot.binding for slot in slots if slot.is_busy and slot.depth == depth)
            room = room.shared_with(self._binder.unused(peers)[0])
        return room, cpus

    @property
    def _blocked_depths(self) -> set[int]:
        return {slot.depth for slot in self._slots.values() if slot.blocked_since is not None}

    def room(self, depth: int | None = None) -> Room:
        """The room for tasks that are to start at once: none while others wait here."""
        return self._unused(depth)[0] if self._is_open and not self._queue else Room()

    def room_by_depth(self) -> dict[int, Room]:
        return {depth: self.room(depth) for depth in self._blocked_depths}

    @property
    def prefetch(self) -> int:
        """How many more tasks may wait here."""
        return max(0, self._prefetch_size - len(self._queue)) if self._is_open else 0

    @property
    def _prefetch_size(self) -> int:
        return self._sizer.prefetch_count(self._at_once, self.interval)

    def running_since(self, when: float) -> dict[Key, Slot]:
        """The tasks that had begun by then, and their slots."""
        busy = (slot for slot in self._slots.values() if slot.since <= when)
        return {slot.current.attempt.key: slot for slot in busy if slot.current}

    def connections(self) -> list[Connection]:
        return [slot.connection for slot in self._slots.values()]

    def take(self, submissions: Iterable[Submission], work: list[Work], now: float) -> None:
        for submission in submissions:
            self._submissions.setdefault(submission.id, submission)
        if work:
            self._journal.append(r.Assigned([each.attempt for each in work]))
            self._queue += work
            self._queue_moved_at = now

    def drop(self, keys: Collection[Key], now: float) -> None:
        """Give up these tasks, running or not. One that has failed already is reported as that."""
        self._check_slots(now)
        keys = {*keys} - {outcome.attempt.key for _, outcome in self._unconfirmed}
        interrupted = []
        for number, slot in list(self._slots.items()):
            if any(work.attempt.key in keys for work in slot.batch):
                self._requeue(slot.revoke(now))
                if slot.current and slot.current.attempt.key in keys:
                    interrupted.append(slot.ended(r.Verdict.INTERRUPTED, "by a cancel", now))
                    self._slots.pop(number).kill()
        self._queue = deque(work for work in self._queue if work.attempt.key not in keys)
        self._write(r.Returned(list(keys), interrupted))

    def close(self, now: float, *, signalled: bool) -> None:
        """Start no more tasks. After a signal from outside, no failure is a task's own."""
        self._is_open, self._closed_at = False, min(self._closed_at, now)
        self._is_signalled |= signalled
        for slot in self._slots.values():
            self._requeue(slot.revoke(now))

    def _dismiss(self, number: int, now: float) -> None:
        slot = self._slots.pop(number)
        if slot.submission:
            slot.dismiss()
            self._exiting[slot] = now + _EXIT_GRACE
        else:
            slot.kill()

    def dismiss_idle(self, now: float) -> None:
        for number in [number for number, slot in self._slots.items() if not slot.is_busy]:
            self._dismiss(number, now)

    def reap_exiting(self, now: float) -> bool:
        """Returns whether any dismissed slot has yet to end."""
        for slot, deadline in list(self._exiting.items()):
            if slot.child.process.poll() is not None or now >= deadline:
                del self._exiting[slot]
                slot.kill()
        return bool(self._exiting)

    def terminate(self) -> None:
        for slot in self._slots.values():
            slot.child.signal(signal.SIGTERM)

    def kill(self) -> None:
        """End the slots. The manager works out from the journal which tasks that cut off."""
        while self._slots:
            self._slots.popitem()[1].kill()
        self.reap_exiting(math.inf)

    def charge_failures(self, now: float) -> None:
        due = [outcome for when, outcome in self._unconfirmed if when <= now]
        self._unconfirmed = [entry for entry in self._unconfirmed if entry[0] > now]
        if self._is_signalled:
            self._unconfirmed.clear()
        elif due:
            self._write(*due)

    def _check_slots(self, now: float) -> None:
        for number, slot in list(self._slots.items()):
            status = slot.child.reap()
            if isinstance(last_word := self._listen(slot, now), Broken):
                self.fault = last_word
                self.close(now, signalled=False)
                self._slots.pop(number).kill()
            elif last_word:
                self._replace_exhausted(number, now)
            elif status is not None:
                self._handle_exit(number, status, now)
            elif slot.is_busy:
                self._watch(number, now)
            elif slot.needs_restart or (
                len(self._slots) > self._places and now - slot.since > _SURPLUS_GRACE
            ):
                self._dismiss(number, now)
        self.reap_exiting(now)

    def step(self, now: float) -> None:
        self._check_slots(now)
        busy = (s for s in self._slots.values() if s.current and now - s.since > _SAMPLED_FROM)
        self._memory.sample({slot.child.process.pid: slot.gauge for slot in busy}, now)
        self.charge_failures(now)
        if self._is_open:
            self._start_batches(now)
        if now - self._queue_moved_at > max(_RETURN_AFTER, 2 * self.interval) and self._queue:
            self._sizer = BatchSizer()
            self._give_back(keep=0)
        elif not self._is_open:
            self._give_back(keep=0)
        elif len(self._queue) > 2 * self._prefetch_size + self._at_once:  # They have slowed down.
            self._give_back(keep=self._prefetch_size)

    def _give_back(self, keep: int) -> None:
        if surplus := [self._queue.pop().attempt.key for _ in range(len(self._queue) - keep)]:
            self._write(r.Returned(surplus[::-1]))

    def _listen(self, slot: Slot, now: float) -> Broken | Exhausted | None:
        """Handle its messages. Returns the one after which it cannot go on, if any."""
        for message in slot.messages():
            match message:
                case BatchDone(tasks, seconds, needs_restart):
                    self._requeue(slot.revoke(now))
                    slot.finish_batch()
                    # No other task will have a rank's environment.
                    slot.needs_restart = needs_restart or slot.binding.demand.ranks > 0
                    self._sizer.learn(tasks, seconds)
                    self._deaths_while_loading = 0
                    self.finished += tasks
                    slot.tasks_run += tasks
                    self.has_news = True
                case Failed(outcome, was_killed):
                    since = now - min((outcome.seconds or 0) + 1, _AFTER_A_KILL)
                    if was_killed or self._memory.has_killed_since(since, now):
                        self._blame_memory(slot, outcome)
                    self._unconfirmed.append((now + _CONFIRM_FAILURE, outcome))
                case Waiting(seconds):
                    self.has_news |= slot.observe(now)
                    slot.waited += seconds
                case Lending():
                    self._lend(slot, message, now)
                case Broken() | Exhausted():
                    return message
        return None

    def _lend(self, slot: Slot, lending: Lending, now: float) -> None:
        self._requeue(slot.revoke(now))
        assert slot.current
        slot.blocked_since = (slot.blocked_since or now) if lending.is_blocked else None
        slot.idle_since = now if lending.is_idle else None
        self._write(r.Blocked(slot.current.attempt.key, lending.is_blocked, lending.is_idle))
        if lending.is_blocked:
            self._sizer = BatchSizer()

    def _replace_exhausted(self, number: int, now: float) -> None:
        slot = self._slots[number]
        self._requeue(slot.revoke(now))
        if slot.current:
            self._requeue([slot.current])
            self._needs_new_slot.add(slot.current.attempt.key)
        self._queue_moved_at = now
        self._dismiss(number, now)

    def _blame_memory(self, slot: Slot, outcome: Outcome) -> None:
        """Have the task run again with more room, unless it had all that there is."""
        demand, node = slot.binding.demand, self._binder.size
        peak = (
            f"its peak was {format_memory(outcome.peak_memory)}, and "
            if outcome.peak_memory
            else ""
        )
        limit = f"the limit on this node is {format_memory((node.memory or 0) * 2**20)}"
        error = (outcome.error or "").rstrip(".")
        outcome.error = f"{error}. It has probably run out of memory: {peak}{limit}."
        if demand.cores < node.cores and not demand.spans_job:
            outcome.verdict = r.Verdict.OUT_OF_MEMORY
            # If it ran alone anyway, only the whole node is worth another try.
            outcome.next_scale = 2 * slot.batch[0].scale if slot.had_neighbours else node.cores
        for other in self._slots.values():  # They may hold what earlier tasks have left.
            other.needs_restart |= bool(other.tasks_run) and not other.is_busy

    def _watch(self, number: int, now: float) -> None:
        slot = self._slots[number]
        self.has_news |= slot.observe(now)
        if not (slot.current and slot.submission):
            return
        if now - max(slot.idle_since or now, self._closed_at) > _IDLE_PARENT_GRACE:
            why = "It was waiting for its children when its job was ending."
            self._write(slot.ended(r.Verdict.INTERRUPTED, why, now))
            self._slots.pop(number).kill()
            return
        limit = slot.submission.options.get("time_limit")
        if now - slot.since > min(_STALLED_AFTER, limit or _STALLED_AFTER):
            if revoked := slot.revoke(now):
                self._requeue(revoked)
                self._sizer = BatchSizer()
            if limit and now - slot.since > limit + min(slot.waited, limit + _EXTRA_WAIT):
                error = f"The task ran past its time_limit of {format_duration(limit)}."
                outcome = slot.ended(r.Verdict.TIMED_OUT, error, now)
                kill_tree(slot.child.process.pid)
                slot.child.reap(wait=True)
                outcome.peak_memory = slot.gauge.peak_of_dead(slot.child.peak_memory) or None
                self._slots.pop(number).kill()
                self._write(outcome)

    def _handle_exit(self, number: int, status: int, now: float) -> None:
        slot = self._slots.pop(number)
        self._requeue(slot.revoke(now))
        peak = slot.gauge.peak_of_dead(slot.child.peak_memory)
        how = describe_exit(status)
        if slot.current:
            error = f"The task's process ended with {how}.{limits_behind(how)}"
            outcome = slot.ended(r.Verdict.CRASHED, error, now)
            outcome.peak_memory = peak or None
            if status == -signal.SIGKILL:
                self._blame_memory(slot, outcome)
            was_killed = -status in (signal.SIGTERM, signal.SIGKILL)
            delay = _CONFIRM_KILL if was_killed else _CONFIRM_FAILURE
            self._unconfirmed.append((now + delay, outcome))
        elif slot.is_busy and self._is_open:
            self._deaths_while_loading += 1
            if self._deaths_while_loading >= _MAX_DEATHS_WHILE_LOADING * self._size:
                message = f"Task processes keep ending with {how} while they load the code."
                self.fault = Broken(message + limits_behind(how))
        slot.kill()
        self.has_news = True

    def _start_batches(self, now: float) -> None:
        if not self._queue:
            return
        (room, cpus), has_started = self._unused(), False
        blocked_depths = self._blocked_depths
        while self._queue:
            first = self._queue[0]
            submission = self._submissions[first.submission]
            if blocked_depths:
                room, cpus = self._unused(submission.depth)
            demand = Demand.of(submission.options)._replace(scale=first.scale).on(self._binder.size)
            fitting = room.count(demand)
            if fitting < (first.rank.local_size if first.rank else 1):
                if submission.depth not in blocked_depths:
                    break
                self._return_depth(submission.depth)
                continue
            if first.rank:
                self._binder.free_port(first.rank.port)
                ranks = min(first.rank.local_size, len(self._queue))
                batches = [[self._queue.popleft()] for _ in range(ranks)]
            else:
                size = min(self._sizer.batch_size, len(self._queue) // fitting)
                batches = [self._next_batch(size)]
            self._at_once = self._binder.capacity(demand)
            bindings = [self._binder.take(demand, room, cpus) for _ in batches]
            for batch, binding in zip(batches, bindings, strict=True):
                changes = self._binder.changes(submission.options, bindings, batch[0].rank)
                keys = [work.attempt.key for work in batch]
                most = submission.options.get("max_tasks_per_child", math.inf)
                if keys[0] in self._needs_new_slot:
                    self._needs_new_slot.remove(keys[0])
                    most = 1
                number = self._find_slot(submission, binding, changes, most, now)
                self._journal.append(r.BatchStarted(number, keys, now < self.early_until))
                self._slots[number].run(submission, batch, binding, self._binder.size, now)
            self._queue_moved_at, has_started = now, True
        if has_started and self.running > 1:
            for slot in self._slots.values():
                slot.had_neighbours = True

    def _return_depth(self, depth: int) -> None:
        """Give back the waiting tasks of this depth, which could wait for blocked ones for good."""
        submissions, queue = self._submissions, self._queue
        self._queue = deque(work for work in queue if submissions[work.submission].depth != depth)
        returned = (work for work in queue if submissions[work.submission].depth == depth)
        self._write(r.Returned([work.attempt.key for work in returned]))

    def _find_slot(
        self, submission: Submission, binding: Binding, changes: EnvChanges, most: float, now: float
    ) -> int:
        """An idle slot that suits, and has run fewer than `most` tasks; or else a new one."""
        idle = {number: slot for number, slot in self._slots.items() if not slot.is_busy}
        usable = (n for n, slot in idle.items() if slot.tasks_run < most and not slot.needs_restart)
        suitable = (n for n in usable if idle[n].suits(submission, changes))
        if (found := next(suitable, None)) is not None:
            return found
        for number, slot in idle.items():  # An idle one may still hold the device's memory.
            if not {*binding.gpus}.isdisjoint(slot.binding.gpus):
                self._dismiss(number, now)
        for slot in self._exiting:
            if not {*binding.gpus}.isdisjoint(slot.binding.gpus):
                with suppress(TimeoutExpired):
                    slot.child.process.wait(_GPU_EXIT_GRACE)
                self._exiting[slot] = now
        self.reap_exiting(now)
        is_full = idle and len(self._slots) >= self._places
        number = min(idle if is_full else {*range(len(self._slots) + 1)} - self._slots.keys())
        if number in self._slots:
            self._dismiss(number, now)
        self._slots[number] = self._start_slot(changes)
        return number

    @property
    def _places(self) -> int:
        """How many slots the node may have."""
        return self._size + sum(slot.blocked_since is not None for slot in self._slots.values())

    def _next_batch(self, size: int) -> list[Work]:
        queue = self._queue
        batch = [first := queue.popleft()]
        while len(batch) < size and queue and queue[0].submission == first.submission:
            if queue[0].scale != first.scale:
                break
            batch.append(queue.popleft())
        return batch

    def _requeue(self, work: list[Work]) -> None:
        self._queue.extendleft(reversed(work))

    def _write(self, *records: Outcome | r.Returned | r.Blocked) -> None:
        self._journal.append(*records)
        self.has_news = True
