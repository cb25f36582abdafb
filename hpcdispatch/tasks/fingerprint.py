"""A digest of each of the user's functions, classes and globals that a function reaches."""

from __future__ import annotations

import array
import ast
import dataclasses
import datetime
import enum
import functools
import numbers
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from hpcdispatch.tasks import bytecode
from hpcdispatch.tasks.changed_globals import ModuleConstants
from hpcdispatch.tasks.keys import Encoder, bound_values, digest, qualified_name
from hpcdispatch.tasks.modules import OwnModules, is_own

_DATA = (
    *(type(None), numbers.Number, str, bytes, range, slice, tuple, list, dict, set, frozenset),
    *(PurePath, enum.Enum, re.Pattern, SimpleNamespace, datetime.date, datetime.timedelta),
    *(Mapping, deque, bytearray, array.array),
    *(type, FunctionType, BuiltinFunctionType, ModuleType, functools.partial),
)
_DATA_BY_NAME = {"ndarray", "DataFrame", "Series", "Namespace", "ufunc", "poly1d", "Tensor"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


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
        while self._todo:
            if id(value := self._todo.pop()) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)

    def digests(self) -> dict[str, bytes]:
        # Lambdas and redefined functions can share a name.
        return {name: digest(b"".join(sorted(parts))) for name, parts in self._parts.items()}

    def _visit(self, value: Any) -> None:
        match value:
            case FunctionType():
                self._visit_function(value)
            case type():
                self._visit_class(value)
            case MethodType():
                self._todo += value.__func__, value.__self__
            case functools.partial():
                self._todo += value.func, *value.args, *value.keywords.values()
            case property():
                self._todo += value.fget, value.fset
            case functools.cached_property():
                self._todo.append(value.func)
            case staticmethod() | classmethod():
                self._todo.append(value.__func__)
            case tuple() | list() | dict():
                members = value.values() if isinstance(value, dict) else value
                self._todo += (member for member in members if callable(member))
            case _:
                self._todo.append(type(value))
                if callable(value):  # What a cache, a compiler or a vectorizer has wrapped.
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
        attributes = bytecode.attributes_read(code)
        self._visit_names(module, namespace, bytecode.globals_read(code), attributes, set())
        for imported in bytecode.imports(code, namespace.get("__package__")):
            self._visit_source(imported, attributes)

    def _visit_class(self, kind: type) -> None:
        if not is_own(kind.__module__):
            return
        name = qualified_name(kind)
        self._record(name, kind.__bases__)
        for member, value in vars(kind).items():
            self._todo.append(value)
            if not re.fullmatch(r"__\w+__|_abc_impl", member):
                self._visit_data(f"{name}.{member}", getattr(value, "__func__", value))

    def _visit_names(
        self,
        module: str,
        namespace: Mapping[str, Any],
        names: set[str],
        attributes: set[str],
        entered: set[str],
    ) -> None:
        for name in names.intersection(namespace) - {"__file__", "__doc__"}:
            value = namespace[name]
            self._visit_data(f"{module}.{name}", value)
            if source := self._modules.source(module):
                self.constants.add(module, source, name)
            inner = value.__name__ if isinstance(value, ModuleType) else None
            if inner and inner not in entered and (is_own(inner) or _is_namespace_package(value)):
                self._visit_names(inner, vars(value), attributes, attributes, entered | {inner})

    def _visit_data(self, name: str, value: Any) -> None:
        self._todo.append(value)
        kind = type(value)
        if (
            isinstance(value, _DATA)
            or kind.__name__ in _DATA_BY_NAME
            or dataclasses.is_dataclass(kind)
            or is_own(kind.__module__)
        ):
            self._record(name, value)

    def _visit_source(self, module: str, names: set[str]) -> None:
        """A module that is imported inside a function is read, since it may not run here."""
        self.imported_later.add(module)
        is_known = module in self._read and names <= self._read[module]
        if is_known or not (source := self._modules.source(module)):
            return
        statements, names = _statements_reached(
            ast.parse(source.text), names | self._read.get(module, set())
        )
        self._read[module] = names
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


def _is_namespace_package(module: ModuleType) -> bool:
    return hasattr(module, "__path__") and vars(module).get("__file__") is None


def _statements_reached(module: ast.Module, names: set[str]) -> tuple[list[ast.stmt], set[str]]:
    """All but the definitions that nothing reaches, and the names that those statements use."""
    while True:
        kept = [each for each in module.body if _is_reached(each, names)]
        used = {
            getattr(node, field)
            for statement in kept
            for node in ast.walk(statement)
            for field in ("id", "attr", "name")
            if hasattr(node, field)
        }
        if used <= names:
            return kept, names
        names = names | used


def _is_reached(statement: ast.stmt, names: set[str]) -> bool:
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) != "__name__ == '__main__'"
    return not isinstance(statement, _DEFINITIONS) or statement.name in names


def differences(old: Mapping[str, bytes], new: Mapping[str, bytes]) -> list[str]:
    """The names that were edited or, if none was, those that came or went."""
    edited = [name for name in old.keys() & new.keys() if old[name] != new[name]]
    return sorted(name.removeprefix("__main__.") for name in edited or old.keys() ^ new.keys())


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"
