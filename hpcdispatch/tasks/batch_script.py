"""A job script of the user's own, run as one task for each index of its array."""

import functools
import math
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from hpcdispatch.errors import CommandError
from hpcdispatch.schedulers import BATCH_SYSTEMS
from hpcdispatch.schedulers.user_script import (
    ArrayTask,
    Header,
    JobArray,
    ScriptDialect,
    fake_job_id,
    host_of,
)
from hpcdispatch.tasks.command import Command, CommandResult, CommandSpec, Invocation, last_lines
from hpcdispatch.tasks.context import task_runtime
from hpcdispatch.tasks.inputs.named_files import NamedFiles
from hpcdispatch.tasks.keys import digest
from hpcdispatch.tasks.reads import code_digest
from hpcdispatch.tasks.shell.program import TAIL_BYTES, Tail
from hpcdispatch.tasks.variables import THREAD_SETTINGS, mpi_slots

_read_array = functools.lru_cache(maxsize=8)(JobArray.read)


@dataclass
class ScriptSpec(CommandSpec):
    """`cmd` is the script's path and its arguments. As under a batch system, a copy runs."""

    #: The `kind` of the batch system for which it was written.
    system: str
    script: bytes
    header: Header
    array_id: int

    @property
    def _dialect(self) -> type[ScriptDialect]:
        return next(each.dialect_of_scripts for each in BATCH_SYSTEMS if each.kind == self.system)

    @property
    def texts(self) -> list[str]:
        return [*self.paths.values(), *self.env.values()]

    @property
    def name(self) -> str:
        return self.header.name or Path(self.cmd[0]).name

    def keywords(self) -> dict[str, Any]:
        return asdict(self)

    def identity(self, directory: str) -> tuple[object, ...]:
        return "script", *super().identity(directory)

    def program(self, keywords: Mapping[str, object], directory: str) -> str | None:
        return None

    def code(self) -> dict[str, bytes]:
        """Its commands, and what its header has that may change their results."""
        text, header = os.fsdecode(self.script), self.header
        commands = re.sub(rb"\A(#!.*\n)?(?:[ \t]*(?:#.*)?\n)*", rb"\1", self.script)
        named = NamedFiles(os.environ, str(Path.cwd())).line(text, self.cmd).variables
        shown = self._dialect.array_extent(self._array) if self._array else {}
        extent = sorted((k, v) for k, v in shown.items() if k in named or k in text)
        asked = (
            header.ranks or 1,
            header.cwd,
            header.shell,
            header.exported,
            header.streams.get("stdin"),
        )
        return {
            f"the file {self.cmd[0]}": code_digest(".sh", commands),
            "the ranks, folder, input or variables in its header": digest(ascii(asked).encode()),
            "the extent of its array, which it reads": digest(ascii(extent).encode()),
        }

    @property
    def _array(self) -> JobArray | None:
        return _read_array(self.header.array) if self.header.array else None

    def fill(self, keywords: Mapping[str, object], cores: int = 1) -> Invocation:
        """The script's arguments are left as they are."""
        call = CommandSpec(["true"], self.paths, self.env, self.ok_codes).fill(keywords, cores)
        call.argv, call.line = [*self.cmd], self.text
        return call

    def for_pasting(self, keywords: Mapping[str, object], cores: int) -> Invocation:
        call = self.fill(keywords, cores)
        call.argv = [*self._interpreter(), str(Path(self.cmd[0]).absolute()), *self.cmd[1:]]
        call.cwd = call.cwd or os.path.expanduser(self.header.cwd or "")  # noqa: PTH111
        index = dict.fromkeys(self._dialect.index_variables[:1], str(keywords.get("index")))
        call.env = {**(index if "index" in keywords else {}), **self.header.exported, **call.env}
        return call

    def run(self, keywords: Mapping[str, Any], folder: str) -> CommandResult:
        runtime, index = task_runtime(), keywords.get("index")
        header = _as_granted(self.header, runtime.options)
        # The tasks that were submitted together count up from one id, as in a real array.
        job_id = fake_job_id(self.array_id, runtime.submission, runtime.round, runtime.attempt)
        task = ArrayTask(
            header,
            self.name,
            self._array,
            index,
            self.array_id,
            job_id + (index or 0),
            host_of(os.environ),
            folder,
        )
        call = self.fill(keywords, runtime.cores)
        (copy := Path(folder, "script")).write_bytes(
            self._dialect.copy_to_run(self.script, os.environ)
        )
        call.argv = [*self._interpreter(), str(copy), *self.cmd[1:]]
        call.cwd = call.cwd or os.path.expanduser(header.cwd or "")  # noqa: PTH111
        call.env = {**self._variables(task), **call.env}
        files = {k: Path(call.cwd, v) for k, v in self._dialect.streams(task).items()}
        if "stdout" in call.streams and files["stderr"] == files["stdout"]:
            del files["stderr"]
        logs = {name: path for name, path in files.items() if name not in call.streams}
        if runtime.is_debugged:
            logs = {name: path for name, path in logs.items() if name == "stdin"}
        with ExitStack() as stack:
            opened = _open_logs(
                stack, logs, header.appends or bool(runtime.options.get("resumable"))
            )
            starts = {name: file.tell() for name, file in opened.items() if file.seekable()}
            try:
                result = self.execute(call, keywords, folder, **opened)
            except CommandError as error:
                raise _with_logs(error, logs, starts) from None
        return CommandResult(result | _tails(logs, starts))

    def _interpreter(self) -> list[str]:
        """As the kernel reads a first line: a program, and the rest as one argument."""
        first = os.fsdecode(self.script).partition("\n")[0]
        named = first[2:].split(None, 1) if first.startswith("#!") else []
        return [word.strip() for word in named] or [self.header.shell or "bash"]

    def _variables(self, task: ArrayTask) -> dict[str, str | None]:
        header, found = task.header, dict[str, str | None]()
        if (ranks := header.ranks or 1) > 1 and not header.needs_whole_job:
            found |= dict.fromkeys(THREAD_SETTINGS, str(header.cores_per_rank or 1))
            found |= mpi_slots(ranks)
        found |= self._dialect.variables(task, os.environ) | header.exported
        return {k: v for k, v in found.items() if k not in task_runtime().options.get("env", ())}


class BatchScript(Command):
    """Stored functions refer to this class by name."""

    def __init__(self, spec: ScriptSpec) -> None:
        self._spec = spec

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._spec = ScriptSpec(**{**state, "header": Header(**state["header"])})


def _as_granted(header: Header, options: Mapping[str, Any]) -> Header:
    """The header with what the task has, which a flag may have changed."""
    if options.get("whole_job"):
        return replace(header, needs_whole_job=True)
    if (cores := options.get("cores", 1)) != header.cores:
        header = replace(header, cores_per_rank=max(1, cores // (header.ranks or 1)))
    gpus = math.ceil(options.get("gpus", 0))
    return replace(header, memory=options.get("memory"), gpus=str(gpus) if gpus else None)


def _open_logs(stack: ExitStack, paths: Mapping[str, Path], appends: bool) -> dict[str, BinaryIO]:
    """Open them in place, as a batch system does. Tasks that share one all write at its end."""
    files: dict[Path, BinaryIO] = {}
    for name, path in paths.items():
        if name == "stdin":
            files[path] = stack.enter_context(path.open("rb"))
        elif path not in files:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file() and not appends:
                os.truncate(path, 0)
            files[path] = stack.enter_context(path.open("ab"))
    return {name: files[path] for name, path in paths.items()}


def _tails(logs: Mapping[str, Path], starts: Mapping[str, int]) -> dict[str, str]:
    """The end of what has been written to each file. One that is both streams counts as stdout."""
    found = {}
    for name in ("stdout", "stderr"):
        is_own = name in starts and (name == "stdout" or logs[name] != logs.get("stdout"))
        if is_own and logs[name].is_file():
            with logs[name].open("rb") as file:
                start = max(starts[name], logs[name].stat().st_size - TAIL_BYTES)
                (tail := Tail(TAIL_BYTES)).seen = start - starts[name]
                file.seek(start)
                tail.add(file.read(TAIL_BYTES))
            found[name] = tail.take()
    return found


def _with_logs(
    error: CommandError, logs: Mapping[str, Path], starts: Mapping[str, int]
) -> CommandError:
    """The error with the end of the script's output, and the file that has it all."""
    vars(error).update(tails := _tails(logs, starts))
    if "stderr" in logs:
        said = last_lines(tails.get("stderr", tails.get("stdout", "")))
        error.args = ("\n".join([str(error), *said, f"See {shlex.quote(str(logs['stderr']))}."]),)
    return error
