"""What a manager knows of one node of one job."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from hpcdispatch.engines.messages import Work
from hpcdispatch.journal.records import Attempt, Cause, Hello, Key, Leaving
from hpcdispatch.manager.core.tasks.ready import Kind
from hpcdispatch.resources import Demand, Room, Size


@dataclass(eq=False)
class Node:
    job: str
    rank: str
    heard_at: float

    # From its journal, so a new manager knows these too.
    hello: Hello | None = None
    held: dict[Key, Attempt] = field(default_factory=dict)
    #: The kind of each held task that is not plain, and how many there are of each.
    kinds: dict[Key, Kind] = field(default_factory=dict)
    tally: Counter[Kind] = field(default_factory=Counter)
    batches: dict[int, list[Key]] = field(default_factory=dict)
    #: The slots that may have moved on to another task since `newly_running`.
    moving: set[int] = field(default_factory=set)
    #: The tasks that had the whole job: each began early, and first in its slot.
    openers: set[Key] = field(default_factory=set)
    checkpointed: set[Key] = field(default_factory=set)
    has_taken: bool = False
    leaving: Leaving | None = None
    has_left: bool = False
    left_at: float | None = None

    # From its last reply, less what it has been assigned since.
    has_replied: bool = False
    room: Room = field(default_factory=Room)
    spare: int = 0
    rendezvous: tuple[str, int] | None = None
    ends_at: float = math.inf
    is_early: bool = False
    #: Whether it had all its time and no task when this round began.
    is_fresh: bool = False

    # For its next request.
    outbox: list[Work] = field(default_factory=list)
    drops: list[Key] = field(default_factory=list)
    is_dismissed: bool = False

    #: When its runner was known to have ended, in good order or not.
    ended_at: float | None = None
    #: Its tasks have been taken from it.
    is_written_off: bool = False
    died_running: list[Key] = field(default_factory=list)
    #: How many of those go on from a saved state, which may be older than they meant.
    died_saving: int = 0

    @property
    def size(self) -> Size:
        return self.hello.size if self.hello else Size(cores=0)

    def occupy(self, demand: Demand, count: int = 1) -> None:
        """Tasks beyond its room wait on the node, and leave no room for any that come later."""
        self.spare -= max(0, count - self.room.count(demand))
        for _ in range(min(count, self.size.cores + 1)):
            self.room.take(demand, self.room.choose_gpus(demand))

    @property
    def is_open(self) -> bool:
        return not (self.leaving or self.is_dismissed or self.is_written_off or self.ended_at)

    @property
    def was_signalled(self) -> bool:
        return self.leaving is not None and self.leaving.cause in (Cause.WARNED, Cause.TERMINATED)

    def running(self) -> list[Key]:
        return list(dict.fromkeys(filter(None, map(self._current, self.batches))))

    def newly_running(self) -> list[Key]:
        current = {slot: key for slot in self.moving if (key := self._current(slot))}
        self.moving = {slot for slot, key in current.items() if key != self.batches[slot][-1]}
        return list(current.values())

    def _current(self, slot: int) -> Key | None:
        return next(filter(self.held.__contains__, self.batches[slot]), None)
