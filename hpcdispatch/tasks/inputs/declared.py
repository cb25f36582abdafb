"""The files that a user declares: digests of a task's `inputs`, and copies of `upload_files`."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from xxhash import xxh3_128

from hpcdispatch.file_io import fresh_stat, is_absent
from hpcdispatch.retries import is_transient, retried
from hpcdispatch.tasks.reads import ALWAYS_HASHED, Kind, content


def contents_of(path: str) -> bytes:
    """The name and a digest of a file, or of each in a folder. Raises OSError if it is missing."""
    return retried(_contents_of, for_task=True)(Path(path))


def stamp(paths: Iterable[str], contents: Callable[[str], bytes] = contents_of) -> bytes:
    """A digest of these files and folders."""
    total = xxh3_128()
    for path in paths:
        total.update(contents(path))
    return total.digest()


def _contents_of(path: Path) -> bytes:
    found = bytearray()
    for file in _files_in(path):
        status = fresh_stat(file)
        found += b"%b\0" % os.fsencode(file.relative_to(path))
        # A large file is told by its size and time, since reading it would load the login node.
        if status.st_size > ALWAYS_HASHED or not file.is_file():
            found += b"%d %d\0" % (status.st_size, status.st_mtime_ns)
        else:
            times = status.st_mtime_ns, status.st_ctime_ns
            found += content(Kind.FILE, str(file), (status.st_size, *times))
    return bytes(found)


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


def name_of_upload(paths: list[Path]) -> str:
    """The folder for their copies is named by their content."""
    names = b"\0".join(os.fsencode(path.name) for path in paths)
    return xxh3_128(names + stamp(map(str, paths))).hexdigest()


def finish_upload(draft: Path, folder: Path) -> None:
    try:
        draft.rename(folder)
    except OSError:
        if is_absent(folder):
            raise
        shutil.rmtree(draft, ignore_errors=True)  # Another client was quicker.
