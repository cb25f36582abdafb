"""Programs as tasks."""

import functools
import os
import re
import shlex
import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from hpcdispatch.errors import CommandError, UsageError, UsageTypeError, suggest
from hpcdispatch.files import replacing
from hpcdispatch.journal.records import Verdict
from hpcdispatch.options import environment, list_of, text
from hpcdispatch.tasks.context import MAX_SIGNAL_DELAY, EndAttempt, signal_wait, task_runtime
from hpcdispatch.tasks.shell.placeholders import compile_line, fill_line, fill_word, names_in
from hpcdispatch.tasks.shell.program import Program
from hpcdispatch.tasks.shell.signals import SignalForwarder, ignoring
from hpcdispatch.units import describe_exit

StrPath = str | os.PathLike[str]

_KILLED = {sign for n in (signal.SIGTERM, signal.SIGKILL) for sign in (-n, 128 + n)}
_NOT_RUNNABLE = (126, 127)
_MAX_WORD_BYTES = 131_000
_ERROR_LINES = 5
_FIRST_WORD = re.compile(r"\s*([\w./+-]+)(?:$|\s(?!\s*\(|.*\|\|))", re.DOTALL)


class CommandResult(dict[str, Any]):
    """`returncode`, `stdout` and `stderr`, by key or attribute. Stored results name this class."""

    returncode = property(lambda self: self["returncode"])
    stdout = property(lambda self: self["stdout"])
    stderr = property(lambda self: self["stderr"])


class Command:
    """A program as a callable, whose keywords fill each `{name}`. A list is its arguments, and a
    string is a line for bash. Without keywords, the command is left as it is.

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
        spec, task = self._spec, task_runtime()
        values = spec.values(keywords)
        paths = {name: Path(fill_word(path, values)) for name, path in spec.paths.items()}
        cwd = paths.pop("cwd", None)
        env = {name: fill_word(value, values) for name, value in spec.env.items()}
        place = {"cwd": cwd, "env": {**os.environ, **env} if env else None}
        with ExitStack() as stack:
            files = _open_outputs(stack, {name: Path(cwd or "", p) for name, p in paths.items()})
            result, was_warned = _run(spec.argv(values), {**place, **files})
            is_ok = result.returncode in spec.ok_codes
            if is_ok and (until := task.options.get("until")):
                test, _ = _run(fill_line(until, values), place, may_warn=False)
                if test.returncode in _NOT_RUNNABLE:
                    raise _failure(until, test, None)
                if test.returncode:
                    raise EndAttempt(Verdict.CONTINUED if was_warned else Verdict.UNFINISHED)
            elif was_warned:
                raise EndAttempt(Verdict.CONTINUED)
            if not is_ok:
                raise _failure(spec.shown(values), result, paths.get("stderr"))
        return result


Command.__module__ = "hpcdispatch"


@dataclass
class CommandSpec:
    """What a `Command` is made of, and all that can be asked of it without running it."""

    cmd: str | list[str]
    paths: dict[str, str]
    env: dict[str, str]
    ok_codes: list[int]

    def keywords(self) -> dict[str, Any]:
        return {"cmd": self.cmd, "env": self.env, "ok_codes": self.ok_codes, **self.paths}

    def argv(self, values: Mapping[str, str]) -> list[str]:
        if isinstance(self.cmd, str):
            return fill_line(self.cmd, values)
        return [fill_word(word, values) for word in self.cmd]

    def shown(self, values: Mapping[str, str]) -> str:
        if isinstance(self.cmd, str):
            return fill_word(self.cmd, {name: shlex.quote(v) for name, v in values.items()})
        return shlex.join(self.argv(values))

    def values(self, keywords: Mapping[str, object]) -> dict[str, str]:
        try:
            values = {name: _as_text(value) for name, value in keywords.items()}
        except ValueError as error:
            raise UsageError(
                f"Command({self.cmd!r}) cannot be given {dict(keywords)!r:.200}: {error}."
            ) from None
        if values and not values.keys() >= self.names:
            self.check_names(values)
        return values

    @functools.cached_property
    def names(self) -> set[str]:
        cmd = self.cmd
        words = [*self.paths.values(), *self.env.values(), *([] if isinstance(cmd, str) else cmd)]
        in_line = compile_line(cmd)[1] if isinstance(cmd, str) else []
        return {*in_line, *(name for word in words for name in names_in(word))}

    def check_names(self, given: Collection[str], until: str | None = None) -> None:
        if not given:
            return
        for name in given:
            if not name.isidentifier() and f"{{{name}}}" in repr(self.keywords()):
                raise UsageError(
                    f"{{{name}}} is no placeholder, as those have only letters, digits and _. "
                    "Rename the parameter."
                )
        if name := min({*self.names, *compile_line(until or "")[1]} - {*given}, default=""):
            raise UsageError(
                f"Nothing fills {{{name}}}: there is no parameter of that name. "
                f"{suggest(name, given)} For the braces themselves, write {{{{{name}}}}}."
            )

    @property
    def name(self) -> str:
        """The program's name, as far as its first words tell."""
        words = self.cmd.split() if isinstance(self.cmd, str) else self.cmd
        name = Path(next((word for word in words if "=" not in word), "")).name
        return name if re.fullmatch(r"[\w.+-]+", name) else "command"

    def program(self, keywords: Mapping[str, object]) -> str | None:
        """The program that it begins with, if that can be told without running it."""
        values = self.values(keywords)
        if isinstance(self.cmd, str):
            first = _FIRST_WORD.match(self.cmd)
            program = first and first[1]
        else:
            program = fill_word(self.cmd[0], values)
        if not program or "PATH" in self.env:
            return None
        cwd = fill_word(self.paths.get("cwd", ""), values)
        return str(Path(cwd, program).absolute()) if cwd and "/" in program else program

    def identity(self) -> tuple[object, ...]:
        return "command", self.cmd, str(Path.cwd()), self.paths, self.env

    def as_argument(self) -> tuple[Callable[..., CommandResult], str | list[str]]:
        """The same call as one of `run_as_it_is`, so that many commands can share a function."""
        options = self.keywords()
        options["cwd"] = str(Path(options.get("cwd", "")).absolute())
        cmd = options.pop("cmd")
        return functools.partial(run_as_it_is, **options), cmd


def spec_of(command: Command) -> CommandSpec:
    return command._spec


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


def _checked(name: str, parse: Callable[[Any], Any], value: object) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise UsageTypeError(f"In Command, {name}={value!r:.200} {error}.") from None


def _line_or_words(cmd: object) -> str | list[str]:
    parsed = text(cmd) if isinstance(cmd, str) else list_of(_as_text)(cmd)
    if cmd is None or not (parsed and (parsed if isinstance(parsed, str) else parsed[0]).strip()):
        raise ValueError("must be a line for bash, or a list that begins with a program")
    return parsed


def _exit_code(value: object) -> int:
    if not isinstance(value, int):
        raise ValueError("must be whole numbers")
    return value


def _as_text(value: object) -> str:
    if value is None:
        return ""
    word = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
    if len(word) > _MAX_WORD_BYTES / 4 and len(os.fsencode(word)) > _MAX_WORD_BYTES:
        raise ValueError(f"no program can take a word of over {_MAX_WORD_BYTES:,} bytes")
    if "\0" in word:
        raise ValueError("no program can take a NUL character")
    return word


def _open_outputs(stack: ExitStack, paths: Mapping[str, Path]) -> dict[str, BinaryIO]:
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


def _run(
    argv: list[str], popen: dict[str, Any], may_warn: bool = True
) -> tuple[CommandResult, bool]:
    """Run a program. Returns its result, and whether it was warned and goes on in another job."""
    task, began = task_runtime(), time.monotonic()
    may_warn = may_warn and _is_resumable()
    if task.is_signalled_within(0) or (may_warn and task.stopping):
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
        wait = MAX_SIGNAL_DELAY if status in _KILLED else signal_wait(time.monotonic() - began)
        was_warned = was_warned or task.is_signalled_within(wait)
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
    out, err = program.stdout.take(), program.stderr.take()
    return CommandResult(returncode=status, stdout=out, stderr=err), was_warned


def _start(argv: list[str], popen: dict[str, Any], ignored: int | None) -> Program:
    try:
        with ignoring(ignored):
            return Program(argv, **popen)
    except OSError as error:
        message = f"{argv[0]} cannot be started: {error.strerror}: {error.filename}"
        raise _error(message, CommandResult(returncode=127, stdout="", stderr=message)) from None


def _failure(command: str, result: CommandResult, stderr_file: Path | None) -> CommandError:
    said = "\n".join(result.stderr[-1000:].strip().splitlines()[-_ERROR_LINES:])
    if stderr_file:
        said = f"See {stderr_file}."
    if result.returncode == 128 + signal.SIGPIPE:
        said += (
            "\nIt wrote to a pipe that was closed, as `head` does. Begin with `set +o pipefail;`."
        )
    command = re.sub(r"\s*\n\s*", " ", command.strip())
    shown = command if len(command) <= 200 else f"{command[:200]}..."
    message = f"`{shown}` ended with {describe_exit(result.returncode)}.\n{said.strip()}"
    return _error(message.strip(), result)


def _error(message: str, result: CommandResult) -> CommandError:
    error = CommandError(message)
    vars(error).update(result)
    return error
