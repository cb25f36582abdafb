"""What a manager needs from any queue."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from hpcdispatch.journal.records import JobEnd, JobState

#: sbatch retries by itself for 120 s when the controller is full.
SUBMIT_TIMEOUT = 150
QUERY_TIMEOUT = 60
#: Where no batch system ends a job: seconds from our first TERM to the KILL.
KILL_WAIT = 15


class PoolLimits(NamedTuple):
    """What a manager's decisions need to know of a pool's scheduler."""

    max_jobs: int
    poll_interval: float
    is_batch: bool
    is_loopback: bool


class Report(NamedTuple):
    """What a queue says of one job."""

    state: JobState
    reason: str = ""
    end: JobEnd | None = None
    #: It will not start unless someone acts.
    is_stuck: bool = False
    is_suspended: bool = False
    #: It waits, or was ended, since none of the nodes that it may have is up.
    lacks_nodes: bool = False
    #: Where it runs or ran, if that is one host.
    host: str = ""
    #: Its walltime as it now stands, and on how many nodes it runs. Zero where the queue is silent.
    time_limit: float = 0
    nodes: int = 0
    #: The likely cause of its end, should it turn out never to have started.
    hint: str = ""


class Submitted(NamedTuple):
    id: str
    #: What the queue said besides.
    warnings: str = ""


FORGOTTEN = Report(JobState.ENDED, "no longer known to the scheduler", JobEnd.FORGOTTEN)
PROCESS_GONE = Report(JobState.ENDED, "its process is gone", JobEnd.OTHER)


def is_overdue(age: float, walltime: float | None) -> bool:
    """Whether a job hangs past its walltime. A runner that works leaves in time by itself."""
    return walltime is not None and age > walltime + 2


class QueueError(Exception):
    """The queue gave no usable answer. A submission may have gone through all the same."""


class RefusedError(QueueError):
    """The queue refused a job: for its options or, if it has taken those before, for a while."""


class UnusableError(RefusedError):
    """The queue cannot be used from here, however long we wait."""


class LimitError(QueueError):
    """The user has as many jobs in the queue as it allows."""


class Queue(Protocol):
    """The commands of one pool's scheduler. Each method may raise QueueError."""

    def submit(
        self, name: str, script: str, after: str | None, avoid: Collection[str]
    ) -> Submitted:
        """Queue a job, if need be to wait for the end of job `after`.

        If the scheduler can be told so, the job stays off the hosts in `avoid`.
        """

    def try_submit(self, script: str) -> None:
        """Raise what `submit` would, but leave no job."""

    def find(self, name: str) -> str | None:
        """The id of the job that was submitted under this name, if there is one."""

    def poll(self, ids: Collection[str]) -> dict[str, Report]:
        """What is known of these jobs. One about which nothing was learned is left out."""

    def cancel(self, ids: Collection[str]) -> None: ...
