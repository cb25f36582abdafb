"""Comparing the modules that some code needs with those that the cluster has."""

import ast
import functools
import importlib
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from hpcdispatch.client.views.console import say
from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.code.bytecode import imports
from hpcdispatch.tasks.code.installation import Installation, installation_of
from hpcdispatch.tasks.code.modules import (
    OwnModules,
    Source,
    extension_file,
    find_module,
    package_with,
    script_source,
)
from hpcdispatch.tasks.code.packages import forget_packages


class RemotePackages:
    def __init__(self, call: Callable[..., Any], host: str) -> None:
        self._call, self._host = call, host
        self._told_of: set[str] = set()

    def installation(
        self, names: Collection[str], own: OwnModules, path: list[str]
    ) -> Installation:
        """The cluster's, with `path` as the tasks' import path."""
        needed = [name for name in _needed(names, own) if not own.source(name)]
        compiled = {name: file for name in needed if (file := extension_file(name))}
        packages = {name.partition(".")[0] for name in needed if package_with(name)}
        others = [name for name in names if name != "__main__" and not own.source(name)]
        theirs: Installation = self._call(_look_up, others, {*compiled, *packages}, path)
        if name := min(compiled.keys() & {*theirs.missing}, default=None):
            raise UsageError(
                f"The module {name} is compiled for this machine ({compiled[name]}), so it cannot "
                f"go to {self._host}. Build it there, at the same place in the folder that holds "
                "the run, or install it into the Python there."
            )
        self._compare(installation_of([name for name in others if name in sys.modules]), theirs)
        return theirs._replace(missing=[name for name in theirs.missing if not own.source(name)])

    def _compare(self, ours: Installation, theirs: Installation) -> None:
        shared = ours.versions.keys() & theirs.versions.keys() - {"Python", *self._told_of}
        for name in sorted(shared):
            if (here := ours.versions[name]) != (there := theirs.versions[name]):
                self._told_of.add(name)
                say(f"Tasks use {name} {there}, which {self._host} has. This machine has {here}.")


def _needed(names: Collection[str], own: OwnModules) -> set[str]:
    """The modules without which a slot cannot load the code."""
    at_top, optional = set[str](), _imports_of(script_source(), "__main__")[1]
    for name in (todo := [*names]):
        if source := own.source(name):
            always, tried = _imports_of(source, name)
            todo += always - at_top
            at_top, optional = at_top | always, optional | tried
    used = {name for name in names if not any(f"{name}.".startswith(f"{e}.") for e in optional)}
    return (at_top | used) & sys.modules.keys()


@functools.lru_cache(maxsize=256)
def _imports_of(source: Source, name: str) -> tuple[set[str], set[str]]:
    """What a module imports whatever happens, and what it imports within a `try`."""

    def imported(nodes: Iterable[ast.AST]) -> set[str]:
        statements = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        code = compile(ast.Module([*statements], []), name, "exec", dont_inherit=True)
        return imports(code, source.package(name))

    tree = ast.parse(source.text)
    tries = (node for node in ast.walk(tree) if isinstance(node, ast.Try))
    return imported(tree.body), imported(inner for node in tries for inner in ast.walk(node))


def _look_up(names: list[str], needed: set[str], path: list[str]) -> Installation:
    usual, place = sys.path, path.index("") if "" in path else len(path)
    sys.path = [*path[:place], *usual, *path[place + 1 :]]
    importlib.invalidate_caches()
    forget_packages()
    try:
        missing = [name for name in needed if not find_module(name)]
        return installation_of(names)._replace(missing=missing)
    finally:
        sys.path = usual
