"""A call's `inputs` and `outputs`, and whether a stored task still stands for them."""

import glob
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.records import Details
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Status, Task
from hpcdispatch.settings import TaskOptions
from hpcdispatch.tasks.command import command_of, placeholders_for
from hpcdispatch.tasks.placeholders import CORES, Placeholders, names_in
from hpcdispatch.tasks.site import CallFiles, Input, Site
from hpcdispatch.tasks.values import Promise


def inputs_of(site: Site, options: TaskOptions, params: Mapping[str, Any]) -> list[Input]:
    placeholders, found = Placeholders(params, as_text=_as_part_of_path), []
    for text in options.inputs:
        path, pattern = _absolute(site, placeholders.fill(text)), None
        if glob.has_magic(placeholders.fill(text, lambda value: "")):
            pattern = site.expand_user(placeholders.fill(text, glob.escape))
            pattern = os.path.normpath(Path(glob.escape(site.cwd), pattern))
        found.append(Input(path, pattern))
    return found


def outputs_of(
    site: Site, fn: object, options: TaskOptions, params: Mapping[str, Any]
) -> list[str]:
    """Those that are listed, and a command's `stdout`."""
    placeholders = Placeholders(params, as_text=_as_part_of_path)
    paths = [_absolute(site, placeholders.fill(text)) for text in options.outputs]
    return [*dict.fromkeys([*paths, *filter(None, [stdout_of(site, fn, options, params)])])]


def stdout_of(
    site: Site, fn: object, options: TaskOptions, params: Mapping[str, Any]
) -> str | None:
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
    path = site.absolute(str(streams["stdout"]))
    return None if path.startswith("/dev/") else path


def _as_part_of_path(value: object) -> str:
    if isinstance(value, Promise | list | tuple):
        raise ValueError("a list or a future names no file, so give the files themselves")
    return str(value)


def _absolute(site: Site, path: str) -> str:
    return site.absolute(site.expand_user(path))


def files_of(site: Site, fn: object, options: TaskOptions, params: Mapping[str, Any]) -> CallFiles:
    return inputs_of(site, options, params), outputs_of(site, fn, options, params)


def stamp_inputs(site: Site, name: str, paths: Iterable[str]) -> bytes:
    try:
        return site.stamp(paths)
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


def is_outdated(site: Site, state: RunState, task: Task, details: Details) -> bool:
    old = task.details or Details()
    if old.inputs and details.inputs and not _are_same(site, state, task, details.inputs):
        return True
    known = {*old.makers, *task.dependencies}
    makers = (state.table.get(key) for key in details.makers if key not in known)
    are_made = all(maker and maker.status is Status.DONE for maker in makers)
    if task.status in (Status.DONE, Status.OPEN) and not are_made:
        return True
    if not (task.has_result and task.outcome):
        is_comparable = old.stamp and details.stamp and bool(old.makers) == bool(details.makers)
        return bool(is_comparable and old.stamp != details.stamp)
    if any(_is_lost(site, state, task, path) for path in details.outputs):
        return True
    with suppress(OSError):
        return bool(details.inputs) and task.outcome.stamp != site.stamp(details.inputs)
    return True


def _are_same(site: Site, state: RunState, task: Task, inputs: list[str]) -> bool:
    """Whether the task has these inputs, also if their project has moved."""
    old = task.details.inputs if task.details else []
    if old == inputs or len(old) != len(inputs):
        return old == inputs
    before = state.submissions[task.submission].code.directory
    pairs = zip(old, inputs, strict=True)
    return all(
        was == now or os.path.relpath(was, before) == site.relative(now) for was, now in pairs
    )


def _is_lost(site: Site, state: RunState, task: Task, output: str) -> bool:
    return is_taken_over(site, state, task, output) or site.is_absent(output)


def is_taken_over(site: Site, state: RunState, task: Task, output: str) -> bool:
    """Whether the file has been made again, by a later task that does not build on this one."""
    if not (newest := state.table.newest_maker(output)) or newest.submission <= task.submission:
        return False
    dependants = state.table.links.with_dependants
    return site.is_file(output) and newest.key not in dependants([task.key])
