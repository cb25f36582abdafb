"""A task's checkpoint files. There is one for each attempt, since a "dead" one may still run."""

import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcdispatch.errors import DispatchError
from hpcdispatch.file_io import list_names
from hpcdispatch.journal.records import Attempt
from hpcdispatch.retries import retried
from hpcdispatch.tasks.keys import digest


def path_of(folder: Path, attempt: Attempt) -> Path:
    return folder / f"checkpoint-{attempt.round:06}-{attempt.number:06}"


def found_in(folder: Path) -> list[Path]:
    """The newest first."""
    names = (name for name in list_names(folder) if name.startswith("checkpoint-"))
    return sorted((folder / name for name in names), reverse=True)


def read_checkpoint(path: Path) -> bytes:
    return retried(path.read_bytes)()


def load_newest(
    paths: list[Path],
    default: Any,
    load: Callable[[bytes], Any] = pickle.loads,
    read: Callable[[Path], bytes] = read_checkpoint,
) -> tuple[bytes | None, Any]:
    """The digest and the state of the first that is whole."""
    for path in paths:
        content = read(path)
        checksum, data = content[:16], content[16:]
        if digest(data) == checksum:
            return checksum, load(data)
        print(f"hpcdispatch: the checkpoint {path} is damaged, and is ignored.", file=sys.stderr)
    if paths:
        raise DispatchError(
            f"Every checkpoint in {paths[0].parent} is damaged. Move them away to have the task "
            "start from its beginning, then run `hpcdispatch resume`."
        )
    return None, default
