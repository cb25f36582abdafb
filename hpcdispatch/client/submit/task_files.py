"""A call's `inputs` and `outputs`, and whether a stored task still stands for them."""

import glob
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hpcdispatch.errors import UsageError
from hpcdispatch.file_io import is_absent
from hpcdispatch.journal.records import Details
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Status, Task
from hpcdispatch.options import user_path
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.command import command_of, placeholders_for
from hpcdispatch.tasks.inputs.declared import stamp
from hpcdispatch.tasks.placeholders import CORES, Placeholders, names_in
from hpcdispatch.tasks.values import Promise


class Input(NamedTuple):
    path: str
    #: The same for glob, if it was written with a wildcard. A parameter's value holds none.
    pattern: str | None


def inputs_of(options: TaskOptions, params: Mapping[str, Any]) -> list[Input]:
    placeholders, found = Placeholders(params, as_text=_as_part_of_path), []
    for text in options.inputs:
        path, pattern = _absolute(placeholders.fill(text)), None
        if glob.has_magic(placeholders.fill(text, lambda value: "")):
            pattern = str(user_path(placeholders.fill(text, glob.escape)))
            pattern = os.path.normpath(Path(glob.escape(str(Path.cwd())), pattern))
        found.append(Input(path, pattern))
    return found


def outputs_of(fn: object, options: TaskOptions, params: Mapping[str, Any]) -> list[str]:
    """Those that are listed, and a command's `stdout`."""
    placeholders = Placeholders(params, as_text=_as_part_of_path)
    paths = [_absolute(placeholders.fill(text)) for text in options.outputs]
    return [*dict.fromkeys([*paths, *filter(None, [stdout_of(fn, options, params)])])]


def stdout_of(fn: object, options: TaskOptions, params: Mapping[str, Any]) -> str | None:
    """The file to which a command prints, if that is known before it runs."""
    spec, keywords = command_of(fn, params) or (None, params)
    if not (spec and "stdout" in spec.paths):
        return None
    unknown = [name for name, value in keywords.items() if isinstance(value, Promise)]
    if CORES not in keywords and (options.whole_job or "cores" in options.unfilled):
        unknown.append(CORES)
    if names_in(spec.paths.values(), unknown):
        return None
    _, streams = spec.fill_paths(placeholders_for(keywords, options.cores))
    path = os.path.abspath(streams["stdout"])
    return None if path.startswith("/dev/") else path


def _as_part_of_path(value: object) -> str:
    if isinstance(value, Promise | list | tuple):
        raise ValueError("a list or a future names no file, so give the files themselves")
    return str(value)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def stamp_inputs(name: str, paths: Iterable[str]) -> bytes:
    try:
        return stamp(paths)
    except OSError as error:
        raise UsageError(
            f"The input {error.filename} of {name} cannot be read: {error.strerror}. Fix its "
            "path. Or if another task makes it, list it in that task's outputs, and submit that "
            "task first."
        ) from None


def with_folders(path: str) -> list[str]:
    """An absolute path, and each folder above it."""
    found = [path]
    while found[-1] != "/":
        found.append(found[-1].rpartition("/")[0] or "/")
    return found


def is_outdated(state: RunState, task: Task, details: Details) -> bool:
    old = task.details or Details()
    if old.inputs and details.inputs and not _are_same(state, task, details.inputs):
        return True
    known = {*old.makers, *task.dependencies}
    makers = (state.table.get(key) for key in details.makers if key not in known)
    are_made = all(maker and maker.status is Status.DONE for maker in makers)
    if task.status in (Status.DONE, Status.OPEN) and not are_made:
        return True
    if not (task.has_result and task.outcome):
        is_comparable = old.stamp and details.stamp and bool(old.makers) == bool(details.makers)
        return bool(is_comparable and old.stamp != details.stamp)
    if any(_is_lost(state, task, path) for path in details.outputs):
        return True
    with suppress(OSError):
        return bool(details.inputs) and task.outcome.stamp != stamp(details.inputs)
    return True


def _are_same(state: RunState, task: Task, inputs: list[str]) -> bool:
    """Whether the task has these inputs, also if their project has moved."""
    old = task.details.inputs if task.details else []
    if old == inputs or len(old) != len(inputs):
        return old == inputs
    before = state.submissions[task.submission].code.directory
    pairs = zip(old, inputs, strict=True)
    return all(
        was == now or os.path.relpath(was, before) == os.path.relpath(now) for was, now in pairs
    )


def _is_lost(state: RunState, task: Task, output: str) -> bool:
    return is_taken_over(state, task, output) or is_absent(Path(output))


def is_taken_over(state: RunState, task: Task, output: str) -> bool:
    """Whether the file has been made again, by a later task that does not build on this one."""
    if not (newest := state.table.newest_maker(output)) or newest.submission <= task.submission:
        return False
    return Path(output).is_file() and newest.key not in state.table.links.with_dependants(
        [task.key]
    )
