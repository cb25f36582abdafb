"""A call's `inputs` and `outputs`, and whether a stored task still stands for them."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdispatch.errors import UsageError, suggest
from hpcdispatch.files import is_absent
from hpcdispatch.journal.records import Details
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import Status, Task
from hpcdispatch.options import user_path
from hpcdispatch.tasks.inputs.declared import stamp
from hpcdispatch.tasks.shell.placeholders import fill_word, names_in
from hpcdispatch.tasks.values import Promise


def fill_paths(patterns: Iterable[str], params: Mapping[str, Any]) -> list[str]:
    paths = []
    for pattern in patterns:
        names = names_in(pattern)
        for name in names:
            if name not in params:
                raise UsageError(
                    f"No argument fills {{{name}}} in the file {pattern!r}. {suggest(name, params)}"
                )
            if isinstance(params[name], Promise | list | tuple):
                raise UsageError(
                    f"{{{name}}} in the file {pattern!r} cannot be filled by a list or a future. "
                    "Give the names of the files themselves."
                )
        filled = fill_word(pattern, {"": "", **{name: str(params[name]) for name in names}})
        paths.append(os.path.abspath(user_path(filled)))  # noqa: PTH100  Links stay.
    return paths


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
    return [path, *map(str, Path(path).parents)]


def is_outdated(state: RunState, task: Task, details: Details) -> bool:
    old = task.details or Details()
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


def _is_lost(state: RunState, task: Task, output: str) -> bool:
    return is_taken_over(state, task, output) or is_absent(Path(output))


def is_taken_over(state: RunState, task: Task, output: str) -> bool:
    """Whether the file has been made again, by a later task that does not build on this one."""
    if not (newest := state.table.newest_maker(output)) or newest.submission <= task.submission:
        return False
    return Path(output).is_file() and newest.key not in state.table.links.with_dependants(
        [task.key]
    )
