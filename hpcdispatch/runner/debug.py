"""The process in which `debug` runs a task. It loads the task as a slot does."""

import os
import pdb
import shlex
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from hpcdispatch.engines.messages import DebugRequest
from hpcdispatch.errors import DispatchError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.runner.slots import loader
from hpcdispatch.tasks import checkpoints, values
from hpcdispatch.tasks.command import CommandSpec, command_of
from hpcdispatch.tasks.context import TaskRuntime, seed_of, set_current
from hpcdispatch.tasks.function import awaited
from hpcdispatch.tasks.process_settings import apply_settings
from hpcdispatch.tasks.variables import is_credential


def say(message: str) -> None:
    print(f"hpcdispatch: {message}", file=sys.stderr, flush=True)


class DebuggedTask(TaskRuntime):
    """It reads what the task has saved, and saves nothing."""

    is_debugged = True

    def __init__(self, request: DebugRequest, scratch: str) -> None:
        attempt, self.options = request.work.attempt, request.submission.options
        self.attempt, self.round, self.submission = (
            attempt.number,
            attempt.round,
            request.work.submission,
        )
        self.seed, self.cores = seed_of(attempt.key), self.options.get("cores", 1)
        self.scratch, self._copy = scratch, Path(scratch, "files")
        self._saved = RunDirectory(request.run_dir).task(attempt.key) if request.goes_on else None

    @cached_property
    def dir(self) -> Path:
        if self._saved and (self._saved / "files").is_dir():
            say("Its `dir` is a temporary copy.")
            shutil.copytree(self._saved / "files", self._copy, symlinks=True)
        self._copy.mkdir(exist_ok=True)
        return self._copy

    def restore(self, default: Any) -> Any:
        if paths := checkpoints.found_in(self._saved) if self._saved else []:
            say("It continues from its last checkpoint.")
        return checkpoints.load_newest(paths, default)[1]


def _load(request: DebugRequest, directory: RunDirectory, scratch: str) -> Callable[..., Any]:
    code, fetch = request.submission.code, directory.fetch
    loader.import_as_submitted(code, fetch, directory, Path(scratch, "cache"))
    submitted: dict[str, Any] = {}
    loader.change_modules(code, fetch, submitted, later=False)
    if code.initializer and code.process_settings:
        apply_settings(fetch(code.process_settings))
    initializers = loader.initializer_globals(initializer := loader.load_initializer(code, fetch))
    if initializer:
        initializer()
    loader.change_modules(code, fetch, initializers, later=True)
    function = loader.load_function(code, fetch, submitted | initializers)
    if code.process_settings and (request.submission.parent or not initializer):
        apply_settings(fetch(code.process_settings))
    return function


def _for_pasting(spec: CommandSpec, keywords: Mapping[str, Any], task: DebuggedTask) -> str:
    call = spec.for_pasting(keywords, task.cores)
    variables = {**task.options.get("env", {}), **call.env}
    exports = "".join(
        f"export {name}={'...' if is_credential(name) else shlex.quote(value)}; "
        for name, value in variables.items()
        if value is not None
    )
    line = shlex.join(call.argv) if isinstance(spec.cmd, list) else call.line
    return f"cd {shlex.quote(str(Path(call.cwd).absolute()))}\n{exports}{line}"


def run(request: DebugRequest, scratch: str) -> int:
    directory, work = RunDirectory(request.run_dir), request.work
    needed = dict(zip(work.details.needs if work.details else (), work.values or (), strict=True))
    sources = values.Sources(directory.unpickle, lambda key: values.load(needed[key], sources))
    command = None
    try:
        function = _load(request, directory, scratch)
        set_current(task := DebuggedTask(request, scratch))
        args, kwargs = values.load_arguments(work.arguments, sources)
        kwargs = {k: v for k, v in kwargs.items() if k not in task.options.get("unpassed", ())}
        if command := command_of(function, kwargs):
            say(f"To run it by hand:\n{_for_pasting(*command, task)}")
        result = awaited(function(*args, **kwargs))
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        places = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(frames))
        if isinstance(error, DispatchError) and all(
            each.startswith("hpcdispatch.") for each in places
        ):
            say(str(error))
        elif not command:
            traceback.print_exception(type(error), error, frames)
            pdb.post_mortem(frames or error.__traceback__)
        elif not isinstance(error, KeyboardInterrupt):
            say(f"{type(error).__name__}: {error}")
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    say("It has succeeded." if command else f"It has returned {result!r:.2000}")
    return 0


if __name__ == "__main__":
    given = msgspec.msgpack.decode(Path(sys.argv[1]).read_bytes(), type=DebugRequest)
    sys.argv = list(map(os.fsdecode, given.argv))
    with tempfile.TemporaryDirectory(prefix="hd") as folder:
        status = run(given, folder)
    sys.exit(status)
