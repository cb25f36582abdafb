"""Everything that a journal can hold. On disk each record is a MessagePack array.

This file is the run format: add fields only at the end, with a default.
See docs/internals/run-format.md.
"""

import hashlib
import re
import shlex
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from msgspec import Struct

from hpcdispatch import errors
from hpcdispatch.processes import ProcessId
from hpcdispatch.resources import Size

#: A task's identity. In a node's journal, the rank of a gang follows it in four more bytes.
Key = bytes
KEY_BYTES = 16
#: The number of the client that made a submission, and a count within that client.
SubmissionId = tuple[int, int]


def rank_key(key: Key, rank: int) -> Key:
    return key + rank.to_bytes(4, "big")


def split_key(key: Key) -> tuple[Key, int]:
    return key[:KEY_BYTES], int.from_bytes(key[KEY_BYTES:], "big")


def storable(text: str) -> str:
    """Text that a record can hold: a byte that was not UTF-8 is escaped."""
    return text.encode(errors="backslashreplace").decode()


class Part(Struct, array_like=True, gc=False):
    """Plain data inside a record."""


class Record(Struct, array_like=True, gc=False, tag=True):
    """One entry of a journal. Its tag on disk is its class name, unless it names another."""


class Blob(Part):
    """A file in blobs/, named by the hash of its content."""

    name: str
    #: Null on disk. `name` is a journal, which holds the value at this offset, length and CRC.
    span: tuple[int, int, int] | None = None


#: A pickle, or the blob that holds it.
Stored = bytes | Blob
#: One pickle of `(args, kwargs)` or, where that would be large, each argument by itself.
Arguments = bytes | tuple[list[Stored], dict[str, Stored]]


#: The keyword of an argument that is no parameter, and so in no row.
HIDDEN = "\0"


def place_of(part: Stored) -> object:
    """A key by which to tell stored values apart without fetching them."""
    return part if isinstance(part, bytes) else (part.name, part.span)


def parts_of(arguments: Arguments) -> list[Stored]:
    return [arguments] if isinstance(arguments, bytes) else [*arguments[0], *arguments[1].values()]


def size_of(arguments: Arguments) -> int:
    """About how many bytes they take in a record."""
    if type(arguments) is bytes:
        return len(arguments)
    return sum(40 + (len(part) if isinstance(part, bytes) else 0) for part in parts_of(arguments))


class Attempt(Part):
    """One try at running a task."""

    key: Key
    round: int
    #: How many earlier attempts of this round have ended.
    number: int


# What clients write.


class Opened(Record):
    """The first record of a client."""

    process: ProcessId
    #: For the client of a slot, through which its tasks submit children: the slot's job.
    job: str = ""


class Origin(Record):
    """How a client that submits was started. Secrets are taken out of its words."""

    #: As one would type it.
    line: str
    at: float
    #: Of the git repository that it was started in, and whether tracked files differed from that.
    commit: str | None
    has_changes: bool


class Pool(Part):
    """A set of identical jobs: how to make one, and how many there may be."""

    #: Changes when the jobs would differ.
    id: str
    scheduler: str
    options: dict[str, Any]
    script: str
    #: What a job is expected to get.
    size: Size
    #: Where, and by which hpcdispatch, the script was rendered.
    directory: str
    version: str
    is_edited: bool = False
    #: Digests of the scripts that `setup` runs and the variables that it names. Not in format 1.
    setup_files: dict[str, str] = {}
    setup_variables: dict[str, str] = {}
    #: Whether all its runners are on the manager's host.
    is_loopback: bool = False
    #: A digest of its `setup`, `env` and `python`. A task runs only in pools that have one of its
    #: client's. Format 1 has none.
    setup_id: str = ""

    @property
    def run_dir(self) -> str:
        """The run directory to which its jobs write."""
        found = re.search(r"(?m)HPCDISPATCH_JOB=(.+)/\$job_name$", self.script)
        return shlex.split(found[1])[0].removesuffix("/jobs") if found else ""

    @staticmethod
    def id_of(script: str, *digests: str) -> str:
        text = "".join([script, *digests])
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


class RunConfig(Record, tag="Asked"):
    """The pools and settings for the waiting work. It lifts a stop, and resets the breakers."""

    settings: dict[str, Any]
    pools: list[Pool]
    #: One more than any that its client had seen, so the highest is the newest.
    number: int = 0
    #: Pools with the setups of earlier clients, for their tasks alone.
    other_pools: list[Pool] = []
    #: For those of the earlier clients whose pools it changes, the ids of the new ones.
    reassigned: dict[int, list[str]] = {}


class Code(Part):
    """All that a slot needs to call a function as its submitter would."""

    function: Stored
    #: The user's own modules; see `tasks.code.modules`.
    modules: Stored
    directory: str
    path: list[str]
    python: str
    #: In format 1, the globals that the submitter had changed in those modules.
    changed_globals: Stored | None = None
    initializer: Stored | None = None
    #: The folder in uploads/ that holds the `upload_files`.
    uploads: str | None = None
    #: The submitter's variables and `sys.argv` for imports, and how they differed for the call.
    #: Both point into its private file. Format 1 has neither.
    environment: Blob | None = None
    environment_changes: Blob | None = None
    #: See `tasks.code.module_state` and `tasks.process_settings`.
    module_state: Stored | None = None
    process_settings: Stored | None = None
    #: Variables and files that the code names, for where its reads cannot be seen.
    named_variables: list[str] = []
    named_files: list[str] = []
    #: Whether what its imports read counts as read by each task.
    tracks_imports: bool = False
    #: For when its private file is gone: a function's `sys.argv`, unless that holds a secret.
    argv: list[bytes] | None = None
    #: Likewise, the names of those of the submitter's credentials that the code names.
    credentials: list[str] = []
    #: Whether the code names a dispatcher, and so may submit children.
    may_submit: bool = False
    #: For a child: its parent's module state, applied after the initializer.
    later_state: Stored | None = None


class Submission(Record):
    """What a number of tasks have in common."""

    id: SubmissionId
    name: str
    code: Code
    options: dict[str, Any]
    #: The names of the function's positional parameters.
    parameters: list[str]
    #: Shared by the submissions of one function and version, whatever edits it goes through.
    lineage: bytes
    #: A digest of each function, class and global that the function reaches, and of all these.
    fingerprint: dict[str, bytes]
    code_id: bytes
    #: Its version, defaults and bound keywords, to tell rows apart that would look alike.
    traits: dict[str, bool | float | int | str | None] = {}
    #: Shared by the submissions of a graph that stops at its first failure.
    halt_group: str = ""
    #: Of Python, and of the installed packages that the code uses.
    versions: dict[str, str] = {}
    #: A digest of each of the code's `named_variables`.
    variables: dict[str, bytes] = {}
    #: The client whose `Origin` it has. That is not its own if `resume` has copied it.
    origin: int = 0
    #: If a task made it: that attempt, its `code_id`, and the keys from the root down to that task.
    parent: Attempt | None = None
    parent_code_id: bytes = b""
    ancestors: list[Key] = []

    @property
    def depth(self) -> int:
        return len(self.ancestors)

    @property
    def origin_client(self) -> int:
        return self.origin or self.id[0]

    @property
    def code_seen(self) -> "CodeSeen":
        options = [sorted(self.options.get("env", {}).items()), self.options.get("ranks")]
        digest = hashlib.sha256(self.code_id + repr(options).encode(errors="replace")).digest()
        return CodeSeen(self.id[0], self.lineage, digest[:KEY_BYTES])

    @property
    def short_code_id(self) -> str:
        """As rows show it. A command's text is in its key, and so not in `code_id`."""
        command = str(self.traits.get("command", "")).encode()
        return hashlib.sha256(self.code_id + command).hexdigest()[:8]


class Details(Part):
    """A task's optional parts: its names, dependencies and files."""

    #: The `key=` that the user gave it, and its name in a graph.
    label: str | None = None
    node: str | None = None
    #: The tasks whose results are among its arguments.
    needs: list[Key] = []
    inputs: list[str] = []
    outputs: list[str] = []
    #: A digest of those inputs that no other task makes, as they were at submission.
    stamp: bytes | None = None
    #: The tasks that make the other inputs. It depends on them, but they are no part of its key.
    makers: list[Key] = []


class Added(Record):
    """Tasks to run. A failed or cancelled task is added again in the next round."""

    submission: SubmissionId
    round: int
    keys: list[Key]
    arguments: list[Arguments]
    details: list[Details | None] | None = None
    #: The tasks that all of these wait for.
    after: list[Key] | None = None


class Ordered(Record):
    """Tasks that start only once some older ones have ended, well or not."""

    keys: list[Key]
    #: Each with its round: a later retry is not waited for.
    earlier: list[tuple[Key, int]]


class Withdrawn(Record):
    """Cancelled tasks, each with the round that was cancelled: for a failed one, its next.
    A manager writes this for the children of a task that has ended."""

    tasks: list[tuple[Key, int]]
    #: The run's `RunState.submitted`; `resume` undoes a cancel only while that holds.
    #: With zero, it never does.
    submissions: int
    #: Whether the whole run was cancelled, so that its jobs should go too.
    everything: bool = False


class Kept(Record):
    """The user accepts results of the old code for the new, or of an old file or variable."""

    old_code_id: bytes
    new_code_id: bytes


class Replaced(Record):
    """Tasks of outdated code or files. The same calls now go by their keys' next generation."""

    keys: list[Key]
    #: Whether the user has also given up their results, whose files may then be deleted.
    is_forgotten: bool = False


class Redone(Record):
    """Tasks that `resume` has added in place of others. In a dependant's key each counts as the
    first task that it replaces, so that the script which made them all finds them again."""

    first_keys: list[tuple[Key, Key]]


class Lost(Record):
    """Tasks whose result's file is gone, each with the round of that result. They have failed."""

    tasks: list[tuple[Key, int]]


class InputProgress(Record, tag="Feeding"):
    """A `map` has begun, or has finished, reading its input."""

    name: str
    finished: bool


class Scaled(Record):
    """A `Cluster` wants between so many jobs, until its client closes."""

    minimum: int
    maximum: int
    #: In each job.
    workers: int
    dashboard: bool
    directory: str
    path: list[str]


class Closed(Record):
    """This client will add no more tasks."""


class Disconnected(Record, tag="Departed"):
    """This client waits no longer, and its journal is complete."""


# What runners and their slots write.


class Hello(Record):
    """The first record of a runner."""

    process: ProcessId
    job_id: str
    size: Size
    #: In seconds since 1970, like every time in a record. Such times are only for showing.
    at: float | None = None
    #: For a `Cluster`: seconds until the node's warning, and from then until its end.
    notice: tuple[float, float] | None = None
    #: The scheduler's name for its host.
    host: str = ""
    #: What the scheduler says that it gave. Zero or None stands for what it does not say.
    granted: Size | None = None


class Assigned(Record, tag="Took"):
    """The node holds these tasks until it writes their outcome or returns them."""

    attempts: list[Attempt]


class BatchStarted(Record, tag="Began"):
    """A slot runs these tasks in order, so the first one still held is the one that runs."""

    slot: int
    keys: list[Key]
    #: Whether the node still had nearly all its time.
    is_early: bool


class Checkpointed(Record):
    """A running task saved a state that differs from its last."""

    key: Key
    #: Whether it had an earlier attempt's state, and never asked for that.
    is_unrestored: bool = False


class Blocked(Record):
    """A running task begins or ends a wait for its children, during which it lends its share."""

    key: Key
    is_blocked: bool
    #: Whether it does nothing else, and so loses nothing if its job ends.
    is_idle: bool


class Observed(Record):
    """More of what a running task has read; see `tasks.reads`."""

    key: Key
    reads: list[Stored]


class Verdict(str, Enum):
    """How an attempt ended."""

    DONE = "done"
    RAISED = "raised"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    #: It saved a checkpoint, and goes on from there.
    CONTINUED = "continued"
    #: A command ended well, and its `until` test did not pass.
    UNFINISHED = "unfinished"
    #: It had a job's whole time, and neither finished nor saved.
    OUTGREW_JOB = "outgrew job"
    #: It began late in a job that reached its walltime.
    CUT_OFF = "cut off"
    #: Its job was cancelled, preempted or lost its node.
    INTERRUPTED = "interrupted"
    #: Its job died, and nothing says why.
    JOB_DIED = "job died"
    DEPENDENCY_FAILED = "dependency failed"
    #: It was killed for memory, and had less than a whole node.
    OUT_OF_MEMORY = "out of memory"
    #: It failed on a host that fails task after task, so it is tried on another.
    HOST_SUSPECTED = "failed on a suspect host"
    #: It was done, and its result's file is gone.
    LOST = "lost"


class Outcome(Record):
    """The end of an attempt, with its result or its error."""

    attempt: Attempt
    verdict: Verdict
    #: The result, or the exception if it could be pickled.
    value: Stored | None = None
    #: When it began by the node's clock, in seconds since 1970.
    started: float | None = None
    seconds: float | None = None
    peak_memory: int | None = None
    error: str | None = None
    traceback: str | None = None
    #: The end of what it printed through Python.
    output: str | None = None
    #: A digest of its inputs, as they were when it began.
    stamp: bytes | None = None
    #: For `JOB_DIED`: how many tasks were running in the job.
    suspects: int = 0
    #: The files and variables that it read; see `tasks.reads`.
    reads: list[Stored] | None = None
    #: The manager adds these to an attempt that brought no result: where it ran, and whether it
    #: saved a checkpoint.
    host: str = ""
    has_saved: bool = False
    #: After a kill for memory: the `Demand.scale` of the task's further attempts.
    next_scale: int = 0
    #: The one whose code it ran. Its task may have joined a later one meanwhile.
    submission: SubmissionId | None = None
    #: Of its process tree. None where that is not all that it used.
    cpu_seconds: float | None = None
    #: The latest values that it reported.
    progress: dict[str, Any] | None = None
    #: For a result in a file of its own: see `tasks.outline`.
    outline: bytes | None = None
    #: The part of its time in which it was blocked, and other tasks had its cores.
    lent_seconds: float | None = None


class Returned(Record):
    """Tasks that the node gives back unfinished."""

    keys: list[Key]
    #: How far those had come that were running.
    interrupted: list[Outcome] = []


class Heartbeat(Record, tag="Beat"):
    """A sign of life from a runner that hears from no manager."""


class Cause(str, Enum):
    """Why a runner leaves."""

    DISMISSED = "dismissed"
    WALLTIME = "walltime"
    WARNED = "warned"
    TERMINATED = "terminated"
    #: It follows `TERMINATED`, once the TERM is known to have been for the job's steps alone.
    PREEMPTED = "preempted"
    BROKEN = "broken"


class Leaving(Record):
    """The runner starts no more tasks."""

    cause: Cause
    #: The job's log says the same.
    detail: str = ""
    #: The submission whose code it cannot load, if that is the cause.
    unloadable: SubmissionId | None = None


class Left(Record):
    """The runner's slots have ended, and its journal is complete."""

    at: float | None = None


# What managers write.


class Accepted(Record):
    """Final outcomes. Tasks that never ran have no job."""

    job: str
    outcomes: list[Outcome]
    host: str = ""


class Requeued(Record, tag="SetBack"):
    """Attempts that ended without settling their task, which waits again."""

    job: str
    outcomes: list[Outcome]


class Running(Record):
    """Tasks that were seen running. Short ones never are."""

    job: str
    keys: list[Key]
    at: float = 0


class JobState(str, Enum):
    """A job as `status` shows it. A manager tells more apart: see `lifecycle.Phase`."""

    SUBMITTING = "submitting"
    PENDING = "pending"
    RUNNING = "running"
    ENDED = "ended"


class JobEnd(str, Enum):
    """Why the queue says that a job ended, as far as retries and the breaker care."""

    WALLTIME = "walltime"
    PREEMPTED = "preempted"
    MEMORY = "memory"
    #: Cancelled, or its node was lost: nothing that a task did.
    OUTSIDE = "outside"
    #: The queue does not know the job, which may be because it is too new.
    FORGOTTEN = "forgotten"
    OTHER = "other"


class Job(Record):
    """A job as it now stands. A job that was submitted by hand writes the first one itself."""

    name: str
    pool: str
    id: str | None = None
    state: JobState = JobState.SUBMITTING
    #: Why it waits, or why it ended.
    reason: str = ""
    #: Whether it was sent to find out if jobs work again.
    probe: bool = False
    #: The job whose end it waits for.
    after: str | None = None
    #: Whether all that it wrote has been read and judged.
    settled: bool = False
    #: Whether the batch system is known to be done with it.
    gone: bool = False
    end: JobEnd | None = None
    queued_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    #: Those of all its nodes whose runners have started.
    cores: int = 0
    #: Those of a `Cluster` that are connected from it.
    workers: int = 0
    #: The hosts that it was asked to stay off.
    avoids: list[str] = []
    #: What is wrong with it while it runs.
    trouble: str = ""
    #: Whether it runs on without one of its nodes.
    has_lost_node: bool = False
    #: As its first runner told it, with the number of nodes whose runners have started.
    granted: Size | None = None
    is_suspended: bool = False

    @property
    def number(self) -> str:
        """Its id without the server or cluster."""
        return (self.id or "").replace(";", ".").partition(".")[0]


class JobFiles(NamedTuple):
    """What one listing of a job's folder tells. It is not journalled."""

    #: The nodes that have a journal, and those whose part of the job script has ended.
    nodes: frozenset[str] = frozenset()
    exited_nodes: frozenset[str] = frozenset()
    #: The exit status of the job script, once it has ended in good order.
    exit_status: int | None = None
    is_cancelled: bool = False
    #: The host of each node whose part of the job script has begun.
    hosts: Mapping[str, str] = {}
    #: Whether the job script has had a warning that it cannot send on to the other nodes.
    is_warned: bool = False


class Breaker(Record, tag="Brake"):
    """A pool's circuit breaker. Like `Stopped`, it holds until the next `RunConfig`."""

    config_count: int
    pool: str
    #: Seconds between a failure and the next probe; zero while jobs work.
    delay: float = 0
    failed_probes: int = 0
    #: The job that failed last.
    job: str = ""
    #: Jobs since the last progress that only helped to find a task that kills jobs.
    bisections: int = 0


class Refusal(Record):
    """Why a pool's jobs are not being queued, until the next `RunConfig`. No message lifts that."""

    config_count: int
    #: The pool's id.
    name: str
    message: str = ""
    #: For how long it has been so, while the run had no job.
    seconds: float = 0


class Stopped(Record):
    """The run has stopped. A client writes this for a pause, and for Ctrl-C on a local run."""

    #: How many `RunConfig` records the writer had seen.
    config_count: int
    #: The name of the class in `errors` to raise.
    error: str
    message: str
    #: If so, running tasks are warned, and have time to save.
    is_pause: bool = False

    @classmethod
    def by(
        cls, error: errors.DispatchError, config_count: int, *, is_pause: bool = False
    ) -> "Stopped":
        return cls(config_count, type(error).__name__, str(error), is_pause)

    def to_error(self) -> errors.DispatchError:
        kind: type[errors.DispatchError] = getattr(errors, self.error, errors.DispatchError)
        return kind(self.message)


class NameStopped(Record):
    """No more tasks of this name start, until the next `RunConfig`. No message lifts that."""

    config_count: int
    name: str
    message: str


class HostState(str, Enum):
    """Whether a host gets tasks."""

    USED = "used"
    #: Tasks or jobs fail on it, and it is not yet known whether they work elsewhere.
    SUSPECT = "suspect"
    EXCLUDED = "excluded"


class Host(Record):
    """A host as it now stands, until the next `RunConfig`."""

    config_count: int
    name: str
    state: HostState
    reason: str = ""


class Resized(Record):
    """The `Demand.scale` of a name's waiting tasks, until the next `RunConfig`."""

    config_count: int
    name: str
    scale: int


class Idle(Record):
    """A client has not closed, but jobs wait for it no longer, unless it writes more records."""

    client: int
    records: int


class CodeSeen(Record, frozen=True):  # type: ignore[misc]
    """A client's function had this code. It vouches for results whose submission is lost."""

    client: int
    lineage: bytes
    digest: bytes


class EndAnnounced(Record):
    """The `on_end` command is started, for the run as it stood with so many of each."""

    config_count: int
    additions: int
    has_tasks_left: bool


class Notice(Record):
    """Something that a waiting user should be told."""

    message: str
    #: Whether it only says that all goes as it should.
    is_routine: bool = False


NodeRecord = (
    Hello
    | Assigned
    | BatchStarted
    | Returned
    | Checkpointed
    | Blocked
    | Observed
    | Outcome
    | Heartbeat
    | Leaving
    | Left
)
ClientRecord = (
    Opened
    | Origin
    | RunConfig
    | Submission
    | Added
    | Ordered
    | Withdrawn
    | Kept
    | Replaced
    | Redone
    | Lost
    | InputProgress
    | Scaled
    | Closed
    | Disconnected
    | Job
    | Stopped
)
ManagerRecord = (
    Accepted
    | Requeued
    | Running
    | Withdrawn
    | Job
    | Breaker
    | Refusal
    | Stopped
    | NameStopped
    | Host
    | Resized
    | Idle
    | CodeSeen
    | EndAnnounced
    | Notice
)
