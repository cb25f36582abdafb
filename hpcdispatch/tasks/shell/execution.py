"""Running a command within a task: its temporary folder, its output files and the job's signals."""

import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from hpcdispatch.errors import CommandError
from hpcdispatch.file_io import remove_tree, replacing
from hpcdispatch.journal.records import Verdict
from hpcdispatch.schedulers import BATCH_SYSTEMS
from hpcdispatch.schedulers.user_script import EnvChanges, fake_job_id
from hpcdispatch.tasks.context import MAX_SIGNAL_DELAY, EndAttempt, task_runtime
from hpcdispatch.tasks.shell.program import Program
from hpcdispatch.tasks.shell.signals import SignalForwarder, ignoring
from hpcdispatch.tasks.variables import THREAD_SETTINGS

_KILLED = {sign for n in (signal.SIGTERM, signal.SIGKILL) for sign in (-n, 128 + n)}
#: A launcher, any flags with their values, and then its count of ranks.
_MPI_LAUNCH = re.compile(
    r"\s*(?:\S*/)?(?:mpirun|mpiexec|srun)\S*(?:\s+-\S+(?:\s+[^-\s./]\S*)?)*?"
    r"\s+(?:-np?|--ntasks)[ =]?([0-9]{1,9})"
)


class Ending(NamedTuple):
    """How a program has ended, with the end of what it printed."""

    returncode: int
    stdout: str
    stderr: str
    #: If so, it goes on in another job.
    was_warned: bool = False

    def error(self, message: str) -> CommandError:
        error = CommandError(message)
        error.returncode, error.stdout, error.stderr, _ = self
        return error


@contextmanager
def temporary_folder() -> Iterator[str]:
    """A private folder. In a run it lies within the slot's, which is removed even after a kill."""
    parent = task_runtime().scratch
    if parent and not os.access(parent, os.F_OK):
        Path(parent).mkdir(0o700, parents=True, exist_ok=True)
    folder = f"{parent or tempfile.gettempdir()}/{os.urandom(5).hex()}"
    os.mkdir(folder, 0o700)  # noqa: PTH102
    try:
        yield folder
    finally:
        remove_tree(folder)


@contextmanager
def environment_with(changes: EnvChanges) -> Iterator[dict[str, str] | None]:
    """The `env` with which to start programs that are to have these changes."""
    if [*changes] != ["TMPDIR"] or threading.active_count() > 1:
        yield {k: v for k, v in {**os.environ, **changes}.items() if v is not None}
        return
    # Passing all the variables would make the shortest commands a fifth slower.
    own, os.environ["TMPDIR"] = os.environ.pop("TMPDIR", None), changes["TMPDIR"] or ""
    try:
        yield None
    finally:
        del os.environ["TMPDIR"]
        os.environ.update({} if own is None else {"TMPDIR": own})


def default_variables(line: str, env: Container[str], folder: str) -> EnvChanges:
    """What a command with this line and these variables of its own gets on top of its task's."""
    task = task_runtime()
    if task.options.get("whole_job"):  # Its other nodes would not have the folder.
        return {}
    defaults: EnvChanges = {"TMPDIR": folder}
    for dialect in (batch.dialect_of_scripts for batch in BATCH_SYSTEMS):
        # It plays an array's task, and those name their scratch folders by the job's id.
        if any(name in env or f"{name}=" in line for name in dialect.index_variables):
            number = fake_job_id(task.seed, task.submission, task.round, task.attempt)
            defaults |= dialect.job_id_variables(number)
    if task.cores > 1 and (launch := _MPI_LAUNCH.match(line)):  # The ranks share the cores.
        threads = max(1, task.cores // max(1, int(launch[1])))
        defaults |= dict.fromkeys(THREAD_SETTINGS, str(threads))
    return {k: v for k, v in defaults.items() if k not in task.options.get("env", ())}


def open_outputs(stack: ExitStack, paths: Mapping[str, Path]) -> dict[str, BinaryIO]:
    """Open the output files. Standard error is written in place, to be there after a failure."""
    files: dict[Path, BinaryIO] = {}
    for path in dict.fromkeys(paths.values()):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path == paths.get("stderr") or path.is_char_device() or path.is_fifo():
            files[path] = stack.enter_context(path.open("ab" if _is_resumable() else "wb"))
        else:
            files[path] = stack.enter_context(_renamed_on_success(path.resolve()))
    return {name: files[path] for name, path in paths.items()}


@contextmanager
def _renamed_on_success(path: Path) -> Iterator[BinaryIO]:
    if not _is_resumable():
        with replacing(path) as draft, draft.open("ab") as file:
            yield file
        return
    # Its attempts follow each other, and share a draft that outlives each of them.
    draft = path.with_name(f".{path.name}.{task_runtime().seed:08x}")
    with draft.open("ab") as file:
        yield file
        os.fsync(file.fileno())
    draft.replace(path)


def _is_resumable() -> bool:
    return bool(task_runtime().options.get("resumable"))


def run_program(argv: list[str], popen: dict[str, Any], may_warn: bool = True) -> Ending:
    """Run a program to its end, and pass the job's warning on to it if the task is resumable."""
    task, began = task_runtime(), time.monotonic()
    may_warn = may_warn and _is_resumable()
    if task.is_signalled or (may_warn and task.stopping):
        raise EndAttempt(Verdict.INTERRUPTED)
    number = signal.Signals[f"SIG{task.options.get('signal', 'TERM') if may_warn else 'TERM'}"]
    was_warned = False
    forwarder: SignalForwarder | None = None

    def pass_on_warning() -> None:
        nonlocal was_warned, forwarder
        if forwarder:
            forwarder.step()
        elif not was_warned and (task.is_warned if may_warn else task.is_terminated):
            was_warned = True
            if may_warn:
                task.note_progress()
            if not task.reached_all(number):
                forwarder = SignalForwarder(program.pid, number, task.deliver)

    # A warning that goes to every process must not kill one that waits for its own signal.
    ignored = signal.SIGUSR1 if may_warn and number != signal.SIGUSR1 else None
    with task.outliving_termination(), closing(_start(argv, popen, ignored)) as program:
        status = program.wait(task.echo, pass_on_warning)
        seconds = time.monotonic() - began
        was_warned = was_warned or task.wait_for_signal(seconds, was_killed=status in _KILLED)
        if was_warned:
            # A TERM for every process kills a shell at once, while the program in it is saving.
            known_by = time.monotonic() + MAX_SIGNAL_DELAY
            program.wait_for_rest(
                task.echo,
                lambda: (
                    task.reached_all(signal.SIGTERM)
                    or (not task.is_terminated and time.monotonic() < known_by)
                ),
            )
    task.note_memory(program.peak_memory)
    if was_warned and not may_warn:
        raise EndAttempt(Verdict.INTERRUPTED)
    return Ending(status, program.stdout.take(), program.stderr.take(), was_warned)


def run_in_terminal(argv: list[str], **popen: Any) -> int:
    with _starting(argv[0]):
        return subprocess.run(argv, **popen).returncode


def _start(argv: list[str], popen: dict[str, Any], ignored: int | None) -> Program:
    with _starting(argv[0]), ignoring(ignored):
        return Program(argv, **popen)


@contextmanager
def _starting(program: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{program} cannot be started: {error.strerror}: {error.filename}"
        raise Ending(127, "", message).error(message) from None
