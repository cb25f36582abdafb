"""Settings that belong to a whole process: a task gets its submitter's, and leaves none behind."""

from __future__ import annotations

import importlib
import logging
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from hpcdispatch.files import Buffer


class Setting(NamedTuple):
    module: str
    #: Both take that module first.
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    #: For one that changes results, and so counts as part of the code: its usual value.
    default: object = None


def _put_decimal(decimal: Any, value: tuple[int, str]) -> None:
    decimal.getcontext().prec, decimal.getcontext().rounding = value


def _put_filters(_: object, filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters[:] = filters  # type: ignore[index]


def _put_locale(locale: Any, name: str) -> None:
    with suppress(locale.Error):  # A node may lack it, as it may the one in LANG.
        locale.setlocale(locale.LC_NUMERIC, name)
        locale.setlocale(locale.LC_TIME, name)


SETTINGS = {
    "the recursion limit": Setting(
        "sys", lambda m: m.getrecursionlimit(), lambda m, v: m.setrecursionlimit(v)
    ),
    "the warning filters": Setting("warnings", lambda m: m.filters[:], _put_filters),
    "the locale": Setting("_locale", lambda m: m.setlocale(m.LC_NUMERIC), _put_locale),
    "decimal's precision": Setting(
        "decimal",
        lambda m: ((context := m.getcontext()).prec, context.rounding),
        _put_decimal,
        (28, "ROUND_HALF_EVEN"),
    ),
    "NumPy's error handling": Setting("numpy", lambda m: m.geterr(), lambda m, v: m.seterr(**v)),
    "mpmath's precision": Setting(
        "mpmath", lambda m: m.mp.prec, lambda m, v: setattr(m.mp, "prec", v), 53
    ),
    "PyTorch's default dtype": Setting(
        "torch",
        lambda m: str(m.get_default_dtype()).removeprefix("torch."),
        lambda m, v: m.set_default_dtype(getattr(m, v)),
        "float32",
    ),
    "JAX's 64-bit mode": Setting(
        "jax",
        lambda m: m.config.jax_enable_x64,
        lambda m, v: m.config.update("jax_enable_x64", v),
        False,
    ),
}
_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}


def loaded_settings() -> Iterator[tuple[str, Setting, Any]]:
    """Those whose module is imported, each with its name and that module."""
    for name, setting in SETTINGS.items():
        module = sys.modules.get(setting.module)
        if module and not getattr(module.__spec__, "_initializing", False):
            yield name, setting, module


def current_settings() -> dict[str, Any]:
    return {name: setting.get(module) for name, setting, module in loaded_settings()}


def is_unusual(name: str, value: object) -> bool:
    """Whether it is one that changes results, and is not at its default."""
    return SETTINGS[name].default not in (None, value)


def dump_settings() -> bytes:
    settings = current_settings()
    # Another category would take a package's import to load, and that import adds its own.
    settings["the warning filters"] = [
        each for each in warnings.filters if each[2].__module__ == "builtins"
    ]
    return pickle.dumps((settings, _logging_setup()))


def apply_settings(dumped: Buffer) -> None:
    settings, logging_setup = pickle.loads(dumped)
    of_packages = [each for each in warnings.filters if each[2].__module__ != "builtins"]
    settings["the warning filters"] += of_packages
    for name, value in settings.items():
        setting = SETTINGS[name]
        is_default = value in (setting.default, _NUMPY_ERRORS)
        if setting.module in sys.modules or not is_default:
            setting.put(importlib.import_module(setting.module), value)
    time.tzset()
    _apply_logging(*logging_setup)


class SubmitterHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Stands in for the submitter's handlers, and writes to the job's log."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)

    @property
    def stream(self) -> Any:
        return sys.stderr


def _logging_setup() -> tuple[dict[str, int], int, str | None]:
    """Loggers' levels, what is disabled, and the format of the messages if any are handled."""
    named = dict(logging.root.manager.loggerDict)
    loggers = {"": logging.root} | {k: v for k, v in named.items() if isinstance(v, logging.Logger)}
    levels = {name: logger.level for name, logger in loggers.items() if logger.level or not name}
    handlers = (each for logger in loggers.values() for each in logger.handlers)
    if not (handler := next((h for h in handlers if type(h) is not logging.NullHandler), None)):
        return levels, logging.root.manager.disable, None
    formatter = handler.formatter
    is_plain = (
        type(formatter) is logging.Formatter and type(formatter._style) is logging.PercentStyle
    )
    format_ = (
        formatter._fmt if formatter and is_plain and handler in logging.root.handlers else None
    )
    return levels, logging.root.manager.disable, format_ or logging.BASIC_FORMAT


def _apply_logging(levels: dict[str, int], disabled: int, format_: str | None) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    logging.disable(disabled)
    remove_submitter_handler()
    if format_ and not logging.root.handlers:
        handler = SubmitterHandler()
        handler.setFormatter(logging.Formatter(format_))
        logging.root.addHandler(handler)


def remove_submitter_handler() -> None:
    for handler in logging.root.handlers[:]:
        if isinstance(handler, SubmitterHandler):
            logging.root.removeHandler(handler)
