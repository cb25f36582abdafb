"""The trials that a run has from earlier launches, and what has become of their folders."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hpcdispatch.adapters.hydra.trial import Trial
from hpcdispatch.client.futures import Results
from hpcdispatch.file_io import is_absent
from hpcdispatch.journal.records import HIDDEN
from hpcdispatch.journal.task import DONE, OPEN, Task


class EarlierTrials:
    def __init__(self, results: Results, name: str, likeness: Callable[[Trial], bytes]) -> None:
        """`likeness` gives equal bytes for trials that would be the same task."""
        self._results, self._state, self._likeness = results, results.connection.state, likeness
        self._unfinished: defaultdict[bytes, list[str]] = defaultdict(list)
        self._without_files: set[bytes] = set()
        ids = {id_ for id_, each in self._state.submissions.items() if each.name == name}
        by_folder: defaultdict[str, list[Task]] = defaultdict(list)
        for task in self._state.table.of_submissions(ids):
            with suppress(Exception):  # It is no trial, or none of this application's.
                by_folder[folder := self.folder_of(task)].append(task)
                if task.status is OPEN:
                    self._unfinished[likeness(self.load(task))].append(folder)
        for folder, tasks in by_folder.items():
            for task in _without_files(folder, tasks):
                with suppress(Exception):
                    self._without_files.add(likeness(self.load(task)))

    def load(self, task: Task) -> Trial:
        trial = Trial.load(self._results.outcomes.arguments(task)[1][HIDDEN])
        trial.output_dir = self.folder_of(task)
        return trial

    def folder_of(self, task: Task) -> str:
        """Its output folder, also if the project has moved."""
        folder: str = self._results.outcomes.arguments(task)[1][HIDDEN][0]
        origin = self._state.submissions[task.submission].code.directory
        moved = os.path.normpath(Path.cwd() / os.path.relpath(folder, origin))
        return moved if not Path(folder).exists() and Path(moved).exists() else folder

    def take_folder(self, trial: Trial) -> str | None:
        """The folder of such a trial that is unfinished, and goes on beside the files there."""
        folders = self._unfinished and self._unfinished[self._likeness(trial)]
        return folders.pop(0) if folders else None

    def has_lost_files(self, trial: Trial) -> bool:
        return bool(self._without_files) and self._likeness(trial) in self._without_files


def _without_files(folder: str, tasks: list[Task]) -> list[Task]:
    """Of the tasks that have used a folder, the finished ones whose files are no longer there."""
    finished = [task for task in tasks if task.status is DONE]
    if not finished or is_absent(Path(folder)):
        return finished
    launches = [task.submission[0] for task in tasks]
    if len({*launches}) < len(launches):  # Trials that share a folder keep their files apart.
        return []
    return [task for task in finished if task.submission[0] < max(launches)]
