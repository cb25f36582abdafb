"""What a manager needs from any queue, and running a batch system's commands."""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from hpcdispatch.journal.records import End, JobState
from hpcdispatch.processes import Child

#: sbatch retries by itself for 120 s when the controller is full.
SUBMIT_TIMEOUT = 150
QUERY_TIMEOUT = 60
#: Where no batch system ends a job: seconds from our first TERM to the KILL.
KILL_WAIT = 15


@dataclass(frozen=True)
class Report:
    state: JobState
    reason: str = ""
    end: End | None = None
    #: It will not start unless someone acts.
    is_stuck: bool = False


FORGOTTEN = Report(JobState.ENDED, "no longer known to the scheduler", End.FORGOTTEN)
PROCESS_GONE = Report(JobState.ENDED, "its process is gone", End.OTHER)


def is_overdue(age: float, walltime: float | None) -> bool:
    """A runner leaves in time by itself. This is for a job that hangs before or after it."""
    return walltime is not None and age > walltime + 2


class QueueError(Exception):
    """The queue gave no usable answer. A submission may have gone through all the same."""


class RefusedError(QueueError):
    """The queue refused a job, and would refuse it again."""


class Queue(Protocol):
    def submit(self, name: str, script: str, after: str | None) -> str:
        """Queue a job, if need be to wait for the end of job `after`. Returns its id."""

    def try_submit(self, script: str) -> None:
        """Raise what `submit` would, but leave no job."""

    def find(self, name: str) -> str | None:
        """The id of the job with this name, if there is one."""

    def poll(self, ids: Collection[str]) -> dict[str, Report]:
        """What is known of these jobs. One about which nothing was learned is left out."""

    def cancel(self, ids: Collection[str]) -> None: ...


class Output(NamedTuple):
    argv: Sequence[str]
    status: int
    stdout: str
    stderr: str

    def __str__(self) -> str:
        said = (self.stderr + self.stdout).strip() or "(nothing)"
        command = shlex.join(self.argv)
        command = command if len(command) < 200 else command[:200] + "..."
        return f"`{command}` ended with status {self.status} and said:\n{said}"


@dataclass(frozen=True)
class Commands:
    prefix: Sequence[str]
    environment: Mapping[str, str]

    def run(self, *words: str, stdin: str = "", timeout: float = QUERY_TIMEOUT) -> Output:
        argv = [*self.prefix, *words]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        try:
            child = Child(argv, (), env=self.environment, **pipes)
        except (FileNotFoundError, PermissionError) as error:
            raise RefusedError(f"{argv[0]} cannot be run here: {error.strerror}.") from None
        except OSError as error:
            raise QueueError(f"{argv[0]} could not be started: {error.strerror}.") from None
        try:
            output = child.process.communicate(stdin.encode(errors="surrogateescape"), timeout)
        except subprocess.TimeoutExpired:
            raise QueueError(f"{words[0]} gave no answer within {timeout:g} s.") from None
        finally:
            child.kill()
        stdout, stderr = (data.decode(errors="replace") for data in output)
        return Output(argv, child.process.returncode, stdout, stderr)
