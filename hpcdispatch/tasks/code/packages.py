"""Installed packages: their versions, and which of them are the user's own code."""

import functools
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlparse

from xxhash import xxh3_64_hexdigest

#: A larger package that was built from a folder is somebody else's, such as PyTorch.
_MAX_OWN_FILES = 1000


class Package(NamedTuple):
    name: str
    version: str
    #: Whether it was installed from a folder that is still there, as by `pip install .`.
    is_local: bool = False


@functools.cache
def package_of(module: str, file: str) -> Package | None:
    """The package of a module's file. None for Python's own, and for hpcdispatch."""
    top = module.partition(".")[0]
    path = Path(file)
    depth = module.count(".") + (path.stem == "__init__")
    if top in sys.stdlib_module_names or top == "hpcdispatch" or depth >= len(path.parents):
        return None
    site = path.parents[depth]
    if package := _find(site, top):
        return package
    version = getattr(sys.modules.get(top), "__dict__", {}).get("__version__")
    return Package(top, version) if isinstance(version, str) else None


def forget_packages() -> None:
    package_of.cache_clear()
    _find.cache_clear()


@functools.cache
def _find(site: Path, top: str) -> Package | None:
    """The package with this top-level name. `importlib.metadata` would read all packages' files."""
    infos = sorted(site.glob("*.*-info"), key=lambda info: _name_of(info) != top.lower())
    listed = re.compile(rf"^{re.escape(top)}[/.]", re.MULTILINE)
    for info in infos:
        record = _read(info / "RECORD")
        if _name_of(info) == top.lower() or listed.search(record):
            return _describe(info, record)
    return None


def _describe(info: Path, record: str) -> Package:
    version = "".join(info.stem.split("-")[1:2])
    origin = _read(info / "direct_url.json")
    if not origin or _read(info / "INSTALLER").strip() == "conda":
        return Package(_name_of(info), version)
    with suppress(ValueError, KeyError):
        url = urlparse(json.loads(origin)["url"])
        is_folder = url.scheme == "file" and Path(unquote(url.path)).is_dir()
        if is_folder and record.count("\n") <= 2 * _MAX_OWN_FILES:
            return Package(_name_of(info), version, is_local=True)
    # Built from a repository or an archive, its code can change while its version stays.
    code = sorted(re.findall(r"^[^,]*\.(?:py|so),[^,]*", record, re.MULTILINE))
    return Package(_name_of(info), f"{version}+{xxh3_64_hexdigest(''.join(code).encode())[:8]}")


def _name_of(info: Path) -> str:
    return info.stem.partition("-")[0].lower()


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
