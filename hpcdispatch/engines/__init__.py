"""Engines carry calls from a manager to its runners. Only this package imports Dask or Ray."""

from __future__ import annotations

import re
from importlib import import_module
from importlib.util import find_spec
from typing import cast

from hpcdispatch.engines.base import Engine
from hpcdispatch.errors import UsageError

#: A site's module may bring an older one, which ignores our token or our private folder.
_OLDEST_RAY = (2, 55)


def load_engine(backend: str, *, for_cluster: bool) -> Engine:
    """Import an engine, which takes a second or more."""
    return cast(Engine, import_module(f"hpcdispatch.engines.{backend}{'_cluster' * for_cluster}"))


def check_installed(backend: str) -> None:
    if backend != "ray":
        return
    from importlib.metadata import version

    found = version("ray") if find_spec("ray") else "none"
    if tuple(map(int, re.findall(r"\d+", found))) < _OLDEST_RAY:
        raise UsageError(
            f"The backend 'ray' needs Ray {'.'.join(map(str, _OLDEST_RAY))} or later, and {found} "
            "is installed. Run: pip install 'hpcdispatch[ray]'"
        )


def check_dashboard(backend: str) -> None:
    module, package = ("aiohttp_cors", "'ray[default]'") if backend == "ray" else ("bokeh",) * 2
    if find_spec(module) is None:
        raise UsageError(f"The dashboard needs more than is installed. Run: pip install {package}")
