"""Module globals that a script has changed, as in `config.J = 5`.

A slot imports modules afresh, and would see the value in the source. So where that is a literal and
the submitter's value differs, the latter travels. Computed values, like a host's name, never do.
"""

from __future__ import annotations

import ast
import functools
import importlib
import pickle
import sys
from collections import Counter
from contextlib import suppress

from hpcdispatch.tasks import values
from hpcdispatch.tasks.keys import Encoder
from hpcdispatch.tasks.modules import Source

#: Unlike `ast.literal_eval`, this admits arithmetic such as `2**10`.
_LITERAL = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop),
)


class ModuleConstants(dict[tuple[str, str], bytes]):
    """By module and name, the encoded value that the source gives."""

    def add(self, module: str, source: Source, name: str) -> None:
        if name in (literals := _literals(source)):
            self[module, name] = literals[name]

    def changed_value(self, module: str, name: str) -> bytes | None:
        """Its pickle, if it is not what the source gives."""
        if literal := self.get((module, name)):
            with suppress(Exception):  # Such as a connection, which a slot will open for itself.
                value = getattr(sys.modules[module], name)
                if Encoder().encode(value) != literal:
                    return values.dumps(value)
        return None

    def dump_changed(self) -> bytes:
        changed = {place: value for place in sorted(self) if (value := self.changed_value(*place))}
        return pickle.dumps(changed, values.PROTOCOL) if changed else b""


def apply_changed(dumped: bytes | memoryview) -> None:
    for (module, name), value in pickle.loads(dumped).items():
        setattr(importlib.import_module(module), name, pickle.loads(value))


@functools.lru_cache(maxsize=256)
def _literals(source: Source) -> dict[str, bytes]:
    """The names that the module's top level gives a literal, and then leaves alone."""
    top_level = [
        statement
        for statement in ast.parse(source.text).body
        if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    ]
    stores = Counter(_changed_name(node) for each in top_level for node in ast.walk(each))
    literals = {}
    for statement in top_level:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                if stores[name] == 1 and all(isinstance(n, _LITERAL) for n in ast.walk(value)):
                    with suppress(Exception):  # Importing the module will raise it.
                        literal = eval(compile(ast.Expression(value), source.file, "eval"), {})
                        literals[name] = Encoder().encode(literal)
    return literals


def _changed_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store()) | ast.Subscript(ast.Name(name), _, ast.Store()):
            return name
        case ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" | "add" | "update")):
            return name
    return None
