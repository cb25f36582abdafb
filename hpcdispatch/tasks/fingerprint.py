"""A digest of each of the user's functions, classes and globals that a function reaches."""

from __future__ import annotations

import argparse
import array
import ast
import dataclasses
import datetime
import enum
import functools
import numbers
import re
import string
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from hpcdispatch.tasks import bytecode
from hpcdispatch.tasks.changed_globals import ModuleConstants
from hpcdispatch.tasks.command import Command
from hpcdispatch.tasks.keys import Encoder, bound_values, digest, qualified_name
from hpcdispatch.tasks.modules import OwnModules, is_own
from hpcdispatch.tasks.statements import statements_reached

_DATA = (
    *(type(None), numbers.Number, str, bytes, range, slice, tuple, list, dict, set, frozenset),
    *(Mapping, deque, bytearray, array.array, SimpleNamespace, argparse.Namespace),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    *(PurePath, enum.Enum, re.Pattern, string.Template, Command),
    *(type, FunctionType, ModuleType, functools.partial),
)
#: Base classes in packages that may be absent. Splines and trees pickle differently each time.
_DATA_BY_NAME = {
    *("ndarray", "generic", "dtype", "ufunc", "poly1d", "ABCPolyBase", "SeedSequence"),
    *("DataFrame", "Series", "Index", "spmatrix", "sparray", "rv_frozen", "Tensor"),
}
#: What Python itself keeps in a class.
_BOOKKEEPING = re.compile(r"__\w+__|_abc_impl|_value2member_map_")


class _Uses(NamedTuple):
    """What a function does with the names in it."""

    attributes: set[str]
    #: Those of which it takes attributes and no more.
    only_dotted: set[str]


class Fingerprint:
    def __init__(self, roots: Iterable[object], modules: OwnModules) -> None:
        """The values bound to `roots` are left out, since those are part of the task's key."""
        #: Modules that the code imports only once it runs.
        self.imported_later: set[str] = set()
        self.constants = ModuleConstants()
        self._modules = modules
        self._parts: defaultdict[str, set[bytes]] = defaultdict(set)
        self._read: dict[str, set[str]] = {}
        self._seen: dict[int, object] = {}
        self._todo = list(roots)
        self._roots = set(map(id, self._todo))
        #: A module that is held as a value may get anywhere, and have any of these read from it.
        self._held_modules: list[ModuleType] = []
        self._attributes: set[str] = set()
        while self._todo:
            while self._todo:
                if id(value := self._todo.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            anything = _Uses(self._attributes, only_dotted=set())
            for module in self._held_modules:
                self._visit_names(module.__name__, vars(module), self._attributes, anything, set())
            self._todo = [value for value in self._todo if id(value) not in self._seen]

    def digests(self) -> dict[str, bytes]:
        # Lambdas and redefined functions can share a name.
        return {name: digest(b"".join(sorted(parts))) for name, parts in self._parts.items()}

    def _visit(self, value: Any) -> None:
        match value:
            case FunctionType():
                self._visit_function(value)
            case type():
                self._visit_class(value)
            case ModuleType() if _may_hold_own_code(value):
                self._held_modules.append(value)
            case MethodType():
                self._todo += value.__func__, value.__self__
            case functools.partial():
                self._todo += value.func, *value.args, *value.keywords.values()
            case property():
                self._todo += value.fget, value.fset
            case staticmethod() | classmethod():
                self._todo.append(value.__func__)
            case tuple() | list() | dict():
                members = value.values() if isinstance(value, dict) else value
                self._todo += (member for member in members if callable(member))
            case _:
                self._todo.append(type(value))
                # What a cache, a compiler, a vectorizer or a descriptor has wrapped.
                if callable(value) or hasattr(type(value), "__get__"):
                    self._todo += filter(callable, getattr(value, "__dict__", {}).values())

    def _visit_function(self, function: FunctionType) -> None:
        self._todo += bound_values(function)
        namespace, code = function.__globals__, function.__code__
        module = namespace.get("__name__", "__main__")
        if not is_own(module):
            return
        name = f"{module}.{function.__qualname__}"
        self._record(name, code if id(function) in self._roots else (code, function))
        self._modules.check_unedited(module, function)
        names, attributes = bytecode.globals_read(code), bytecode.attributes_read(code)
        uses = _Uses(attributes, (names | attributes) - bytecode.names_used_whole(code))
        self._attributes |= attributes
        for attribute in attributes.intersection(vars(function)):
            self._visit_data(f"{name}.{attribute}", getattr(function, attribute))
        self._visit_names(module, namespace, names, uses, set())
        for imported in bytecode.imports(code, namespace.get("__package__")):
            self._visit_source(imported, attributes)

    def _visit_class(self, kind: type) -> None:
        if not is_own(kind.__module__):
            return
        name = qualified_name(kind)
        self._record(name, kind.__bases__)
        for member, value in vars(kind).items():
            if member != "__annotate_func__":  # It holds the whole class body, with line numbers.
                self._todo.append(value)
            if not _BOOKKEEPING.fullmatch(member):
                self._visit_data(f"{name}.{member}", getattr(value, "__func__", value))

    def _visit_names(
        self,
        module: str,
        namespace: Mapping[str, Any],
        names: set[str],
        uses: _Uses,
        entered: set[str],
    ) -> None:
        for name in names.intersection(namespace) - {"__file__", "__doc__"}:
            value = namespace[name]
            if source := self._modules.source(module):
                self.constants.add(module, source, name)
            if isinstance(value, ModuleType) and name in uses.only_dotted:
                self._record(f"{module}.{name}", inner := value.__name__)
                if inner not in entered and _may_hold_own_code(value):
                    self._visit_names(inner, vars(value), uses.attributes, uses, entered | {inner})
            else:
                self._visit_data(f"{module}.{name}", value)

    def _visit_data(self, name: str, value: Any) -> None:
        self._todo.append(value)
        if isinstance(value, MethodType | BuiltinFunctionType):
            self._record(name, value if _is_data(value.__self__) else value.__name__)
        elif _is_data(value):
            self._record(name, value)

    def _visit_source(self, module: str, names: set[str]) -> None:
        """A module that is imported inside a function is read, since it may not run here."""
        self.imported_later.add(module)
        is_known = module in self._read and names <= self._read[module]
        if is_known or not (source := self._modules.source(module)):
            return
        statements, names = statements_reached(
            ast.parse(source.text), names | self._read.get(module, set())
        )
        self._read[module] = names
        self._attributes |= names
        for name in names:
            self.constants.add(module, source, name)
            if self.constants.changed_value(module, name):
                self._visit_data(f"{module}.{name}", getattr(sys.modules[module], name))
        code = compile(ast.Module(statements, []), module, "exec", dont_inherit=True)
        self._parts.pop(module, None)  # This reading takes in any earlier one.
        self._record(module, code)
        for imported in bytecode.imports(code, source.package(module)):
            self._visit_source(imported, names)

    def _record(self, name: str, value: object) -> None:
        encoder = Encoder(lenient=True)
        with suppress(RecursionError):
            self._parts[name].add(digest(encoder.encode(value)))
        self._todo += encoder.own_code


def _is_data(value: object) -> bool:
    """As opposed to a logger or a connection, whose state differs from one run to the next."""
    kind = type(value)
    return bool(
        isinstance(value, _DATA)
        or dataclasses.is_dataclass(kind)
        or is_own(kind.__module__)
        or any(base.__name__ in _DATA_BY_NAME for base in kind.__mro__)
    )


def _may_hold_own_code(module: ModuleType) -> bool:
    is_namespace_package = hasattr(module, "__path__") and vars(module).get("__file__") is None
    return is_namespace_package or is_own(module.__name__)


def differences(old: Mapping[str, bytes], new: Mapping[str, bytes]) -> list[str]:
    """The names that were edited or, if none was, those that came or went."""
    edited = [name for name in old.keys() & new.keys() if old[name] != new[name]]
    return sorted(name.removeprefix("__main__.") for name in edited or old.keys() ^ new.keys())


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"
