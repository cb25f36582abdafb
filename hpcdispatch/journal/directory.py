"""Where things are in a run directory, and which directories may be opened as one."""

from __future__ import annotations

import errno
import os
import shlex
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from xxhash import xxh3_128

from hpcdispatch.errors import DispatchError, UsageError, UsageTypeError
from hpcdispatch.file_io import (
    Buffer,
    is_absent,
    list_names,
    make_folder,
    read_whole,
    write_in_place,
    write_whole,
)
from hpcdispatch.journal import pickles
from hpcdispatch.journal.records import Blob, JobFiles, Key, Stored
from hpcdispatch.options import user_path
from hpcdispatch.retries import retried

FORMAT = 2
#: Larger values get a file of their own.
INLINE_LIMIT = 64_000
#: How a job script names the folder of a job that no manager submitted.
BY_HAND = "by-hand-"

#: A larger one is checked where it lies, and not copied into memory for that.
_MAPPED_FROM = 2**24
#: MADV_POPULATE_READ, of Linux 5.14 and later.
_READ_NOW = 22
#: Seconds for which a blob that was there is taken to be. `forget` may delete it after that.
_TRUSTED_FOR = 1.0
_MARKER = "hpcdispatch-format"
_FOLDERS = ("blobs", "clients", "jobs", "leases", "logs", "tasks")


class Blobs(Protocol):
    """Where values are stored: the part of a run that pickling needs."""

    def store(self, *parts: Buffer) -> Stored: ...
    def store_blob(self, *parts: Buffer) -> Blob: ...
    def fetch(self, value: Stored, latency: float = 0) -> Buffer: ...
    def fetch_part(self, blob: Blob, offset: int, length: int, digest: str) -> bytearray: ...

    def unpickle(self, value: Stored, latency: float = 0) -> Any: ...


class RemoteName(NamedTuple):
    """What the user of another machine has typed for a path."""

    host: str
    path: str

    def __str__(self) -> str:
        return f"{self.host}:{self.path}"


class RunDirectory:
    """The paths of one run, and its stored values."""

    def __init__(self, path: str | os.PathLike[str], remote: RemoteName | None = None) -> None:
        """With `remote`, the path was resolved on that host, and is of use only there."""
        if not isinstance(path, str | os.PathLike):
            raise UsageTypeError(f'The run directory comes first, as in ("run", {path!r:.80}).')
        self.path = Path(path) if remote else retried(user_path(path).resolve)()
        self.remote = remote
        self.clients = NumberedFolders(self.path / "clients")
        self.leases = NumberedFolders(self.path / "leases")
        self.jobs = self.path / "jobs"
        self.blobs = self.path / "blobs"
        self.tasks = self.path / "tasks"
        self.on_end_log = self.path / "on-end.log"
        self.size_seen = self.path / "size-seen.json"
        self.marker = self.path / _MARKER
        self.stop_note = self.path / "stop-note.json"
        self.scheduler_logs = self.path / "logs"
        self.uploads = self.path / "uploads"
        self.cache = self.path / "cache"
        self.queue_seen = self.path / "queue-seen.json"
        #: When each was last known to be there.
        self._checked_blobs: dict[str, float] = {}
        #: Called before a blob is stored, for a client to show that it is about to need one.
        self.before_storing: Callable[[], object] = lambda: None
        self.summary = self.path / "summary.json"
        self.snapshot = self.path / "snapshot"

    def __reduce__(self) -> tuple[Any, ...]:
        return RunDirectory, (self.path, self.remote)

    def __str__(self) -> str:
        """The path as the user would type it in a shell."""
        if self.remote:
            return shlex.quote(str(self.remote))
        try:
            return shlex.quote(str(self.path.relative_to(Path.cwd())))
        except (ValueError, FileNotFoundError):
            return shlex.quote(str(self.path))

    def exists(self) -> bool:
        """Whether it is a run. A purge takes the marker first, so its folders count too."""
        names = set(list_names(self.path))
        if _MARKER in names:
            return True
        return "jobs" in names and any(each.numbers() for each in (self.clients, self.leases))

    def is_elsewhere(self, path: str) -> bool:
        """Whether that path, which this run's files name as their own, holds another run. Then
        this one is a copy of it, and was not just moved."""
        with suppress(OSError):
            return not self.is_at(path) and RunDirectory(path).exists()
        return False

    def is_at(self, path: str) -> bool:
        """Whether that path, if one is known, leads here. Hosts may have their own ways to it."""
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return path in ("", str(self.path)) or retried(self.path.samefile)(path)
        return False

    def _format(self) -> str:
        if _MARKER not in list_names(self.path):
            return "0"  # A record that only a newer version reads is refused where it is met.
        return read_whole(self.marker).decode(errors="replace").strip()

    def check(self) -> RunDirectory:
        """Refuse anything but a run that this version can read."""
        marker = self.marker
        try:
            found = self._format() if self.exists() else None
        except OSError as error:
            raise UsageError(f"Cannot open the run {self}: {error}") from None
        if found is None:
            problem = f"it has no file {_MARKER}" if self.path.exists() else "it does not exist"
            raise UsageError(
                f"{self} is not a run directory: {problem}. "
                "Give the folder that you gave to `submit` or to Dispatcher."
            )
        if not found.isdecimal():
            raise UsageError(
                f"{marker} is damaged: it should hold the format's number. The other files are "
                f"untouched. If this version wrote the run, put {FORMAT} back into it."
            )
        if int(found) > FORMAT:
            raise UsageError(
                f"{marker} says format {found}, newer than this hpcdispatch reads ({FORMAT}). "
                "Nothing was read or changed. Upgrade hpcdispatch to open the run."
            )
        return self

    @retried
    def check_private(self) -> None:
        """Loading a pickle runs code, so refuse a directory into which others could put one."""
        status = self.path.stat()
        if status.st_uid != os.geteuid():
            problem, remedy = "belongs to another user", "make a copy of your own with `cp -r`"
        elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            path = shlex.quote(str(self.path)) if self.remote else self
            problem, remedy = "is writable by other users", f"run `chmod 700 {path}`"
        else:
            return
        raise UsageError(
            f"The run directory {self} {problem}, so no code or result is loaded from it; "
            f"`hpcdispatch status` still works. If you trust what it holds, {remedy}."
        )

    @retried
    def check_usable(self) -> None:
        """Refuse a path that is neither a run of ours nor free to become one."""
        if not str(self.path).isprintable():
            raise UsageError(f"{str(self.path)!r} holds a control character. Choose another name.")
        if not self.path.exists():  # Checked first, since another client may be making it.
            return
        if not self.path.is_dir():
            raise UsageError(f"{self} is a file. Name a new or empty folder for the run.")
        if all(name[0] == "." for name in list_names(self.path)):
            return
        if not self.exists():
            raise UsageError(
                f"{self} holds other files and is not a run directory. "
                "Name a new or empty folder for the run."
            )
        self.check().check_private()

    def create(self) -> RunDirectory:
        """Make the run unless it exists. Several clients may do so at once."""
        try:
            self.check_usable()
            if not self.exists():
                self._make_private()
                write_whole(self.marker, f"{FORMAT}\n".encode())
            for name in {*_FOLDERS}.difference(list_names(self.path)):
                make_folder(self.path / name)
        except OSError as error:
            raise UsageError(
                f"Cannot make the run directory {self}: {error.strerror}. "
                "Choose a place where you can write."
            ) from None
        return self

    @retried
    def _make_private(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # With the setgid bit, its files get a project's group, and count against that quota.
        if (mode := self.path.stat().st_mode) & 0o777 != 0o700:
            self.path.chmod(0o700 | mode & stat.S_ISGID)

    def prepare_for_writing(self) -> None:
        """Mark the run with this format, before adding what older versions would misread. Also
        set space aside for the stop note, which is needed most once the disk is full."""
        if int(self._format()) < FORMAT:
            write_whole(self.marker, f"{FORMAT}\n".encode())
        if self.stop_note.name not in list_names(self.path):
            write_in_place(self.stop_note, b"")

    def job(self, name: str) -> JobFolder:
        return JobFolder(self.jobs / name)

    def task(self, key: Key) -> Path:
        return self.tasks / key.hex()

    def store(self, *parts: Buffer) -> Stored:
        """The bytes themselves or, if they are many, the name of the one file that holds them."""
        size = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        return b"".join(parts) if size <= INLINE_LIMIT else self.store_blob(*parts)

    def store_blob(self, *parts: Buffer) -> Blob:
        self.before_storing()
        blob = Blob(digest_of(*parts))
        checked_at, now = self._checked_blobs.get(blob.name), time.monotonic()
        if checked_at and now - checked_at < _TRUSTED_FOR:
            return blob
        if (not checked_at or is_absent(self.blobs / blob.name)) and not self.keep_blob(blob):
            write_whole(self.blobs / blob.name, *parts)
        self._checked_blobs[blob.name] = now
        return blob

    def keep_blob(self, blob: Blob) -> bool:
        """Whether it is there and whole. If so, `clean` spares it as if it was stored just now."""
        try:
            self._read_blob(blob)
        except BadBlobError:
            return False
        with suppress(OSError):
            os.utime(self.blobs / blob.name)
        return True

    def fetch(self, value: Stored, latency: float = 0) -> Buffer:
        """The inverse of `store`. It waits out `latency` for another host's write to show."""
        if isinstance(value, bytes):
            return value
        deadline = time.monotonic() + latency
        while time.monotonic() < deadline:
            with suppress(BadBlobError):
                return self._read_blob(value)
            time.sleep(0.2)
        return self._read_blob(value)

    def unpickle(self, value: Stored, latency: float = 0) -> Any:
        return pickles.load(self.fetch(value, latency))

    @retried
    def fetch_part(self, blob: Blob, offset: int, length: int, digest: str) -> bytearray:
        """Some bytes of a blob, which have their own digest."""
        with self.file_of(blob).open("rb") as file:
            file.seek(offset)
            file.readinto(data := bytearray(length))
        if digest_of(memoryview(data)) != digest:
            raise BadBlobError(f"The stored value {self.file_of(blob)} is damaged.")
        return data

    def missing_blobs(self, names: set[str]) -> set[str]:
        """Those of them that have no file."""
        unlisted = names.difference(list_names(self.blobs)) if names else names
        return {name for name in unlisted if is_absent(self.blobs / name)}

    def file_of(self, blob: Blob) -> Path:
        return self.path / blob.name if blob.span else self.blobs / blob.name

    @retried
    def _read_blob(self, blob: Blob) -> Buffer:
        path = self.file_of(blob)
        offset, length, checksum = blob.span or (0, -1, None)
        try:
            with path.open("rb", buffering=0) as file:
                if not blob.span and file.seek(0, os.SEEK_END) > _MAPPED_FROM:
                    data: Buffer = _mapped(file)
                else:
                    file.seek(offset)
                    data = file.read(length)
        except FileNotFoundError:
            raise BadBlobError(f"The stored value {path} is missing.") from None
        if zlib.crc32(data) != checksum if blob.span else digest_of(data) != blob.name:
            raise BadBlobError(f"The stored value {path} is damaged.")
        return data


class BadBlobError(DispatchError):
    """A value's file is missing or damaged, or another host's write has not shown yet."""


def _mapped(file: FileIO) -> memoryview:
    """The file in memory. It is read now, since a failure later on would be a SIGBUS."""
    mapped = mmap(file.fileno(), 0, access=ACCESS_READ)
    try:
        mapped.madvise(_READ_NOW)
    except OSError as error:
        if error.errno == errno.EFAULT:
            raise OSError(errno.EIO, os.strerror(errno.EIO), file.name) from None
    return memoryview(mapped)


def digest_of(*parts: Buffer) -> str:
    total = xxh3_128()
    for part in parts:
        total.update(part)
    return total.hexdigest()


@dataclass(frozen=True)
class NumberedFolders:
    """Folders 1, 2, 3... Making one is the only way in which processes agree on anything."""

    path: Path

    def __getitem__(self, number: int) -> Path:
        return self.path / f"{number:06}"

    def numbers(self) -> list[int]:
        return sorted(int(name) for name in list_names(self.path) if name.isdecimal())

    def last(self) -> int:
        return max(self.numbers(), default=0)

    @retried
    def claim(self, number: int) -> bool:
        """Make the folder with its journal in it, so that a journal that is missing was lost."""
        draft = Path(tempfile.mkdtemp(prefix=".", dir=self.path))
        try:
            (draft / "journal").touch(0o600)
            draft.rename(self[number])  # Refused if that folder holds anything.
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        return True

    def claim_next(self) -> int:
        number = self.last() + 1
        while not self.claim(number):
            number += 1
        return number


@dataclass(frozen=True)
class JobFolder:
    """The files of one job. Its script makes `log`, `script.sh`, and markers of hosts and exits."""

    path: Path

    @property
    def log(self) -> Path:
        return self.path / "log"

    @property
    def script(self) -> Path:
        return self.path / "script.sh"

    @property
    def cancelled(self) -> Path:
        return self.path / "cancelled"

    def journal(self, node: str) -> Path:
        return self.path / f"{node}.journal"

    def events(self, node: str) -> Path:
        return self.path / f"{node}.events.jsonl"

    def live(self, node: str, kind: str) -> Path:
        """See `journal.live`."""
        return self.path / f"{node}.{kind}"

    def mark_cancelled(self) -> None:
        """Make the job leave at once, should it start in spite of being cancelled."""
        with suppress(OSError):  # The cancel itself must go ahead, even on a full disk.
            make_folder(self.path)
            retried(self.cancelled.touch)()

    def listing(self) -> JobFiles:
        names = [name.partition(".") for name in list_names(self.path)]
        return JobFiles(
            nodes=frozenset(stem for stem, _, kind in names if kind == "journal"),
            exit_status=next((int(kind) for stem, _, kind in names if stem == "exit"), None),
            exited_nodes=frozenset(stem for stem, _, kind in names if kind == "exited"),
            is_cancelled=any(stem == self.cancelled.name for stem, _, _ in names),
            hosts={stem: kind[3:] for stem, _, kind in names if kind.startswith("on.")},
            is_warned=any(stem == "warned" for stem, _, _ in names),
        )
