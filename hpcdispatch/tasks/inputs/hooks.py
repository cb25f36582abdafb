"""Hearing of calls to a few of Python's functions.

An audit hook would hear of more, but it slows every call of `id`, and so `copy.deepcopy` by half.
"""

import functools
import os
import sys
from collections.abc import Callable, Container, Mapping
from importlib.machinery import ExtensionFileLoader
from types import MethodType, ModuleType
from typing import Any

Listener = Callable[..., object]
#: What a listener may raise on bad arguments. The original then says what is wrong.
_BAD_CALL = TypeError, ValueError, OSError


class _Hooked:
    """A function with a listener. It is an object so that, like a built-in, it does not bind."""

    def __init__(self, original: Callable[..., Any], listener: Listener) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._listener = original, listener

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:  # noqa: SIM105  `suppress` would take longer than the rest.
            self._listener(*args, **kwargs)
        except _BAD_CALL:
            pass
        return self._original(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and hasattr(type(self._original), "__get__")
        return MethodType(self, instance) if is_method else self

    def __reduce__(self) -> str:
        return self._original.__qualname__

    def __repr__(self) -> str:
        return repr(self._original)


def before_functions(listeners: Mapping[Callable[..., Any], Listener]) -> None:
    """Call each listener before its function, under every name that a loaded module has for it."""
    replace_functions({each: _Hooked(each, listener) for each, listener in listeners.items()})


def replace_functions(replacements: Mapping[Callable[..., Any], Callable[..., Any]]) -> None:
    by_id = {id(original): new for original, new in replacements.items()}
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        for name in [name for name, value in namespace.items() if id(value) in by_id]:
            namespace[name] = by_id[id(namespace[name])]
    # Python 3.10 and 3.13 keep some in classes.
    for module_name, name in (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber")):
        holder = getattr(sys.modules.get(module_name), name, None)
        for member in ("open", "listdir", "scandir", "replace", "rename"):
            if new := by_id.get(id(getattr(holder, member, None))):
                setattr(holder, member, staticmethod(new))
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        able.update(new for original, new in replacements.items() if original in able)


def before_method(owner: type, name: str, listener: Listener) -> None:
    setattr(owner, name, _Hooked(getattr(owner, name), listener))


def before_compiled(names: Mapping[str, str], listener: Listener) -> None:
    """Hook a function or class in each of some extension modules, from when that is imported."""
    load = ExtensionFileLoader.exec_module

    def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
        load(loader, module)
        if original := vars(module).get(name := names.get(module.__name__, "")):
            hook = _hooked_class if isinstance(original, type) else _Hooked
            setattr(module, name, hook(original, listener))

    ExtensionFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]


def _hooked_class(original: type, listener: Listener) -> type:
    """A hooked subclass of a compiled class, which makes and recognises the original's objects."""
    make = _Hooked(original, listener)

    class Meta(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs) if cls is hooked else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(original if cls is hooked else cls, instance)

    hooked = Meta(original.__name__, (original,), {"__module__": original.__module__})
    return hooked


def before_variable(listener: Callable[[str], object], known: Container[str]) -> None:
    """Call the listener for each variable that is read, except the `known` ones, for speed."""
    original = type(os.environ).__getitem__

    def get_variable(environ: Any, name: str) -> str:
        if name not in known and environ is os.environ and isinstance(name, str):
            listener(name)
        return original(environ, name)

    type(os.environ).__getitem__ = get_variable  # type: ignore[method-assign]
