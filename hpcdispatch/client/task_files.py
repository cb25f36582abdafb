"""A call's `inputs` and `outputs`, and whether a stored task still stands for them."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from hpcdispatch.errors import UsageError, suggest
from hpcdispatch.journal.records import Details, Key
from hpcdispatch.journal.state import RunState, Status, Task
from hpcdispatch.options import user_path
from hpcdispatch.tasks.placeholders import fill_word, names_in
from hpcdispatch.tasks.stamps import stamp
from hpcdispatch.tasks.values import Promise

T = TypeVar("T")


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
            f"The input {error.filename} of {name} cannot be read: {error.strerror}. Mend its "
            f"path. Or if another task makes it, list it in that task's outputs, and make this "
            "one depend on that."
        ) from None


def not_seen_to(
    inputs: Iterable[str],
    first: Iterable[T],
    files_and_needs: Callable[[T], tuple[list[str], list[T]]],
) -> list[str]:
    """The inputs that none of these tasks lists as a file, nor any that they need.

    One that makes it or reads it will do: if it changes, that task is redone with its dependants.
    """
    left, within = dict.fromkeys(inputs), defaultdict(list)
    for path in left:
        for place in _places(path):
            within[place].append(path)
    seen = set(todo := deque(first))
    while left and todo:
        files, needs = files_and_needs(todo.popleft())
        for path in (path for place in files for path in within.pop(place, ())):
            left.pop(path, None)
        todo += (each for each in needs if each not in seen)
        seen.update(needs)
    return list(left)


def not_made_by(state: RunState, dependencies: Iterable[Key], inputs: list[str]) -> list[str]:
    def files_and_needs(key: Key) -> tuple[list[str], list[Key]]:
        task = state.tasks.get(key, Task(key))
        details = task.details or Details()
        return details.inputs + details.outputs, task.dependencies

    made = [path for path in inputs if not state.makers.keys().isdisjoint(_places(path))]
    covered = {*made} - {*not_seen_to(made, dependencies, files_and_needs)}
    return [path for path in inputs if path not in covered]


def _places(path: str) -> list[str]:
    return [path, *map(str, Path(path).parents)]


def is_outdated(state: RunState, task: Task, details: Details) -> bool:
    earlier = task.details and task.details.stamp
    if earlier and details.stamp and earlier != details.stamp:
        return True
    if task.status is not Status.DONE or not task.outcome:
        return False
    if any(_is_lost(state, task, path) for path in details.outputs):
        return True
    with suppress(OSError):
        return bool(details.inputs) and task.outcome.stamp != stamp(details.inputs)
    return True


def _is_lost(state: RunState, task: Task, output: str) -> bool:
    return is_taken_over(state, task, output) or not Path(output).exists()


def is_taken_over(state: RunState, task: Task, output: str) -> bool:
    """Whether the file has been made again, by a later task that does not build on this one."""
    submission, key = state.makers.get(output, (task.submission, task.key))
    is_remade = submission > task.submission and Path(output).is_file()
    return is_remade and key not in state.with_dependants([task.key])
