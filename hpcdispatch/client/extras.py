"""Packages that only an extra installs."""

from importlib import import_module
from typing import Any

from hpcdispatch.errors import UsageError


def import_extra(module: str, purpose: str, extra: str = "pandas") -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UsageError(
            f"{purpose} needs {module.partition('.')[0]}, which is not installed. "
            f"Run: pip install 'hpcdispatch[{extra}]'"
        ) from None
