"""Engines carry calls from a manager to its runners. Only this package imports Dask or Ray."""

import re
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, cast

from hpcdispatch.engines.base import Engine
from hpcdispatch.engines.dask.defaults import use_defaults
from hpcdispatch.errors import UsageError

#: A site's module may bring an older one, which ignores our token or our private folder.
_OLDEST_RAY = (2, 55)


def load(backend: str, role: Literal["relay", "cluster", "existing_cluster"]) -> Any:
    """Import an engine, which takes a second or more: to carry a Dispatcher's exchanges, to be a
    `Cluster`, or to reach the workers of someone else's."""
    return import_module(f"{__name__}.{backend}.{role}")


def load_engine(backend: str, *, for_cluster: bool) -> Engine:
    if backend == "dask" and not for_cluster:
        use_defaults()
    return cast(Engine, load(backend, "cluster" if for_cluster else "relay"))


def check_installed(backend: str) -> None:
    if backend != "ray":
        return
    from importlib.metadata import PackageNotFoundError, version

    found = "none"
    with suppress(PackageNotFoundError):  # A folder of the user's may be named ray.
        found = version("ray") if find_spec("ray") else found
    if tuple(map(int, re.findall(r"\d+", found))) < _OLDEST_RAY:
        raise UsageError(
            f"The backend 'ray' needs Ray {'.'.join(map(str, _OLDEST_RAY))} or later, and {found} "
            "is installed. Run: pip install 'hpcdispatch[ray]'"
        )


def check_dashboard(backend: str) -> None:
    module, package = ("aiohttp_cors", "'ray[default]'") if backend == "ray" else ("bokeh",) * 2
    if find_spec(module) is None:
        raise UsageError(f"The dashboard needs more than is installed. Run: pip install {package}")
