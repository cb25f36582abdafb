"""An exchange: one engine call that carries a whole node's tasks out and its outcomes back.

What comes back is simply the next bytes of the node's journal. Asking from an offset acknowledges
all before it, and when the node is gone the manager reads the rest from the file instead.

Jobs of the same version must understand these messages, so a field keeps its name on the wire.
"""

from msgspec import Struct

from hpcdispatch.journal import records as r
from hpcdispatch.resources import Room

#: Not a request: it makes the runner answer the one that it holds, so that another can follow.
WAKE = b""
#: Between the replies of a busy node.
SHORTEST_INTERVAL = 0.2
#: Exchanges a second that a manager asks of all its nodes together.
_EXCHANGE_RATE = 200


def exchange_interval(nodes: int) -> float:
    return max(SHORTEST_INTERVAL, nodes / _EXCHANGE_RATE)


class Rank(Struct, array_like=True):
    """One process of a gang."""

    rank: int
    #: Its place among the gang's ranks on its node, and how many those are.
    local: int
    local_size: int
    #: Where rank 0 may listen. There is no host if all ranks are on one node.
    host: str | None
    port: int


class Work(Struct, array_like=True, gc=False):
    """One attempt at a task, with all that a slot needs to run it."""

    attempt: r.Attempt
    submission: r.SubmissionId
    arguments: r.Arguments
    details: r.Details | None = None
    #: The results that its details say it needs.
    values: list[r.Stored] | None = None
    rank: Rank | None = None
    #: See `Demand.scale`.
    scale: int = 1
    #: The latest attempt that is known to have saved a checkpoint.
    saved_by: r.Attempt | None = None


class DebugRequest(Struct):
    """From a client to the process that runs one task for `debug`."""

    run_dir: str
    submission: r.Submission
    work: Work
    argv: list[bytes]
    #: Whether it starts from what the task has saved.
    goes_on: bool


class Request(Struct, rename={"max_wait": "patience"}):
    """From the manager to a runner."""

    #: The manager's lease and a count. A request that may not have arrived is sent again.
    number: tuple[int, int]
    offset: int
    #: For how long the runner may hold the request while it has no news.
    max_wait: float
    #: The least time between its replies while all its slots have work.
    interval: float
    submissions: list[r.Submission]
    work: list[Work]
    drop: list[r.Key]
    dismiss: bool
    #: The job's walltime at the last poll, or zero.
    time_limit: float = 0
    #: Whether its tasks are to save and end, as they do at the walltime.
    warn: bool = False


class Reply(Struct, rename={"prefetch": "spare"}):
    """From a runner to the manager."""

    journal: bytes
    #: For tasks that are to start at once, and how many more than those may wait on the node.
    room: Room
    prefetch: int
    #: Seconds until the node ends the tasks that still run.
    time_left: float | None
    #: Whether that is still nearly all the time that it had.
    is_early: bool
    #: An address and port that it keeps free for the next gang.
    rendezvous: tuple[str, int]
    #: The smaller room for tasks of each depth at which one is blocked: see `SlotPool.room`.
    room_by_depth: dict[int, Room] = {}


class ClusterLoad(Struct):
    """What the head of a `Cluster` knows of its workers."""

    #: How many are connected from each job, and the jobs that run a task.
    workers: dict[str, int] = {}
    busy: set[str] = set()
    #: How many workers the engine could use.
    wanted: int = 0
