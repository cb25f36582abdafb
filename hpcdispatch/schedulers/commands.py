"""Running a batch system's commands."""

import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hpcdispatch.processes import Child
from hpcdispatch.schedulers.queue import QUERY_TIMEOUT, QueueError, UnusableError


class CommandOutput(NamedTuple):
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
    """Runs scheduler commands, with the user's `command_prefix` and a time-out."""

    prefix: Sequence[str]
    environment: Mapping[str, str]

    def run(self, *words: str, stdin: str = "", timeout: float = QUERY_TIMEOUT) -> CommandOutput:
        argv = [*self.prefix, *words]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        try:
            child = Child(argv, (), env=self.environment, **pipes)
        except (FileNotFoundError, PermissionError) as error:
            raise UnusableError(f"{argv[0]} cannot be run here: {error.strerror}.") from None
        except OSError as error:
            raise QueueError(f"{argv[0]} could not be started: {error.strerror}.") from None
        try:
            output = child.process.communicate(stdin.encode(errors="surrogateescape"), timeout)
        except subprocess.TimeoutExpired:
            raise QueueError(f"{words[0]} gave no answer within {timeout:g} s.") from None
        finally:
            child.kill()
        stdout, stderr = (data.decode(errors="replace") for data in output)
        return CommandOutput(argv, child.process.returncode, stdout, stderr)
