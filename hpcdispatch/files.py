"""Files that appear whole or not at all, the ends of logs, and scratch folders."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

Buffer = bytes | memoryview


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
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync_directory(path.parent)


def write_whole(path: Path, *parts: Buffer, durable: bool = True) -> None:
    """Write a private file that no reader sees half-made."""
    with replacing(path, durable=durable, mode=0o600) as draft, draft.open("wb") as file:
        file.writelines(parts)


def sync_directory(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems cannot, and need not.
        os.fsync(fd)
    os.close(fd)


def read_tail(path: Path, lines: int = 20) -> str:
    """The end of a log, or nothing if there is none."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 400 * lines))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""


def private_scratch() -> tempfile.TemporaryDirectory[str]:
    """A 0700 folder for Unix sockets, whose paths may not be longer than about 100 bytes."""
    parent = tempfile.gettempdir()
    short = parent if len(os.fsencode(parent)) <= 20 else "/tmp"
    return tempfile.TemporaryDirectory(prefix="hd", dir=short, ignore_cleanup_errors=True)
