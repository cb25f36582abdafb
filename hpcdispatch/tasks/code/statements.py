"""What a module's statements do with its names, as far as reading them can tell."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from hpcdispatch.tasks.code.modules import Source

_EMPTY = re.compile(r"None|\{\}|(\w+\.)?\w*[dD]ict(ionary)?\(\)")


def statements_reached(module: ast.Module, names: set[str]) -> tuple[list[ast.stmt], set[str]]:
    """All but the definitions that nothing reaches, and the names that those statements use."""
    statements = list(_run_on_import(module))
    while True:
        kept = [each for each in statements if _is_reached(each, names)]
        nodes = (node for statement in kept for node in ast.walk(statement))
        used = {getattr(n, f) for n in nodes for f in ("id", "attr", "name") if hasattr(n, f)}
        if used <= names:
            return kept, names
        names = names | used


def _run_on_import(module: ast.Module) -> Iterator[ast.stmt]:
    for statement in module.body:
        if isinstance(statement, ast.If) and _is_main_guard(statement):
            yield from statement.orelse
        else:
            yield statement


def _is_main_guard(statement: ast.If) -> bool:
    return ast.unparse(statement.test) == "__name__ == '__main__'"


def _is_reached(statement: ast.stmt, names: set[str]) -> bool:
    """Whether it counts. A decorator or a call may register something, so those always do."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return statement.name in names or bool(statement.decorator_list)
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name in names or any(isinstance(n, ast.Call) for n in ast.walk(statement))
    return True


def is_called(statements: Iterable[ast.AST], names: Container[str]) -> bool:
    calls = (node for each in statements for node in ast.walk(each) if type(node) is ast.Call)
    return any(_name_called(call) in names for call in calls)


def _name_called(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def strings_of(statements: Iterable[ast.AST]) -> set[str]:
    nodes = (node for each in statements for node in ast.walk(each))
    return {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}


class TopLevel:
    """What a module's text says of each of its globals."""

    def __init__(self, source: Source) -> None:
        self.tree = ast.parse(source.text)
        self._statements = list(_run_on_import(self.tree))
        #: The statements that bind a name, or may change its value, as the module is imported.
        self.makers: defaultdict[str, list[ast.stmt]] = defaultdict(list)
        for statement in self._statements:
            for name in dict.fromkeys(_names_changed(statement)):
                self.makers[name].append(statement)

    def only_maker(self, name: str) -> ast.stmt | None:
        makers = self.makers.get(name, ())
        return makers[0] if len(makers) == 1 and "*" not in self.makers else None

    def making(self, name: str) -> tuple[list[ast.stmt], set[str]]:
        """All the statements that go into a global's value, and the globals that those use."""
        names = [name]
        found: set[ast.stmt] = set()
        for each in names:
            for statement in set(self.makers.get(each, ())) - found:
                found.add(statement)
                used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                names += sorted(used.intersection(self.makers).difference(names))
        return [each for each in self._statements if each in found], set(names[1:])

    @functools.cached_property
    def attributes(self) -> set[str]:
        """The attributes that it mentions or imports anywhere."""
        nodes = ast.walk(self.tree)
        return {
            node.attr if isinstance(node, ast.Attribute) else node.name
            for node in nodes
            if isinstance(node, ast.Attribute | ast.alias)
        }

    @functools.cached_property
    def assigned(self) -> set[str]:
        """The attributes to which it assigns, as it may to another module's, or "*" for any."""
        found = set()
        for node in ast.walk(self.tree):
            match node:
                case ast.Attribute(owner, name, ast.Store()) if ast.unparse(owner) != "self":
                    found.add(name)
                case ast.Call(ast.Name("setattr"), [_, name, _]):
                    found.add(
                        str(getattr(name, "value", "*")) if type(name) is ast.Constant else "*"
                    )
        return found

    @functools.cached_property
    def declared_global(self) -> set[str]:
        nodes = ast.walk(self.tree)
        return {name for node in nodes if isinstance(node, ast.Global) for name in node.names}

    @functools.cached_property
    def imported_targets(self) -> list[tuple[str, list[ast.expr], bool]]:
        """Each assignment into something imported: its full name, the steps from there, and
        whether it is outside every `if`."""
        branches = (n for n in ast.walk(self.tree) if type(n) is ast.If and not _is_main_guard(n))
        conditional = {node for branch in branches for node in ast.walk(branch)}
        origins = {}
        for node in ast.walk(self.tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                package = f"{node.module}:" if isinstance(node, ast.ImportFrom) else ""
                origins[alias.asname or name] = package + name
        found = []
        for node in ast.walk(self.tree):
            steps: list[ast.expr] = []
            if isinstance(getattr(node, "ctx", None), ast.Store):
                while isinstance(node, ast.Attribute | ast.Subscript):
                    steps, node = [node, *steps], node.value
                if steps and isinstance(node, ast.Name) and node.id in origins:
                    found.append((origins[node.id], steps, node not in conditional))
        return found

    @functools.cached_property
    def changes_results(self) -> set[str]:
        """The functions whose result it changes in place, as `get_config()["n"] = 5` does."""
        made_by: dict[str, str] = {}
        changed: list[ast.expr] = []
        for node in ast.walk(self.tree):
            match node:
                case ast.Assign([ast.Name(name)], ast.Call() as call):
                    made_by[name] = _name_called(call)
                case ast.Attribute(owner, _, ast.Store()) | ast.Subscript(owner, _, ast.Store()):
                    changed.append(owner)
                case ast.Call(ast.Attribute(owner, "update" | "append" | "extend" | "set" | "pop")):
                    changed.append(owner)
        parts = [node for each in changed for node in ast.walk(each)]
        called = {_name_called(node) for node in parts if isinstance(node, ast.Call)}
        return called | {made_by.get(node.id, "") for node in parts if isinstance(node, ast.Name)}

    def filler_of_cache(self, name: str) -> str | None:
        """For a global that begins empty: the one function that fills it, if only with what that
        would compute again."""
        maker = self.only_maker(name)
        if not isinstance(maker, ast.Assign | ast.AnnAssign) or not maker.value:
            return None
        if not _EMPTY.fullmatch(ast.unparse(maker.value)):
            return None
        users = [each for each in self.tree.body if each is not maker and _mentions(each, name)]
        if len(users) != 1 or not isinstance(function := users[0], ast.FunctionDef):
            return None
        return function.name if _is_tested(function, name) and _fills(function, name) else None


top_level = functools.lru_cache(maxsize=256)(TopLevel)


def _names_changed(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name
            return
        case ast.alias(name, alias):
            yield alias or name.partition(".")[0]
        case ast.Name(name, ast.Store() | ast.Del()):
            yield name
        case (
            ast.Attribute(owner, _, ast.Store())
            | ast.Subscript(owner, _, ast.Store())
            | ast.Expr(ast.Call(ast.Attribute(owner)))
        ):
            yield from [each.id for each in ast.walk(owner) if isinstance(each, ast.Name)][:1]
    for child in ast.iter_child_nodes(node):
        yield from _names_changed(child)


def _mentions(tree: ast.AST, name: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(tree))


def _is_tested(function: ast.FunctionDef, name: str) -> bool:
    pattern = rf"\bin {name}\b|\b{name}\.get\(|\b{name} is (not )?None|not {name}\b|except KeyError"
    return bool(re.search(pattern, ast.unparse(function)))


def _fills(function: ast.FunctionDef, name: str) -> bool:
    """Whether it stores there under a key that takes in all its parameters."""
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    for node in ast.walk(function):
        match node:
            case ast.Subscript(ast.Name(found), key, ast.Store()) if found == name:
                return parameters <= _inputs_of(key, function)
            case ast.Name(found, ast.Store()) if found == name:
                return not parameters
    return False


def _inputs_of(key: ast.expr, function: ast.FunctionDef) -> set[str]:
    """The variables in a key, and in what was assigned to those."""
    names = {node.id for node in ast.walk(key) if isinstance(node, ast.Name)}
    assignments = (node for node in ast.walk(function) if isinstance(node, ast.Assign))
    values = [node.value for node in assignments if getattr(node.targets[0], "id", None) in names]
    return names | {n.id for value in values for n in ast.walk(value) if isinstance(n, ast.Name)}
