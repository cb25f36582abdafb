"""Finding the function that `file.py:function` or `module:function` names."""

import functools
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from hpcdispatch.errors import UsageError, suggest
from hpcdispatch.options import user_path


def load_target(target: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    if not (source or target.endswith(".py")) and user_path(target).is_file():
        raise UsageError(f"{target} is a script. Write --batch-script {target}, or -- ./{target}.")
    if not (source and name):
        raise UsageError(
            f"{target!r} names no function. Write it like work.py:simulate, or put -- before a "
            f"program."
        )
    module = _load_module(source)
    try:
        function = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = (k for k, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__)
        raise UsageError(f"{source} has no function {name!r}. {suggest(name, own)}") from None
    if not callable(function):
        raise UsageError(f"{target} is a {type(function).__name__}. Name a function.")
    return function


def _load_module(source: str) -> ModuleType:
    is_file = source.endswith(".py") or "/" in source
    if is_file and not user_path(source).is_file():
        raise UsageError(f"There is no file {source} in {Path.cwd()}. Check the path.")
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for data.
            if is_file:
                return _load_file(user_path(source).absolute())
            sys.path.insert(0, str(Path.cwd()))
            return importlib.import_module(source)
    except SystemExit:
        raise UsageError(
            f"{source} exits when it is imported. Put what it does as a script under "
            '`if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        raise UsageError(f"{source} cannot be imported{_place(error)}: {_words(error)}") from None


def _load_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    name = path.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (spec and spec.loader):
        raise ImportError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Not through a cached .pyc, which an edit within the same second would leave in force.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _place(error: Exception) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""


def _words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}. Fix that and try again; nothing was submitted."
