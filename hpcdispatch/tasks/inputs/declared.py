"""The files that a user declares: digests of a task's `inputs`, and copies of `upload_files`."""

import functools
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from xxhash import xxh3_128

from hpcdispatch.errors import UsageError
from hpcdispatch.file_io import fresh_stat
from hpcdispatch.retries import is_transient, retried

#: A larger file is told by its size and time, since reading it would load the login node.
_HASHED_UP_TO = 32 * 2**20
#: A file this new could change again and keep its time.
_SETTLED_AFTER = 2e9


def stamp(paths: Iterable[str]) -> bytes:
    """A digest of these files and folders. Raises OSError for one that is missing."""
    return retried(_stamp, for_task=True)(list(paths))


def _stamp(paths: list[str]) -> bytes:
    total = xxh3_128()
    for path in map(Path, paths):
        for file in _files_in(path):
            status = fresh_stat(file)
            total.update(b"%b\0" % os.fsencode(file.relative_to(path)))
            if status.st_size > _HASHED_UP_TO or not file.is_file():
                total.update(b"%d %d\0" % (status.st_size, status.st_mtime_ns))
            elif time.time_ns() - status.st_ctime_ns < _SETTLED_AFTER:
                total.update(_content.__wrapped__(file, 0, 0))
            else:
                total.update(_content(file, status.st_size, status.st_ctime_ns))
    return total.digest()


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    seen = set()
    for folder, subfolders, names in os.walk(path, onerror=_raise_transient, followlinks=True):
        seen.add(Path(folder).resolve())
        unseen = (name for name in subfolders if Path(folder, name).resolve() not in seen)
        subfolders[:] = sorted({*unseen} - {"__pycache__"})
        yield from (file for name in sorted(names) if (file := Path(folder, name)).exists())


def _raise_transient(error: OSError) -> None:
    if is_transient(error):
        raise error


@functools.lru_cache(maxsize=10_000)
def _content(file: Path, size: int, changed_at: int) -> bytes:
    return xxh3_128(file.read_bytes()).digest()


def upload(paths: list[Path], uploads: Path) -> str:
    """Copy them into a folder that is named by their content. Returns that name."""
    try:
        names = b"\0".join(os.fsencode(path.name) for path in paths)
        name = xxh3_128(names + stamp(map(str, paths))).hexdigest()
        if not (uploads / name).exists():
            draft = uploads / f".{os.urandom(6).hex()}"
            draft.mkdir(parents=True)
            for path in paths:
                (shutil.copytree if path.is_dir() else shutil.copy)(path, draft / path.name)
            try:
                draft.rename(uploads / name)
            except OSError:  # Another client was quicker.
                shutil.rmtree(draft)
    except OSError as error:
        raise UsageError(f"upload_files cannot be copied: {error}. Check the paths.") from None
    return name
