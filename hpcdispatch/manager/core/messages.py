"""What goes into the core and what comes out: observations, and requests."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from hpcdispatch.engines.messages import ClusterLoad, Reply, Work
from hpcdispatch.journal import records as r

# Requests. Those to the queue are answered in a later step.


class Submit(NamedTuple):
    job: r.Job
    after_id: str | None


class Find(NamedTuple):
    """Look a job up by its name, since its submission gave no id."""

    job: r.Job


class Poll(NamedTuple):
    #: All of one pool, as for `Cancel`.
    jobs: list[r.Job]
    began: float


class Cancel(NamedTuple):
    jobs: list[r.Job]


class ReadLog(NamedTuple):
    """Read the end of a job's log, for the very next step."""

    job: r.Job


class Exchange(NamedTuple):
    """Send this to a node until a `NodeReply` comes. A node has one exchange at a time."""

    job: str
    #: The node's index in its job, here and below.
    node: str
    work: list[Work]
    drop: list[r.Key]
    dismiss: bool


class Wake(NamedTuple):
    """Have a node reply now, since there is more to send."""

    job: str
    node: str


class Retire(NamedTuple):
    """Have a job's workers leave a `Cluster`, giving their running tasks so many seconds."""

    job: str
    timeout: float


class RunOnEnd(NamedTuple):
    """Run the user's `on_end` command. Its answer is what went wrong, if anything."""

    line: str
    directory: str
    #: As `status` has it.
    state: str


QueueRequest = Submit | Find | Poll | Cancel
Request = QueueRequest | ReadLog | Exchange | Wake | Retire | RunOnEnd


# Observations


class Answer(NamedTuple):
    request: QueueRequest | ReadLog | RunOnEnd
    #: What the queue's method returned or the QueueError that it raised; or the log's text.
    value: Any


class NodeRecords(NamedTuple):
    """The next records of a node's journal. Seeing them again later does no harm."""

    job: str
    node: str
    records: Iterable[r.NodeRecord]


class NodeReply(NamedTuple):
    """The end of an exchange. The records in it come first, as `NodeRecords`."""

    job: str
    node: str
    reply: Reply


class FolderListing(NamedTuple):
    """A job's folder. The journals that it lists come first, as `NodeRecords`."""

    job: str
    files: r.JobFiles


class Shutdown:
    """This manager must leave, so it is to record what it has seen and start nothing."""


#: A record among them is journalled as it is.
Observation = (
    Answer | NodeRecords | NodeReply | FolderListing | ClusterLoad | Shutdown | r.ManagerRecord
)


class Decisions(NamedTuple):
    """The result of a step. The records must be on disk before any request is carried out."""

    records: list[r.ManagerRecord]
    requests: list[Request]
    #: Whether this manager has nothing more to do.
    is_over: bool

    @property
    def changes_anything(self) -> bool:
        """Whether it does more than look, and note what it saw running."""
        has_news = any(type(record) is not r.Running for record in self.records)
        return has_news or not all(map(_only_looks, self.requests))


def _only_looks(request: Request) -> bool:
    if isinstance(request, Exchange):
        return not (request.work or request.drop or request.dismiss)
    return isinstance(request, Poll | Find | ReadLog)
