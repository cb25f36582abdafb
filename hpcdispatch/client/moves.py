"""Following a project that has moved, with its run directory inside or beside it."""

import os
from pathlib import Path

from msgspec.structs import replace

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.records import Details, Pool, Submission


class Move:
    """Maps the folders that are gone to where they lie now, seen from the run directory."""

    def __init__(self, run: Path, pools: list[Pool]) -> None:
        self._run = run
        self._old_runs = [*dict.fromkeys(pool.run_dir for pool in pools if pool.run_dir)]

    def folder(self, old: str) -> str:
        if found := self._find(old):
            return found
        raise UsageError(
            f"The tasks were submitted from {old}, which no longer exists. Submit them again from "
            "where the project is now; their finished results are reused."
        )

    def _find(self, old: str) -> str | None:
        moved = (os.path.normpath(self._run / os.path.relpath(old, run)) for run in self._old_runs)
        return next(filter(os.path.exists, [old, *moved]), None)

    def submission(self, old: Submission) -> Submission:
        """The submission itself, unless its folder has moved."""
        if (folder := self.folder(old.code.directory)) == old.code.directory:
            return old
        path = [each and (self._find(each) or each) for each in old.code.path]
        return replace(old, code=replace(old.code, directory=folder, path=path))


def moved_details(details: Details | None, old: str, new: str) -> Details | None:
    """A task's files, once its folder has moved."""

    def moved(paths: list[str]) -> list[str]:
        return [new + p.removeprefix(old) if p.startswith(f"{old}/") else p for p in paths]

    return details and replace(
        details, inputs=moved(details.inputs), outputs=moved(details.outputs)
    )
