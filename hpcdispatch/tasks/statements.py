"""Which of a module's statements matter to code that uses some of its names."""

from __future__ import annotations

import ast
from collections.abc import Iterator


def statements_reached(module: ast.Module, names: set[str]) -> tuple[list[ast.stmt], set[str]]:
    """All but the definitions that nothing reaches, and the names that those statements use."""
    statements = list(_run_on_import(module))
    while True:
        kept = [each for each in statements if _is_reached(each, names)]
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


def _run_on_import(module: ast.Module) -> Iterator[ast.stmt]:
    for statement in module.body:
        match statement:
            case ast.If(test, _, otherwise) if ast.unparse(test) == "__name__ == '__main__'":
                yield from otherwise
            case _:
                yield statement


def _is_reached(statement: ast.stmt, names: set[str]) -> bool:
    """A decorator or a call may register something, so it counts though its name is not used."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return statement.name in names or bool(statement.decorator_list)
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name in names or any(isinstance(n, ast.Call) for n in ast.walk(statement))
    return True
