"""The runs in a folder."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdispatch.client.location import Name, locate
from hpcdispatch.client.views.status import read_status
from hpcdispatch.errors import DispatchError, UsageError
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.options import user_path

#: As in `project/runs/monday`. Any deeper, a home directory would take minutes.
_DEPTH = 3


def list_runs(folder: Name = ".", *, remote_python: str | None = None) -> list[dict[str, Any]]:
    """The `status` of each run there, with its name as `run`, the most recently active first."""
    location = locate(folder, remote_python)
    remote, path = location.directory.remote, location.directory.path
    runs = location.call(_list_runs, path if remote else user_path(folder))
    if remote:
        for run in runs:
            run["run"] = f"{remote.host}:{Path(remote.path, Path(run['run']).relative_to(path))}"
    return runs


def _list_runs(path: Path) -> list[dict[str, Any]]:
    if not path.is_dir():
        raise UsageError(f"There is no folder {path}. Check the path.")
    runs = [{"run": str(each), **_status_of(each)} for each in _runs_in(path, _DEPTH)]
    return sorted(runs, key=lambda run: -(run.get("last_activity") or 0))


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    with suppress(OSError):
        if RunDirectory(folder).exists():
            yield folder
        elif depth:
            with os.scandir(folder) as entries:
                names = [each.name for each in entries if each.is_dir() and each.name[0] != "."]
            for name in sorted(names):
                yield from _runs_in(folder / name, 0 if (folder / name).is_symlink() else depth - 1)


def _status_of(path: Path) -> dict[str, Any]:
    try:
        return read_status(RunDirectory(path).check(), None)
    except (DispatchError, OSError) as error:
        return {"state": "unreadable", "reason": str(error)}
