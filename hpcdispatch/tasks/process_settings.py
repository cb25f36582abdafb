"""Settings that belong to a whole process: a task gets its submitter's, and leaves none behind."""

import importlib
import logging
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from hpcdispatch.file_io import Buffer
from hpcdispatch.tasks import values


class Setting(NamedTuple):
    """How to read and set one setting of a process."""

    module: str
    #: Both take that module first.
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    #: Its value after the module's import. None for a module that every slot has.
    default: Callable[[Any], object] | None = None
    #: Whether it changes results, and so counts as part of the code.
    is_compared: bool = False


def _put_decimal(decimal: Any, value: tuple[int, str]) -> None:
    decimal.getcontext().prec, decimal.getcontext().rounding = value


def _put_filters(_: object, filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters[:] = filters  # type: ignore[index]


def _put_locale(locale: Any, name: str) -> None:
    with suppress(locale.Error):  # A node may lack it, as it may the one in LANG.
        locale.setlocale(locale.LC_NUMERIC, name)
        locale.setlocale(locale.LC_TIME, name)


def _pandas_options(*groups: str, is_compared: bool = False) -> Setting:
    def get(pandas: Any) -> dict[str, Any]:
        return {group: {**pandas._config.config._global_config.get(group, {})} for group in groups}

    def put(pandas: Any, options: dict[str, Any]) -> None:
        for group, current in get(pandas).items():
            for name, value in current.items():
                if not isinstance(value, dict) and options[group].get(name, value) != value:
                    pandas.set_option(f"{group}.{name}", options[group][name])

    def default(pandas: Any) -> object:
        known, options = pandas._config.config._registered_options, get(pandas)
        for group, each in options.items():
            each |= {n: known[key].defval for n in each if (key := f"{group}.{n}") in known}
        return options

    return Setting("pandas", get, put, default, is_compared)


def _style(parameters: Any) -> dict[str, Any]:
    """Matplotlib's settings, except those for a screen."""
    style: dict[str, Any] = dict(dict.items(parameters))
    for name in "backend", "backend_fallback", "interactive":
        del style[name]
    return style


_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_NUMPY_PRINTING = {"precision": 8, "threshold": 1000, "linewidth": 75, "suppress": False}
_XARRAY_OPTIONS = {"arithmetic_join": "inner", "keep_attrs": "default"}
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
        lambda _: (28, "ROUND_HALF_EVEN"),
        is_compared=True,
    ),
    "NumPy's error handling": Setting(
        "numpy", lambda m: m.geterr(), lambda m, v: m.seterr(**v), lambda _: _NUMPY_ERRORS
    ),
    "NumPy's print options": Setting(
        "numpy",
        lambda m: _only(m.get_printoptions(), _NUMPY_PRINTING),
        lambda m, v: m.set_printoptions(**v),
        lambda _: _NUMPY_PRINTING,
    ),
    "pandas' display options": _pandas_options("display"),
    "pandas' options": _pandas_options("mode", "future", is_compared=True),
    "xarray's options": Setting(
        "xarray",
        lambda m: _only(m.core.options.OPTIONS, _XARRAY_OPTIONS),
        lambda m, v: m.set_options(**v),
        lambda _: _XARRAY_OPTIONS,
        is_compared=True,
    ),
    "scikit-learn's configuration": Setting(
        "sklearn",
        lambda m: m.get_config(),
        lambda m, v: m.set_config(**v),
        lambda m: m._config._global_config,
        is_compared=True,
    ),
    "Matplotlib's rcParams": Setting(
        "matplotlib",
        lambda m: _style(m.rcParams),
        lambda m, v: dict.update(m.rcParams, v),
        lambda m: _style(m.rcParamsOrig),
        is_compared=True,
    ),
    "mpmath's precision": Setting(
        "mpmath",
        lambda m: m.mp.prec,
        lambda m, v: setattr(m.mp, "prec", v),
        lambda _: 53,
        is_compared=True,
    ),
    "PyTorch's default dtype": Setting(
        "torch",
        lambda m: str(m.get_default_dtype()).removeprefix("torch."),
        lambda m, v: m.set_default_dtype(getattr(m, v)),
        lambda _: "float32",
        is_compared=True,
    ),
    "JAX's 64-bit mode": Setting(
        "jax",
        lambda m: m.config.jax_enable_x64,
        lambda m, v: m.config.update("jax_enable_x64", v),
        lambda _: False,
        is_compared=True,
    ),
}


def _only(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options[name] for name in names}


def loaded_settings() -> Iterator[tuple[str, Setting, Any]]:
    """The settings whose module is imported, each with its name and that module."""
    for name, setting in SETTINGS.items():
        module = sys.modules.get(setting.module)
        if module and not getattr(module.__spec__, "_initializing", False):
            yield name, setting, module


def current_settings() -> dict[str, Any]:
    return {name: setting.get(module) for name, setting, module in loaded_settings()}


def adopt_settings(settings: Mapping[str, Any]) -> None:
    """Give this thread the `current_settings` of another."""
    for name, setting, module in loaded_settings():
        if name in settings and setting.get(module) != settings[name]:
            setting.put(module, settings[name])


def _is_default(name: str, value: object) -> bool:
    setting = SETTINGS[name]
    return bool(setting.default and value == setting.default(sys.modules[setting.module]))


def compared_settings(packages: Container[str]) -> dict[str, Any]:
    """The settings of these packages that change results, and are not at their defaults."""
    return {
        name: value
        for name, value in current_settings().items()
        if SETTINGS[name].is_compared and SETTINGS[name].module in packages
        if not _is_default(name, value)
    }


def dump_settings() -> bytes:
    settings = current_settings()
    # Another category would take a package's import to load, and that import adds its own.
    settings["the warning filters"] = [
        each for each in warnings.filters if each[2].__module__ == "builtins"
    ]
    changed = {name: value for name, value in settings.items() if not _is_default(name, value)}
    return values.dumps((changed, sorted(settings.keys() - changed.keys()), _logging_setup()))


def apply_settings(dumped: Buffer) -> None:
    changed, at_default, logging_setup = pickle.loads(dumped)
    of_packages = [each for each in warnings.filters if each[2].__module__ != "builtins"]
    changed["the warning filters"] += of_packages
    for name, value in changed.items():
        SETTINGS[name].put(importlib.import_module(SETTINGS[name].module), value)
    for name, setting, module in loaded_settings():
        if name in at_default and setting.default:
            setting.put(module, setting.default(module))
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
