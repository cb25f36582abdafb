"""An exchange: one engine call that carries a whole node's tasks out and its outcomes back.

What comes back is simply the next bytes of the node's journal. Asking from an offset acknowledges
all before it, and when the node is gone the manager reads the rest from the file instead.
"""

from msgspec import Struct

from hpcdispatch.journal.records import Arguments, Attempt, Key, Submission, SubmissionId

#: Not a request: it makes the runner answer the one that it holds, so that another can follow.
WAKE = b""


class Work(Struct, array_like=True, gc=False):
    attempt: Attempt
    submission: SubmissionId
    arguments: Arguments


class Request(Struct):
    #: The manager's lease and a count. A request that may not have arrived is sent again.
    number: tuple[int, int]
    offset: int
    #: For how long the runner may hold the request while it has no news.
    patience: float
    submissions: list[Submission]
    work: list[Work]
    drop: list[Key]
    dismiss: bool


class Reply(Struct):
    journal: bytes
    #: How many more tasks the node would take now, and how many of those would start at once.
    wants: int
    idle_slots: int
    #: Seconds until the node ends the tasks that still run.
    time_left: float | None
    #: Whether that is still nearly all the time that it had.
    is_early: bool
