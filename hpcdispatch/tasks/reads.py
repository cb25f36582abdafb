"""What a task has read, and how each such thing looks now. Slots and clients share this view."""

import ast
import functools
import glob
import os
import re
import shutil
import site
import stat
import sys
import time
from contextlib import suppress
from enum import Enum
from pathlib import Path

import msgspec
from xxhash import xxh3_128, xxh3_128_digest

from hpcdispatch.file_io import fresh_stat
from hpcdispatch.retries import retried
from hpcdispatch.tasks.code.bytecode import normal_form
from hpcdispatch.tasks.code.packages import package_of
from hpcdispatch.tasks.keys import Encoder

#: The value of a file or variable that is not there, and of a program of the system's.
ABSENT, SYSTEM = b"", b"system"
#: A slot reads a larger file only if it has the time, since the task may need little of it.
ALWAYS_HASHED = 32 * 2**20
MAX_SCRIPT_BYTES = 2**20
#: A larger folder is not looked through, to spare the file system.
MAX_IN_TREE = 20_000
#: A younger file may change within one tick of its clock, which may be another host's.
_CACHED_AFTER = 2 * 10**9

_SYSTEM = re.compile(
    r"/(proc|sys|etc|boot|dev(?!/shm)|run(?!/media)|var/(run|cache|log|spool)"
    r"|(usr/(local/)?)?(s?bin|lib(32|64|exec)?)|usr/(local/)?(share|include))(/|$)"
)
_NOT_DATA = re.compile(
    r"/(site-packages|dist-packages|__pycache__|\.cache|\.git|\.ipynb_checkpoints|\.nv|\.triton"
    r"|[^/]*\.(egg|dist)-info|\.ssh|\.aws|\.azure|\.kube|\.gnupg|\.globus|gcloud)(/|$)"
    r"|/(\.?netrc|\.pgpass|\.cdsapirc|x509up_[^/]*|krb5cc_[^/]*|[^/]*\.pem)$"
    r"|[/._-](credentials|secrets?|password|api[_-]?key)(\.(txt|json|toml|ya?ml|ini))?$"
    r"|[/._-]token(\.txt)?$|(/|(api|access|auth|refresh)[_-])token\.(json|toml|ya?ml|ini)$"
)
#: Editors and NFS leave such files about.
_HIDDEN = re.compile(r"/\.[^/]*$|~$")

#: pip starts a Python script with `sh` if Python's path is too long for the first line.
SHELL_SHEBANG = re.compile(r"#!.*[/ ](ba|z|k|da|t?c)?sh(?![^ \n])(?!\n'''exec)")
_QUOTED = rb"""(?s)('[^']*'|"(?:[^"\\]|\\.)*"|\\.)|"""
_COMMENT_LINE = rb"\n[ \t]*(?:#[^\n]*)?(?=\n|\Z)"
#: A `#` with a quote after it may be within nested quotes.
_COMMENT = _COMMENT_LINE + rb"""|[ \t]+#[^'"\n]*(?=\n|\Z)"""


class Kind(str, Enum):
    FILE = "file"
    #: A script that was run, in which comments do not count.
    CODE = "code"
    #: A name that was looked up on PATH.
    PROGRAM = "program"
    #: The file of a Python module that a command looked up on PYTHONPATH.
    MODULE = "module"
    FOLDER = "folder"
    #: A folder of many files, which count by their names, sizes and times.
    TREE = "tree"
    #: A pattern of `glob`.
    MATCHES = "matches"
    VARIABLE = "variable"


SEARCHED = {Kind.PROGRAM: "PATH", Kind.MODULE: "PYTHONPATH"}
#: A file's size, and its times of modification and change. While those stand, so does it.
FileStat = tuple[int, int, int]


class Read(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One file, folder, program or variable, as a task saw it."""

    kind: Kind
    #: A path within the directory of the submission is relative to it.
    name: bytes
    #: A digest or, for a folder or a pattern, the names. None for what was too large.
    value: bytes | None
    status: FileStat | None = None


class Reads(msgspec.Struct, array_like=True):
    """What one task read and wrote. Part of the run format."""

    seen: list[Read] = []
    #: Files that it wrote and also read or named, or wrote where it had listed.
    written: list[bytes] = []


encode_reads = msgspec.msgpack.Encoder().encode
decode_reads = msgspec.msgpack.Decoder(Reads).decode


def is_data(path: str) -> bool:
    """Whether it is data, and not a credential or a file of the system, a package or a cache."""
    if installed := re.match(r"(.*-packages/)(\w+)/(?!.*__pycache__)", path):
        package = package_of(installed[2], f"{installed[0]}__init__.py")
        return bool(package and package.is_local)
    return not (
        _SYSTEM.match(path) or _NOT_DATA.search(path) or path.startswith(_package_folders())
    )


@functools.cache
def _package_folders() -> tuple[str, ...]:
    prefixes = {sys.prefix, sys.base_prefix, site.getuserbase()}
    folders = [f"{each}/{sub}/" for each in prefixes for sub in ("lib", "etc", "ssl", "share")]
    caches = (value for name, value in os.environ.items() if re.search("CACHE_(DIR|HOME)$", name))
    ours = Path(__file__).parent.parent
    return *folders, f"{ours}/", *(f"{each}/" for each in caches if each.startswith("/"))


def variable_value(value: str | None) -> bytes:
    return ABSENT if value is None else xxh3_128_digest(os.fsencode(value))


_stat, _fresh_stat = retried(os.stat, for_task=True), retried(fresh_stat, for_task=True)


def status_of(path: str, *, is_fresh: bool = False) -> FileStat | None:
    """A file's size and times, or None for anything but an ordinary file."""
    try:
        status = _fresh_stat(path) if is_fresh else _stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns) if is_file else None


def is_settled(status: FileStat) -> bool:
    """Whether another write would get another time. Some file systems count whole seconds."""
    changed_at = status[2]
    return time.time_ns() - changed_at > (2e7 if changed_at % 10**9 else 2e9)


def content(kind: Kind, path: str, status: FileStat) -> bytes:
    """A digest of a file. It is read again only if its status differs."""
    is_code = kind is not Kind.FILE and status[0] <= MAX_SCRIPT_BYTES
    read = _content if time.time_ns() - status[2] > _CACHED_AFTER else _content.__wrapped__
    return retried(read, for_task=True)(path, is_code, status)


@functools.lru_cache(maxsize=100_000)
def _content(path: str, is_code: bool, status: object) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if is_code:
            return code_digest(path, file.read())
        total = xxh3_128()
        while block := file.read(2**18):
            total.update(block)
        return total.digest()


def code_digest(path: str, text: bytes) -> bytes:
    first_line = text.partition(b"\n")[0]
    shebang = first_line if first_line.startswith(b"#!") else b""
    if path.endswith(".py") or b"python" in shebang:
        with suppress(SyntaxError, ValueError, RecursionError):
            code = compile(ast.parse(text), "", "exec", dont_inherit=True)
            text = shebang + Encoder().encode(normal_form(code))
    elif (shebang or path.endswith((".sh", ".bash", ".R"))) and b"<<" not in text:
        is_shell = SHELL_SHEBANG.match(os.fsdecode(shebang)) or not shebang
        comment = _COMMENT if is_shell else _COMMENT_LINE
        text = shebang + re.sub(_QUOTED + comment, rb"\1", b"\n" + text)
    return xxh3_128_digest(text)


def find(kind: Kind, name: str, search_path: str | None) -> str | None:
    """The file of a program or a module, or "" if it is the system's."""
    if kind is Kind.MODULE:
        files = (f"{folder}/{name}" for folder in (search_path or "").split(":") if folder)
        return next(map(os.path.realpath, filter(status_of, files)), None)
    if not (found := shutil.which(name, path=search_path)):
        return None
    return "" if _SYSTEM.match(real := os.path.realpath(found)) else real


def names_in(kind: Kind, path: str, run: str) -> set[str]:
    """The data in a folder, or that matches a pattern, except the run directory."""
    if kind is Kind.MATCHES:
        found = glob.glob(path, recursive=True)
    else:
        try:
            found = [f"{path}/{name}" for name in retried(os.listdir, for_task=True)(path)]
        except OSError:
            found = []
    paths = (os.path.normpath(each) for each in found if not _HIDDEN.search(each))
    return {each for each in paths if is_data(each) and not f"{each}/".startswith(f"{run}/")}


def files_under(folder: str, limit: int) -> list[str] | None:
    """The files under a folder, or None if there are too many, without listing them all."""
    files: list[str] = []
    folders = [folder]
    for parent in folders:
        with suppress(OSError), os.scandir(parent) as entries:
            for entry in entries:
                (folders if entry.is_dir(follow_symlinks=False) else files).append(entry.path)
                if max(len(files), len(folders)) > limit:
                    return None
    return sorted(files)


def tree_digest(folder: str) -> bytes | None:
    """Of the names, sizes and times of the data under a folder. None if there is too much."""
    if (files := files_under(folder, MAX_IN_TREE)) is None:
        return None
    total = xxh3_128()
    for file in files:
        name = file.removeprefix(folder)
        if not _HIDDEN.search(name) and is_data(file) and (status := status_of(file)):
            total.update(b"%b\0%d %d\0" % (os.fsencode(name), *status[:2]))
    return total.digest()


def relative(path: str, directory: str) -> bytes:
    return os.fsencode("." if path == directory else path.removeprefix(f"{directory}/"))
