"""Programs as tasks."""

from __future__ import annotations

import functools
import os
import re
import shlex
import signal
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from hpcdispatch.errors import CommandError, UsageTypeError
from hpcdispatch.journal.records import Verdict
from hpcdispatch.options import environment, list_of, text
from hpcdispatch.tasks.context import EndAttempt, task_runtime
from hpcdispatch.tasks.placeholders import Placeholders, as_word, fields_in
from hpcdispatch.tasks.shell.execution import (
    Ending,
    default_variables,
    environment_with,
    open_outputs,
    run_in_terminal,
    run_program,
    temporary_folder,
)
from hpcdispatch.tasks.shell.quoting import fill_line
from hpcdispatch.units import describe_exit

StrPath = str | os.PathLike[str]

_NOT_RUNNABLE = (126, 127)
_ERROR_LINES = 5
_FIRST_WORD = re.compile(r"\s*([\w./+-]+)(?:$|\s(?!\s*\(|.*\|\|))", re.DOTALL)


class CommandResult(dict[str, Any]):
    """`returncode`, `stdout` and `stderr`, by key or attribute. Stored results name this class."""

    returncode = property(lambda self: self["returncode"])
    stdout = property(lambda self: self["stdout"])
    stderr = property(lambda self: self["stderr"])


class Command:
    """A program as a callable, whose keywords fill each `{name}`. A list is its arguments, and a
    string is a line for bash. Without keywords, only `{cores}` is filled.

    A `stdout` file appears only on success. Of what goes to no file, the end is kept.
    """

    def __init__(
        self,
        cmd: str | Sequence[StrPath | float],
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, object] | None = None,
        stdout: StrPath | None = None,
        stderr: StrPath | None = None,
        ok_codes: Iterable[int] = (0,),
    ) -> None:
        paths = {"cwd": cwd, "stdout": stdout, "stderr": stderr}
        self._spec = CommandSpec(
            _checked("cmd", _line_or_words, cmd),
            {k: _checked(k, text, path) for k, path in paths.items() if path is not None},
            _checked("env", environment, env or {}),
            _checked("ok_codes", list_of(_exit_code), ok_codes),
        )

    def __repr__(self) -> str:
        return f"Command({self._spec.cmd!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Its keywords, which are part of the run format."""
        return self._spec.keywords()

    def __setstate__(self, state: dict[str, Any]) -> None:
        Command.__init__(self, **state)

    def __call__(self, /, **keywords: object) -> CommandResult:
        """Run it to its end. A status that is not in `ok_codes` raises CommandError."""
        with temporary_folder() as folder:
            return self._spec.run(keywords, folder)


Command.__module__ = "hpcdispatch"


@dataclass
class Invocation:
    """A command with its placeholders filled."""

    argv: list[str]
    #: As a user would type it.
    line: str
    cwd: str
    #: Variables to set or, with None, to take away.
    env: dict[str, str | None]
    streams: dict[str, Path]


@dataclass
class CommandSpec:
    """What a `Command` is made of, and all that hpcdispatch itself asks of it."""

    cmd: str | list[str]
    paths: dict[str, str]
    env: dict[str, str]
    ok_codes: list[int]

    def keywords(self) -> dict[str, Any]:
        return {"cmd": self.cmd, "env": self.env, "ok_codes": self.ok_codes, **self.paths}

    @property
    def texts(self) -> list[str]:
        """All in which placeholders are filled."""
        words = [self.cmd] if isinstance(self.cmd, str) else self.cmd
        return [*words, *self.paths.values(), *self.env.values()]

    @property
    def text(self) -> str:
        """The command as it was written."""
        return self.cmd if isinstance(self.cmd, str) else shlex.join(self.cmd)

    @property
    def trait(self) -> str:
        """Its text as a submission records it."""
        return ascii(self.text)[1:-1]

    def fill(self, keywords: Mapping[str, object], cores: int = 1) -> Invocation:
        placeholders = placeholders_for(keywords, cores)
        env = {name: placeholders.fill(value) for name, value in self.env.items()}
        if isinstance(self.cmd, str):
            argv, line = fill_line(self.cmd, placeholders), placeholders.fill(self.cmd, shlex.quote)
        else:
            line = shlex.join(argv := [placeholders.fill(word) for word in self.cmd])
        cwd, streams = self.fill_paths(placeholders)
        return Invocation(argv, line, cwd, {**env}, streams)

    def fill_paths(self, placeholders: Placeholders) -> tuple[str, dict[str, Path]]:
        """Where it starts, and the files for `stdout` and `stderr`."""
        paths = {name: placeholders.fill(path) for name, path in self.paths.items()}
        cwd = paths.pop("cwd", "")
        return cwd, {name: Path(cwd, path) for name, path in paths.items()}

    def run(self, keywords: Mapping[str, object], folder: str) -> CommandResult:
        """`folder` is its private one."""
        return self.execute(self.fill(keywords, task_runtime().cores), keywords, folder)

    def execute(
        self, call: Invocation, keywords: Mapping[str, object], folder: str, **opened: BinaryIO
    ) -> CommandResult:
        """`opened` are streams that the caller has opened."""
        task = task_runtime()
        changes = default_variables(call.line, call.env, folder) | call.env
        if task.is_debugged:
            return self._run_in_terminal(call, changes, opened)
        with ExitStack() as stack:
            env = stack.enter_context(environment_with(changes))
            place = {"cwd": call.cwd or None, "env": env}
            files = open_outputs(stack, call.streams)
            if streams := {**opened, **files}.items():
                task.note_output_files([*dict.fromkeys(f.name for k, f in streams if k != "stdin")])
            ending = run_program(call.argv, {**place, **opened, **files})
            is_ok = ending.returncode in self.ok_codes
            if is_ok and (until := task.options.get("until")):
                argv = fill_line(until, placeholders_for(keywords, task.cores))
                test = run_program(argv, place, may_warn=False)
                if test.returncode in _NOT_RUNNABLE:
                    raise _failure(until, test, None)
                if test.returncode:
                    raise EndAttempt(Verdict.CONTINUED if ending.was_warned else Verdict.UNFINISHED)
            elif ending.was_warned:
                raise EndAttempt(Verdict.CONTINUED)
            if not is_ok:
                raise _failure(call.line, ending, call.streams.get("stderr"))
        return CommandResult(
            returncode=ending.returncode, stdout=ending.stdout, stderr=ending.stderr
        )

    def _run_in_terminal(
        self, call: Invocation, changes: Mapping[str, str | None], streams: dict[str, Any]
    ) -> CommandResult:
        with environment_with({**changes}) as env:
            status = run_in_terminal(call.argv, cwd=call.cwd or None, env=env, **streams)
        if status not in self.ok_codes:
            raise _failure(call.line, Ending(status, "", ""), None)
        return CommandResult(returncode=status, stdout="", stderr="")

    def for_pasting(self, keywords: Mapping[str, object], cores: int) -> Invocation:
        return self.fill(keywords, cores)

    def check_names(self, given: Collection[str], until: str | None = None) -> None:
        """Refuse a placeholder that these parameters do not fill, or that stands where none may."""
        self.fill(keywords := dict.fromkeys(given, 0))
        fill_line(until or "", placeholders_for(keywords, 1))

    def has_formats(self, given: Collection[str]) -> bool:
        texts = (text for text in self.texts if ":" in text)
        return any(field not in given for field in fields_in(texts, given))

    @property
    def name(self) -> str:
        """The program's name, as far as its first words tell."""
        words = self.cmd.split() if isinstance(self.cmd, str) else self.cmd
        name = Path(next((word for word in words if "=" not in word), "")).name
        return name if re.fullmatch(r"[\w.+-]+", name) else "command"

    def program(self, keywords: Mapping[str, object], directory: str) -> str | None:
        """The program that it begins with, if that can be told without running it."""
        placeholders = placeholders_for(keywords, 1)
        if isinstance(self.cmd, str):
            first = _FIRST_WORD.match(self.cmd)
            program = first and first[1]
        else:
            program = placeholders.fill(self.cmd[0])
        if not program or "PATH" in self.env:
            return None
        cwd = placeholders.fill(self.paths.get("cwd", ""))
        return str(Path(directory, cwd, program)) if cwd and "/" in program else program

    def code(self) -> dict[str, bytes]:
        """Digests of what it rests on beyond its identity, by the names that a user is told."""
        return {}

    def identity(self, directory: str) -> tuple[object, ...]:
        return "command", self.cmd, directory, self.paths, self.env

    def as_argument(self, directory: str) -> tuple[Callable[..., CommandResult], str | list[str]]:
        """The same call as one of `run_as_it_is`, so that many commands can share a function."""
        options = self.keywords()
        options["cwd"] = str(Path(directory, options.get("cwd", "")))
        cmd = options.pop("cmd")
        return functools.partial(run_as_it_is, **options), cmd


def spec_of(command: Command) -> CommandSpec:
    return command._spec


def with_env(command: Command, env: Mapping[str, str]) -> Command:
    """A copy that also has these variables, unless it sets them itself."""
    copy = object.__new__(type(command))
    copy._spec = replace(command._spec, env={**env, **command._spec.env})
    return copy


def placeholders_for(keywords: Mapping[str, object], cores: int) -> Placeholders:
    """Without keywords, no name in braces can be a misspelled one."""
    return Placeholders(keywords, cores, strict=bool(keywords))


def run_as_it_is(command: str | list[str], **options: Any) -> CommandResult:
    """Run a command without keywords. Stored functions refer to this one by name."""
    return Command(command, **options)()


def command_of(
    function: object, keywords: Mapping[str, Any]
) -> tuple[CommandSpec, Mapping[str, Any]] | None:
    """The command that a call runs, if it is one, and the keywords that fill it."""
    if isinstance(function, functools.partial) and function.func is run_as_it_is:
        return Command(keywords["command"], **function.keywords)._spec, {}
    return (function._spec, keywords) if isinstance(function, Command) else None


def spec_in(function: object) -> CommandSpec | None:
    """The options of the command that a function runs, if it is one, whatever its calls."""
    found = command_of(function, {"command": "true"})
    return found[0] if found else None


def _checked(name: str, parse: Callable[[Any], Any], value: object) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise UsageTypeError(f"In Command, {name}={value!r:.200} {error}.") from None


def _line_or_words(cmd: object) -> str | list[str]:
    parsed = text(cmd) if isinstance(cmd, str) else list_of(as_word)(cmd)
    if cmd is None or not (parsed and (parsed if isinstance(parsed, str) else parsed[0]).strip()):
        raise ValueError("must be a line for bash, or a list that begins with a program")
    return parsed


def _exit_code(value: object) -> int:
    if not isinstance(value, int):
        raise ValueError("must be whole numbers")
    return value


def last_lines(printed: str) -> list[str]:
    """As much of a command's output as its error quotes."""
    return printed[-1000:].strip().splitlines()[-_ERROR_LINES:]


def _failure(command: str, result: Ending, stderr_file: Path | None) -> CommandError:
    said = "\n".join(last_lines(result.stderr))
    if stderr_file:
        said = f"See {stderr_file}."
    if result.returncode == 128 + signal.SIGPIPE:
        said += (
            "\nIt wrote to a pipe that was closed, as `head` does. Begin with `set +o pipefail;`."
        )
    if "not enough slots" in result.stderr:
        said = "It starts more MPI ranks than its task has cores. Raise --task-cores."
    command = re.sub(r"\s*\n\s*", " ", command.strip())
    shown = command if len(command) <= 200 else f"{command[:200]}..."
    message = f"`{shown}` ended with {describe_exit(result.returncode)}.\n{said.strip()}"
    return result.error(message.strip())
