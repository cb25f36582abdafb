"""The files that a run has or will have, and the tasks that make them."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Container, Iterable

from hpcdispatch.client.submit.task_files import with_folders
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.records import Key
from hpcdispatch.journal.state import RunState
from hpcdispatch.journal.task import DONE, OPEN, Status, Task
from hpcdispatch.tasks.command import CommandSpec
from hpcdispatch.tasks.params.patterns import FilePattern, FileTree
from hpcdispatch.tasks.site import Input, Site

#: Of the finished tasks that share an output folder, its readers are linked to so many.
_MAX_FINISHED_MAKERS = 100
_WRITTEN = re.compile(
    r"""(?:(?<![>2])>|\s-o\s|\s--out[\w-]*[ =])\s*['"]?((?:\{[^{}]*\}|[^\s'";|&<>(){}])+)"""
)
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w*")


class RunFiles:
    """What is on disk, and what tasks list as outputs. It caches, so each batch has its own."""

    def __init__(self, site: Site, state: RunState, ancestors: Container[Key] = ()) -> None:
        """To a child, what its `ancestors` have written so far is a file like any other."""
        self.site = site
        self._state, self._table, self._ancestors = state, state.table, ancestors
        #: The outputs of calls that are prepared, and may not be in the run yet.
        self._planned: set[str] = set()
        self._makers: dict[str, list[Task]] = {}

    @property
    def is_used(self) -> bool:
        return bool(self._planned or self._makers or "_tree" in vars(self))

    def plan(self, outputs: list[str]) -> None:
        self._planned.update(outputs)
        if "_tree" in vars(self):
            self._tree.expect(outputs)

    def forget_plans(self) -> None:
        self._planned.clear()

    @functools.cached_property
    def _tree(self) -> FileTree:
        return FileTree(self.site, [*self._table.links.makers, *self._planned])

    def makers(self, path: str) -> list[Task]:
        """The tasks that make this file or folder, a folder that holds it, or something in it."""
        if path not in self._makers:
            self._makers[path] = self._find_makers(path)
        return [task for task in self._makers[path] if not task.is_replaced]

    def _find_makers(self, path: str) -> list[Task]:
        all_outputs = self._table.links.makers
        outputs = [place for place in with_folders(path) if place in all_outputs]
        if all_outputs and not outputs and not self.site.is_file(path):
            outputs = [each for each in self._tree.expected_under(path) if each in all_outputs]
        found = []
        for output in outputs:
            standing = [
                t for t in self._table.makers_of(output) if t.status in (OPEN, DONE, Status.FAILED)
            ]
            # An ancestor has written over what older tasks made.
            while any(task.key in self._ancestors for task in standing):
                del standing[0]
            is_shared = self.site.is_dir(output) or (output != path and path.startswith(output))
            newest = standing[-1].submission[0] if standing else 0
            found += (
                [t for t in standing if t.submission[0] == newest] if is_shared else standing[-1:]
            )
        finished = [task for task in found if task.status is DONE]
        return finished[-_MAX_FINISHED_MAKERS:] + [t for t in found if t.status is not DONE]

    def is_made(self, path: str) -> bool:
        """Whether a task of the run has made the file, or is to make it."""
        return self._is_pending(path) or bool(self.makers(path) and not self.site.is_absent(path))

    def _is_pending(self, path: str) -> bool:
        is_planned = not self._planned.isdisjoint(with_folders(path))
        return is_planned or any(task.status is not DONE for task in self.makers(path))

    def _will_exist(self, path: str) -> bool:
        return self.site.exists(path) or self.is_made(path)

    def _is_output(self, path: str) -> bool:
        return path in self._planned or (path in self._table.links.makers and self.is_made(path))

    def resolve(self, inputs: Iterable[Input], is_later: Callable[[str], bool]) -> list[str]:
        """The paths that these stand for. No wildcard matches a file that `is_later` than its task.

        A folder that is an output stands for any match within it, which cannot be known before.
        """
        paths = []
        for path, pattern in inputs:
            if not pattern or self.site.exists(path) or self._is_output(path):
                paths.append(path)
                continue
            candidates = self._tree.matches(pattern, stop_at=self._is_output)
            if not (found := [p for p in candidates if self._will_exist(p) and not is_later(p)]):
                shown = self.site.relative(path)
                raise UsageError(
                    f"No file matches the input {shown!r}. Fix the pattern. Or if "
                    "other tasks make these files, list them in their outputs, and submit those "
                    "tasks first."
                )
            paths += found
        return paths

    def check_declared(self, pattern: str, own: CommandSpec | None) -> None:
        """Refuse a glob pattern for files that an unfinished command writes, but does not list."""
        for each in self._state.submissions.values():
            command = str(each.traits.get("command", ""))
            if (own and command == own.trait) or not self._table.counts[each.id, OPEN]:
                continue
            for word in _WRITTEN.findall(command):
                example = os.path.join(each.code.directory, re.sub(r"\{[^{}]*\}", "0", word))
                if _is_match(os.path.normpath(example), self.site.absolute(pattern)):
                    details = self._table.of_submissions({each.id}, OPEN)[0].details
                    if not (details and details.outputs):
                        raise UsageError(
                            f"{each.name} writes {word} and has not finished, so not all those "
                            f"files can be matched yet. Submit it again with --outputs '{word}', "
                            "or submit this when it is done."
                        )

    def matches(self, pattern: FilePattern) -> list[str]:
        """The paths that match, as the pattern spells them."""

        def is_unfinished_folder(path: str) -> bool:
            may_be_folder = not _FILE_NAME.fullmatch(path) or self.site.is_dir(path)
            return path in self._table.links.makers and may_be_folder and self._is_pending(path)

        found = self._tree.matches(pattern.glob, stop_at=is_unfinished_folder)
        for path in found:
            if not pattern.row(path) and path.count("/") < pattern.glob.count("/"):
                raise UsageError(
                    f"What {pattern.text!r} will match is not known yet, since a task has yet to "
                    f"make the folder {path}. List the files themselves in that task's outputs, or "
                    "submit this when it is done."
                )
        return [path for path in found if self._will_exist(self.site.absolute(path))]


def _is_match(path: str, pattern: str) -> bool:
    is_as_deep = "**" in pattern or path.count("/") == pattern.count("/")
    return is_as_deep and fnmatch.fnmatchcase(path, pattern)
