"""What a runner and its slots say to each other."""

from msgspec import Struct

from hpcdispatch.engines.messages import Work
from hpcdispatch.journal.records import Outcome, Submission, SubmissionId


class SlotSettings(Struct):
    run_dir: str
    journal: str
    file_latency: float
    #: See `JobSignals`.
    idle_step: dict[int, int]
    #: Inherited file descriptors.
    job_status: int
    #: The job's script, and whether a batch system ran it.
    script: str = ""
    is_batch: bool = False
    #: The node's folder for temporary files, and then the slot's own within it.
    scratch: str = ""
    connection: int = -1
    tickets: int = -1
    gauge: int = -1
    reports: int = -1
    #: The names of the variables that were set for this slot.
    fixed: list[str] = []
    #: After a restart, a file with the job's variables and the batch that it had received.
    handover: int = -1

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.connection, self.tickets, self.gauge, self.reports, self.job_status


class Batch(Struct):
    """Tasks of one submission, which comes along if the slot has another one loaded."""

    submission: Submission | None
    work: list[Work]
    cores: int
    #: To pin the slot to, if any.
    cpus: list[int]
    #: The bytes that each task may count on.
    memory: int


class BatchDone(Struct, array_like=True, tag=True):
    tasks: int
    seconds: float
    #: Whether the slot should be given no more.
    needs_restart: bool = False


class Broken(Struct, array_like=True, tag=True):
    """The slot cannot go on, through no fault of any task."""

    message: str
    #: The submission whose code it cannot load, if that is why.
    unloadable: SubmissionId | None = None


class Exhausted(Struct, array_like=True, tag=True):
    """The slot has run out of descriptors or memory, which its earlier tasks may have used up."""


class Failed(Struct, array_like=True, tag=True):
    """A failure, which the runner journals once it knows that the task is to blame."""

    outcome: Outcome
    #: Whether its program died of a SIGKILL.
    was_killed: bool


class Waiting(Struct, array_like=True, tag=True):
    """The slot waits for a late signal, which is not to count towards its task's time limit."""

    seconds: float


class Connected(Struct, array_like=True, tag=True):
    """The slot has become a client of the run. The runner closes that journal when it has ended."""

    journal: str


class Lending(Struct, array_like=True, tag=True):
    """Whether the running task waits for its children. See the record `Blocked`."""

    is_blocked: bool
    is_idle: bool


SlotMessage = Failed | BatchDone | Broken | Exhausted | Waiting | Connected | Lending
