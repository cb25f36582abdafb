"""Setting a slot up so that a function behaves as it would in the process that submitted it."""

from __future__ import annotations

import functools
import itertools
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import msgspec
from msgspec.structs import replace

from hpcdispatch.errors import DispatchError
from hpcdispatch.files import Buffer
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Code, Stored
from hpcdispatch.tasks.code.fingerprint import python_version
from hpcdispatch.tasks.code.modules import SavedModules, adopt_import_path, import_saved, is_own
from hpcdispatch.tasks.keys import bound_values, digest


def import_as_submitted(
    code: Code, fetch: Callable[[Stored], Buffer], directory: RunDirectory
) -> SavedModules:
    """Once for each slot: modules cannot be unloaded, so other ones need another slot."""
    if code.python != python_version():
        raise DispatchError(
            f"The tasks were submitted from Python {code.python}, but this job runs Python "
            f"{python_version()} ({sys.executable}). Point `python` or `setup` at a Python "
            f"{code.python}."
        )
    os.chdir(code.directory)
    adopt_import_path(code.path)
    if code.uploads:
        folder = directory.uploads / code.uploads
        archives = [
            path for path in sorted(folder.iterdir()) if path.suffix in (".zip", ".egg", ".whl")
        ]
        sys.path[:0] = map(str, [folder, *archives])
        os.environ["HPCDISPATCH_UPLOADS"] = str(folder)
    saved = SavedModules(fetch(code.modules))
    # Compiled code has the values of globals built in, so each client's state has its own.
    compiled = digest(msgspec.msgpack.encode([code.modules, code.module_state, code.environment]))
    import_saved(saved, directory.cache / compiled.hex())
    return saved


def initialize(code: Code, fetch: Callable[[Stored], Buffer]) -> dict[str, Any]:
    """Run the initializer. Returns the script's globals that it has, for the tasks to share."""
    if not code.initializer:
        return {}
    initializer = load_function(replace(code, function=code.initializer), fetch, {})
    initializer()
    return next(script_globals(initializer), {})


def script_globals(function: object) -> Iterator[dict[str, Any]]:
    functions = _functions_within(function)
    return (f.__globals__ for f in functions if f.__globals__.get("__name__") == "__main__")


def load_function(
    code: Code, fetch: Callable[[Stored], Buffer], initialized: dict[str, Any]
) -> Callable[..., Any]:
    os.chdir(code.directory)
    script = sys.modules["__main__"] = ModuleType("__main__")
    function: Callable[..., Any] = pickle.loads(fetch(code.function))
    inner = _functions_within(function)
    for namespace in script_globals(function):
        namespace.update(initialized)
    # A script's functions arrive by value, but multiprocessing looks them up by name.
    for each in inner:
        if each.__globals__.get("__name__") == "__main__":
            vars(script).update({each.__name__: each, **each.__globals__})
    reseed_for(function)
    return function


def reseed_for(function: Callable[..., Any]) -> None:
    inner = _functions_within(function)
    namespaces = [each.__globals__ for each in inner if is_own(each.__globals__.get("__name__"))]
    namespaces += [vars(module) for name, module in list(sys.modules.items()) if is_own(name)]
    held = [function, *(value for namespace in namespaces for value in namespace.values())]
    held += (value for each in inner for value in _held_by(each))
    _reseed([*held, *(member for value in held for member in _members(value))])


def _functions_within(function: object) -> list[FunctionType]:
    """The function, those that it wraps or closes over, or the methods of a callable object."""
    found, todo = [], [function]
    while todo:
        value = todo.pop()
        if isinstance(value, FunctionType):
            if value not in found:
                found.append(value)
                todo += filter(callable, _held_by(value))
        elif wrapped := getattr(value, "func", None) or getattr(value, "__func__", None):
            todo.append(wrapped)
        else:
            todo += (m for m in vars(type(value)).values() if isinstance(m, FunctionType))
    return found


def _held_by(function: FunctionType) -> list[Any]:
    """Its attributes travel with it too, though they are no part of a key."""
    attributes = (value for name, value in vars(function).items() if not name.startswith("__"))
    return [*bound_values(function), *attributes]


def _members(value: Any) -> Iterable[object]:
    if isinstance(value, functools.partial):
        return [*value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        return itertools.islice(value.values() if isinstance(value, dict) else value, 1000)
    owner = value.__self__ if isinstance(value, MethodType) else value
    return getattr(owner, "__dict__", {}).values() if is_own(type(owner).__module__) else ()


def _reseed(values: Iterable[object]) -> None:
    """Each slot has a copy of the generators that the code holds, and must not repeat others."""
    numpy_random = sys.modules.get("numpy.random")
    for value in values:
        # `from random import random` gives a method of a generator.
        owner = getattr(value, "__self__", value) if callable(value) else value
        if isinstance(owner, random.Random) or (
            numpy_random and isinstance(owner, numpy_random.RandomState)
        ):
            owner.seed()
        elif numpy_random and isinstance(owner, numpy_random.Generator):
            owner.bit_generator.state = type(owner.bit_generator)().state
    random.seed()
    if numpy_random:
        numpy_random.seed()
