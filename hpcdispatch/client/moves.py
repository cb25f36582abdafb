"""Following a project that was moved or copied, with its run directory inside or beside it."""

import os

from msgspec.structs import replace

from hpcdispatch.client.location import Location
from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Code, Details, Pool, Submission
from hpcdispatch.tasks.code.modules import SavedModules


class Move:
    """Maps a project's folders to those that now lie at the same place, seen from the run."""

    def __init__(self, location: Location, pools: list[Pool]) -> None:
        """`pools` are the current ones, whose scripts tell where the run was."""
        self._location, self._site = location, location.site()
        self._directory = directory = location.directory
        self._old_run = next((pool.run_dir for pool in pools if pool.run_dir), str(directory.path))
        self._folders: dict[str, str] = {}

    def submission(self, old: Submission) -> Submission:
        """The submission itself, unless its folder has moved."""
        before = old.code.directory
        if before not in self._folders:
            self._folders[before] = self._find_project(old.code)
        if (folder := self._folders[before]) == before:
            return old
        path = [each and (self._counterpart(each) or each) for each in old.code.path]
        return replace(old, code=replace(old.code, directory=folder, path=path))

    def folder(self, old: str) -> str:
        """Where jobs start. To be asked after the submissions."""
        if old in self._folders or self._site.is_dir(old):
            return self._folders.get(old, old)
        return self._counterpart(old) or str(self._directory.path)

    def _counterpart(self, old: str) -> str | None:
        new = os.path.normpath(self._directory.path / os.path.relpath(old, self._old_run))
        return new if new != old and self._site.exists(new) else None

    def _find_project(self, code: Code) -> str:
        old, new = code.directory, self._counterpart(code.directory)
        is_left = self._site.is_dir(old)
        if is_left and not new:
            return old
        # The run may have moved alone, so it takes a file of the project to know the new folder.
        saved = self._location.call(_files_of_modules, self._directory, code)
        files = (file for file in saved if file.startswith(f"{old}/"))
        if new and any(map(self._counterpart, files)):
            say(f"The run has moved with its project, so tasks run in {new} and not in {old}.")
            return new
        if not is_left:
            raise UsageError(
                f"The tasks were submitted from {old}, which no longer exists. Submit them again "
                "from where the project is now; their finished results are reused."
            )
        say(f"The run has moved, but tasks still run in {old}. To change that, submit again.")
        return old


def _files_of_modules(directory: RunDirectory, code: Code) -> list[str]:
    return [each.file for each in SavedModules(directory.fetch(code.modules)).sources.values()]


def moved_details(details: Details | None, old: str, new: str) -> Details | None:
    """A task's files, once its folder has moved."""

    def moved(paths: list[str]) -> list[str]:
        return [new + p.removeprefix(old) if p.startswith(f"{old}/") else p for p in paths]

    return details and replace(
        details, inputs=moved(details.inputs), outputs=moved(details.outputs)
    )
