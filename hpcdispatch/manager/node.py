"""What a manager knows of one node of one job."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from hpcdispatch.engines.messages import Work
from hpcdispatch.journal.records import Attempt, Cause, Hello, Key, Leaving


@dataclass(eq=False)
class Node:
    job: str
    rank: str
    heard_at: float

    # From its journal, so a new manager knows these too.
    hello: Hello | None = None
    held: dict[Key, Attempt] = field(default_factory=dict)
    batches: dict[int, list[Key]] = field(default_factory=dict)
    #: The tasks that had the whole job: each began early, and first in its slot.
    openers: set[Key] = field(default_factory=set)
    checkpointed: set[Key] = field(default_factory=set)
    has_taken: bool = False
    leaving: Leaving | None = None
    has_left: bool = False
    left_at: float | None = None

    # From its last reply, less what it has been assigned since.
    has_replied: bool = False
    wants: int = 0
    idle_slots: int = 0
    ends_at: float = math.inf
    is_early: bool = False

    # For its next request.
    outbox: list[Work] = field(default_factory=list)
    drops: list[Key] = field(default_factory=list)
    is_dismissed: bool = False

    #: When its runner was known to have ended, in good order or not.
    ended_at: float | None = None
    #: Its tasks have been taken from it.
    is_written_off: bool = False
    died_running: int = 0

    @property
    def slots(self) -> int:
        return self.hello.slots if self.hello else 0

    @property
    def is_open(self) -> bool:
        return not (self.leaving or self.is_dismissed or self.is_written_off or self.ended_at)

    @property
    def was_signalled(self) -> bool:
        return self.leaving is not None and self.leaving.cause in (Cause.WARNED, Cause.TERMINATED)

    def running(self) -> list[Key]:
        firsts = (
            next(filter(self.held.__contains__, keys), None) for keys in self.batches.values()
        )
        return list(dict.fromkeys(filter(None, firsts)))
