"""Engines carry calls from a manager to its runners. Only this package imports Dask or Ray."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import cast

from hpcdispatch.engines.base import Engine
from hpcdispatch.errors import UsageError


def load_engine(backend: str, *, for_cluster: bool) -> Engine:
    """Import an engine, which takes a second or more."""
    return cast(Engine, import_module(f"hpcdispatch.engines.{backend}{'_cluster' * for_cluster}"))


def check_installed(backend: str) -> None:
    if backend == "ray" and find_spec("ray") is None:
        raise UsageError(
            "The backend 'ray' needs Ray, which is not installed. "
            "Run: pip install 'hpcdispatch[ray]'"
        )


def check_dashboard(backend: str) -> None:
    module, package = ("aiohttp_cors", "'ray[default]'") if backend == "ray" else ("bokeh",) * 2
    if find_spec(module) is None:
        raise UsageError(f"The dashboard needs more than is installed. Run: pip install {package}")
