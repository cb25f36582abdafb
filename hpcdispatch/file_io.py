"""Reading and writing on a shared file system, the ends of logs, and scratch folders.

A host may remember for a minute that a name was absent, and how long a file was. So we list a
folder before we ask for a name that may be yet to come, and keep rewritten files at one length.
"""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcdispatch.retries import is_transient, retried

Buffer = bytes | memoryview

NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_PAGE = 4096
_listed: set[Path] = set()


@retried
def list_names(folder: Path) -> list[str]:
    """The names in a folder, or none if there is no such folder."""
    try:
        return os.listdir(folder)  # noqa: PTH208  Paths would cost more than the listing.
    except (FileNotFoundError, NotADirectoryError):
        return []


def has_appeared(path: Path) -> bool:
    """Whether a listing of its folder has ever shown the file."""
    if path not in _listed and path.name in list_names(path.parent):
        _listed.add(path)
    return path in _listed


@retried
def is_absent(path: Path) -> bool:
    """Whether the file is not there, whatever this host has cached."""
    if path.exists():
        return False
    if path != path.parent and not is_absent(path.parent):
        try:
            # NFS asks again once the folder is opened, and others for a name that is to be made.
            os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
            os.link(path.parent, path)  # Always refused, since that is a folder.
        except OSError as error:
            if is_transient(error):
                raise
    return not path.exists()


def shared_file(size: int) -> int:
    """The descriptor of a nameless file of zeros, through which processes share a few values."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes(size))  # If it were sparse, a full disk would be a SIGBUS later.
        return os.dup(file.fileno())


def storage_advice(error: BaseException) -> str:
    """What to do about a run directory that cannot be written."""
    is_full = getattr(error, "errno", None) in NO_SPACE
    return "Free some space or quota" if is_full else "Check its file system and its permissions"


def fresh_stat(path: str | Path) -> os.stat_result:
    """A file's status as the server has it. NFS asks again only when a file is opened."""
    status = os.stat(path)  # noqa: PTH116
    if stat.S_ISREG(status.st_mode):
        with suppress(PermissionError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return os.fstat(file.fileno())
    return status


@retried
def read_part(path: Path, offset: int = 0, limit: int = -1) -> tuple[bytes, int | None]:
    """Up to `limit` bytes from `offset` on, and the file's length: None if there is no file."""
    if has_appeared(path):
        # Opening it again each time is what makes NFS show another host's writes.
        with suppress(FileNotFoundError):
            fd = os.open(path, os.O_RDONLY)  # Python's own `open` would add a stat.
            try:
                os.pread(fd, 0, 0)  # Refused for a folder, whose length would be nonsense.
                length = os.lseek(fd, 0, os.SEEK_END)
                wanted = length - offset if limit < 0 else min(limit, length - offset)
                return os.pread(fd, wanted, offset) if wanted > 0 else b"", length
            finally:
                os.close(fd)
    return b"", None


def read_whole(path: Path) -> bytes:
    """The file's content, or nothing if there is no file."""
    return read_part(path)[0]


def length_of(path: Path) -> int | None:
    return read_part(path, limit=0)[1]


@retried
def make_folder(path: Path) -> None:
    path.mkdir(mode=0o700, exist_ok=True)


@retried
def write_in_place(path: Path, text: bytes) -> None:
    """Overwrite a private file, padded to whole pages. That works on a full disk too."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        length = max(len(text), os.fstat(file.fileno()).st_size, 1)
        file.write(text.ljust(length + -length % _PAGE))


@retried
def write_at(path: Path, offset: int, data: Buffer, mode: int = 0o600) -> None:
    """Write a part of a file, and sync it. Doing so again changes nothing."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if not offset:
        sync_directory(path.parent)


@contextmanager
def replacing(path: Path, *, durable: bool = True, mode: int = 0o666) -> Iterator[Path]:
    """An empty draft with the same suffix, which takes the file's place if the block ends well."""
    draft = path.with_name(f".{os.urandom(6).hex()}.{path.name}")
    draft.touch(mode, exist_ok=False)
    try:
        yield draft
        if durable:
            with draft.open("ab") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        sync_directory(path.parent)


@retried
def write_whole(path: Path, *parts: Buffer, durable: bool = True) -> None:
    """Write a private file that no reader sees half-made."""
    with replacing(path, durable=durable, mode=0o600) as draft, draft.open("wb") as file:
        file.writelines(parts)


@retried
def sync_directory(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems cannot, and need not.
        os.fsync(fd)
    os.close(fd)


def read_tail(path: Path, lines: int = 20) -> str:
    """The end of a log, or nothing if there is none."""
    try:
        end, _ = read_part(path, max(0, (length_of(path) or 0) - 400 * lines))
        return "\n".join(end.decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""


def remove_tree(folder: str) -> None:
    """Remove a folder of ours as far as that can be done, with any read-only folders in it."""
    try:
        os.rmdir(folder)  # noqa: PTH106  Most are empty.
    except OSError:
        for parent, inner, _ in os.walk(folder):
            for path in (Path(parent, name) for name in inner):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


def private_scratch() -> tempfile.TemporaryDirectory[str]:
    """A 0700 folder for Unix sockets, whose paths may not be longer than about 100 bytes."""
    parent = tempfile.gettempdir()
    short = parent if len(os.fsencode(parent)) <= 20 else "/tmp"
    return tempfile.TemporaryDirectory(prefix="hd", dir=short, ignore_cleanup_errors=True)
