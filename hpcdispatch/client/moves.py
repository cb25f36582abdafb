"""Following a project that has moved, with its run directory inside or beside it."""

import os

from msgspec.structs import replace

from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Details, Pool, Submission
from hpcdispatch.tasks.code.modules import SavedModules


class Move:
    """Maps the folders that are gone to where they lie now, seen from the run directory."""

    def __init__(self, directory: RunDirectory, pools: list[Pool]) -> None:
        self._directory, self._run = directory, directory.path
        self._old_runs = [*dict.fromkeys(pool.run_dir for pool in pools if pool.run_dir)]
        self._told: set[str] = set()

    def folder(self, old: str) -> str:
        if not (found := self._find(old)):
            raise _not_found(old)
        return found

    def _find(self, old: str) -> str | None:
        moved = (os.path.normpath(self._run / os.path.relpath(old, run)) for run in self._old_runs)
        return next(filter(os.path.exists, [old, *moved]), None)

    def submission(self, old: Submission) -> Submission:
        """The submission itself, unless its folder has moved."""
        if (folder := self.folder(old.code.directory)) == old.code.directory:
            return old
        # The run may have moved alone. Then the project's source files are not beside it.
        saved = SavedModules(self._directory.fetch(old.code.modules, 0)).sources.values()
        files = [each.file for each in saved if each.file.startswith(f"{old.code.directory}/")]
        if files and not any(map(self._find, files)):
            raise _not_found(old.code.directory)
        if folder not in self._told:
            self._told.add(folder)
            say(f"{old.code.directory} no longer exists, so its tasks run in {folder}.")
        path = [each and (self._find(each) or each) for each in old.code.path]
        return replace(old, code=replace(old.code, directory=folder, path=path))


def _not_found(folder: str) -> UsageError:
    return UsageError(
        f"The tasks were submitted from {folder}, which no longer exists. Submit them again from "
        "where the project is now; their finished results are reused."
    )


def moved_details(details: Details | None, old: str, new: str) -> Details | None:
    """A task's files, once its folder has moved."""

    def moved(paths: list[str]) -> list[str]:
        return [new + p.removeprefix(old) if p.startswith(f"{old}/") else p for p in paths]

    return details and replace(
        details, inputs=moved(details.inputs), outputs=moved(details.outputs)
    )
