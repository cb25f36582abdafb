"""A call's `inputs` and `outputs`, and whether a stored task still stands for them."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdispatch.errors import UsageError, suggest
from hpcdispatch.journal.records import Details, Key
from hpcdispatch.journal.state import RunState, Status, Task
from hpcdispatch.options import user_path
from hpcdispatch.tasks.files import stamp
from hpcdispatch.tasks.placeholders import fill_word, names_in


def fill_paths(patterns: Iterable[str], params: Mapping[str, Any]) -> list[str]:
    paths = []
    for pattern in patterns:
        names = names_in(pattern) if params else []
        for name in sorted({*names} - params.keys()):
            raise UsageError(
                f"Nothing fills {{{name}}} in the file {pattern!r}. {suggest(name, params)}"
            )
        filled = fill_word(pattern, dict.fromkeys(params, "") | {n: str(params[n]) for n in names})
        paths.append(os.path.abspath(user_path(filled)))  # noqa: PTH100  Links stay.
    return paths


def stamp_inputs(name: str, paths: Iterable[str]) -> bytes:
    try:
        return stamp(paths)
    except OSError as error:
        raise UsageError(
            f"The input {error.filename} of {name} cannot be read: {error.strerror}. If another "
            f"task makes it, list it in that task's outputs, and make this one depend on that."
        ) from None


def not_made_by(state: RunState, dependencies: Iterable[Key], inputs: list[str]) -> list[str]:
    """The inputs that are among the outputs of none of these tasks, or of their dependencies."""
    left, seen = dict.fromkeys(inputs), set(dependencies)
    todo = deque(seen)
    while left and todo:
        if task := state.tasks.get(todo.popleft()):
            strike_out(left, task.details.outputs if task.details else [])
            if not any(path in state.outputs or is_within(path, state.outputs) for path in left):
                break
            todo += (key for key in task.dependencies if key not in seen)
            seen.update(task.dependencies)
    return list(left)


def is_within(path: str, folders: Container[str]) -> bool:
    return any(str(parent) in folders for parent in Path(path).parents)


def strike_out(inputs: dict[str, None], outputs: list[str]) -> None:
    for output in outputs:
        if output in inputs:
            del inputs[output]
        else:
            for path in [path for path in inputs if path.startswith(f"{output}/")]:
                del inputs[path]


def is_outdated(task: Task, details: Details) -> bool:
    earlier = task.details and task.details.stamp
    if earlier and details.stamp and earlier != details.stamp:
        return True
    if task.status is not Status.DONE or not task.outcome:
        return False
    if not all(Path(path).exists() for path in details.outputs):
        return True
    with suppress(OSError):
        return bool(details.inputs) and task.outcome.stamp != stamp(details.inputs)
    return True
