"""A digest of each of the user's functions, classes and globals that a function reaches."""

import ast
import copy
import functools
import itertools
import operator
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from hpcdispatch.tasks.code import bytecode
from hpcdispatch.tasks.code.contents import ContentEncoder
from hpcdispatch.tasks.code.fresh_import import FreshImport, Place
from hpcdispatch.tasks.code.module_state import ModuleStates, patches_since, value_at
from hpcdispatch.tasks.code.modules import is_users, is_users_code, module_of
from hpcdispatch.tasks.code.slot_start import SlotStart
from hpcdispatch.tasks.code.snapshot import Global
from hpcdispatch.tasks.code.statements import statements_reached, strings_of
from hpcdispatch.tasks.keys import NameOnlyEncoder, bound_values, digest, qualified_name
from hpcdispatch.tasks.patches import BOOKKEEPING, Attribute, Patch, spell
from hpcdispatch.tasks.process_settings import compared_settings
from hpcdispatch.tasks.variables import is_compared

#: Where dataclasses, attrs, pydantic, msgspec and their like keep a class's fields and defaults.
_FIELDS = re.compile(r"__\w*(fields|attrs|private_attributes|defaults)__")
#: Of files that C libraries open, unseen by Python.
_BINARY_DATA = re.compile(
    r".*\.(h5|hdf5?|nc4?|parquet|feather|arrow|zarr|root|bam|cram|bcf|tiff?|shp|gpkg|pt|onnx)"
)
_USES_ARGV = {"argv", "parse_args", "parse_known_args"}
_USES_VARIABLES = {"environ", "getenv", "expandvars"}
_USES_ANY_MODULE = {"import_module", "__import__", "modules"}
_MAX_SHARING_A_NAME = 12


class _Uses(NamedTuple):
    """What a function does with the names in it."""

    attributes: set[str]
    #: Those of which it takes attributes and no more.
    only_dotted: set[str]


class Fingerprint:
    def __init__(self, roots: Iterable[object], states: ModuleStates) -> None:
        """The values bound to `roots` are left out, since those are part of the task's key."""
        #: All that the code uses or may import, the user's or not.
        self.modules: set[str] = set()
        #: The globals of the user's modules that it reaches, and how those have been changed.
        self.places: set[Place] = set()
        self.patches: dict[Place, list[Patch]] = {}
        self.fresh = FreshImport({}, set(), [])
        self.script_globals: dict[str, Any] = {}
        #: For each cached function whose result has been changed, one that returns that result.
        self.changed_results: dict[Place, Any] = {}
        self.script_caches: list[str] = []
        #: For a child: the globals that it reaches, and that a slot has from its start.
        self.of_slot: list[Global] = []
        self._set_up_patches: dict[Place, list[Patch]] = {}
        #: Whether it reaches a value that is compared by what made it, or that imports make from
        #: other files and variables than they did here.
        self.tracks_imports = False
        #: For a name whose digest may differ though nothing has changed, the reason.
        self.caveats: dict[str, str] = {}
        self._states, self._start = states, states.start
        self._parts: defaultdict[str, set[bytes]] = defaultdict(set)
        self._added: dict[str, bytes] = {}
        self._values: defaultdict[str, list[object]] = defaultdict(list)
        self._read: dict[str, set[str]] = {}
        self._seen: dict[int, object] = {}
        self._named: set[tuple[int, str]] = set()
        self._todo = list(roots)
        self._roots = set(map(id, self._todo))
        self._by_value = _travelling_by_value(self._todo)
        #: A module that is held as a value may get anywhere, and have any of these read from it.
        self._held_modules: list[ModuleType] = []
        self._attributes: set[str] = set()
        self._computes_attributes = False
        #: The names that the code reads and assigns to, and the texts that it holds.
        self._mentioned: set[str] = set()
        self._written: set[str] = set()
        self._strings: set[str] = set()
        self._traverse()
        self._add_module_state()
        self._add_process_state()
        self.tracks_imports |= states.site.is_remote and bool(
            self.fresh.outlines or self.fresh.failed
        )
        self.installation = states.site.installation(self.modules, states.modules)
        for module, content in self.installation.extensions.items():
            self._parts[f"the extension {module}"].add(content)

    def _traverse(self) -> None:
        while self._todo:
            while self._todo:
                if id(value := self._todo.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            if "__subclasses__" in self._mentioned:
                for each in self._seen.values():
                    if isinstance(each, type) and is_users_code(each):
                        self._todo += type.__subclasses__(each)
            anything = _Uses(self._attributes, only_dotted=set())
            for module in self._held_modules:
                names = _public(vars(module)) if self._computes_attributes else self._attributes
                self._visit_names(vars(module), names, anything, set())
            self._todo = [value for value in self._todo if id(value) not in self._seen]

    def _add_module_state(self) -> None:
        """Add the changed globals, until the code that they hold reaches no further ones."""
        compared = None
        while compared != self.places:
            for module, names in self._read.items():
                loaded = _public(getattr(sys.modules.get(module), "__dict__", {}))
                for name in loaded if self._computes_attributes else loaded & names:
                    self._add_place(module, name)
            for module in self._states.modules.loaded() if self._uses(_USES_ANY_MODULE) else ():
                for name in _public(vars(sys.modules[module])) & self._attributes:
                    self._add_place(module, name)
                self._todo += [sys.modules[module]] if module in self._strings else []
            compared = {*self.places}
            self.patches, self.fresh = self._states.patches(compared, self._written)
            for place in self.patches:
                if (name := ".".join(place)) not in self._values:
                    self._visit_data(name, value_at(place))
            self._traverse()

    def _add_process_state(self) -> None:
        for (module, name), function in self.changed_results.items():
            if module == "__main__":
                self.script_globals[name] = function
            else:
                self.patches[module, name] = [Patch((Attribute(name),), function)]
        self.patches |= self._set_up_patches
        packages = {module.partition(".")[0] for module in self.modules}
        for (module, name), patches in self._states.package_patches(packages).items():
            self.patches[module, name] = patches
            for patch in patches:
                self._record(module + spell(patch.path), patch.value)
        for name, value in compared_settings(packages).items():
            self._record(name, value)
        if self._uses(_USES_ARGV):
            self._record("sys.argv", sys.argv[1:])
        if self._uses({"getattr"}, or_else=self._computes_attributes):
            for module in self.modules & self._read.keys():
                source = self._states.modules.source(module)
                self._record(f"{module}.*", source and source.compile())

    def _uses(self, names: set[str], or_else: bool = False) -> bool:
        return or_else or not names.isdisjoint(self._mentioned)

    # What it gives

    def add(self, name: str, value: bytes) -> None:
        self._added[name] = value

    def digests(self) -> dict[str, bytes]:
        # Lambdas and redefined functions can share a name.
        return {name: _joined(parts) for name, parts in self._parts.items()} | self._added

    def named_variables(self) -> list[str]:
        named = self._strings if self._uses(_USES_VARIABLES) else ()
        return sorted(filter(is_compared, filter(re.compile(r"[A-Z]\w*", re.A).fullmatch, named)))

    def may_submit(self) -> bool:
        is_imported = "hpcdispatch.client.dispatcher" in self.modules
        return self._uses({"dispatcher", "Dispatcher"}, or_else=is_imported)

    def names(self, variable: str) -> bool:
        return variable in self._strings

    def named_files(self) -> list[str]:
        return sorted(s for s in self._strings if _BINARY_DATA.fullmatch(s) and s.isprintable())

    def format_1_differences(self, old: Mapping[str, bytes]) -> list[str]:
        """The names that differ from a fingerprint of format 1, which covered less."""
        extras = "the initializer", "upload_files"
        added = {name for name in extras if old.get(name) != self._added.get(name)}
        common = old.keys() & self._values.keys()
        return _shown(added | {name for name in common if not self._was(name, old[name])})

    def _was(self, name: str, old: bytes) -> bool:
        parts = set()
        for value in self._values[name]:
            with suppress(RecursionError):
                parts.add(digest(NameOnlyEncoder(lenient=True).encode(value)))
        # It may have reached only some of those that share the name.
        sizes = range(len(parts) + 1) if len(parts) <= _MAX_SHARING_A_NAME else [len(parts)]
        return any(_joined(some) == old for n in sizes for some in itertools.combinations(parts, n))

    # The traversal

    def _visit(self, value: Any) -> None:
        match value:
            case FunctionType():
                self._visit_function(value)
            case type():
                self._visit_class(value)
            case ModuleType():
                self.modules.add(value.__name__)
                self._held_modules += [value] if _may_hold_own_code(value) else []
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
                if callable(value):
                    self.modules.update(self._homes_of_compiled.get(id(value), ()))
                    self.modules.update(filter(None, [module_of(value)]))

    @functools.cached_property
    def _homes_of_compiled(self) -> dict[int, list[str]]:
        """What f2py makes, or a ufunc, does not say which module it is from."""
        namespaces = {name: getattr(each, "__dict__", {}) for name, each in [*sys.modules.items()]}
        return {
            id(value): [name]
            for name, namespace in namespaces.items()
            if not str(file := namespace.get("__file__")).endswith((".py", "None"))
            and "-packages/" not in str(file)
            for value in namespace.values()
            if callable(value)
        }

    def _visit_function(self, function: FunctionType) -> None:
        self._todo += bound_values(function)
        self.modules.update(filter(None, [module_of(function)]))
        namespace, code = function.__globals__, function.__code__
        module = namespace.get("__name__") or "__main__"
        if not (is_users(module) and "__name__" in namespace) and not _is_loose(function):
            return
        name = f"{module}.{function.__qualname__}"
        self._record(name, code if id(function) in self._roots else (code, function))
        if _is_registered(namespace):
            self._states.modules.check_unedited(module, function)
            if "<locals>" not in name:
                self._add_place(module, function.__qualname__.partition(".")[0])
        names, attributes = bytecode.globals_read(code), bytecode.attributes_read(code)
        whole = bytecode.names_used_whole(code) | _whole(names, attributes)
        uses = _Uses(attributes, (names | attributes) - whole)
        strings = self._note_code(code)
        self._attributes |= attributes | (strings if names & {"getattr", "hasattr"} else set())
        for attribute in attributes.intersection(vars(function)):
            self._visit_data(f"{name}.{attribute}", getattr(function, attribute))
        if names & {"globals", "eval", "exec"} or ("__name__" in names and "modules" in attributes):
            names = names | self._named_in_text(namespace, strings)
        carried = dict(namespace) if id(function) in self._by_value else namespace
        self._seen[id(carried)] = carried
        self._visit_names(carried, names, uses, set())
        for imported in bytecode.imports(code, namespace.get("__package__")):
            self._visit_source(imported, attributes)

    def _note_code(self, code: CodeType) -> set[str]:
        """Note the names that the code uses. Returns its strings."""
        self._mentioned |= bytecode.globals_read(code) | bytecode.attributes_read(code)
        self._written |= bytecode.names_written(code)
        self._computes_attributes |= bytecode.computes_attributes(code)
        self._strings |= (strings := bytecode.strings_in(code))
        return strings

    def _named_in_text(self, namespace: dict[str, Any], strings: set[str]) -> set[str]:
        """The globals that `eval` or `globals()` may reach. A script's travel only if named."""
        if namespace.get("__name__") != "__main__":
            return _public(namespace)
        names = _public(namespace).intersection(re.findall(r"\w+", " ".join(strings)))
        self.script_globals |= {name: namespace[name] for name in sorted(names)}
        return names

    def _visit_class(self, kind: type) -> None:
        self.modules.update(filter(None, [module_of(kind)]))
        if not is_users_code(kind):
            return
        name = qualified_name(kind)
        self._record(name, kind.__bases__)
        self._todo.append(type(kind))
        if getattr(sys.modules.get(kind.__module__), kind.__qualname__.partition(".")[0], None):
            self._add_place(kind.__module__, kind.__qualname__.partition(".")[0])
        for member, value in [*vars(kind).items()]:  # Encoding an instance may add one.
            if member != "__annotate_func__":  # It holds the whole class body, with line numbers.
                self._todo.append(value)
            if not BOOKKEEPING.fullmatch(member):
                self._visit_data(f"{name}.{member}", getattr(value, "__func__", value))
        for member in {*vars(kind), *dir(type(kind))} - {*dir(type)}:
            is_dict = isinstance(vars(kind).get(member), dict)
            is_metaclass_data = is_dict and is_users_code(type(kind))
            if _FIELDS.fullmatch(member) or (is_metaclass_data and BOOKKEEPING.fullmatch(member)):
                with suppress(AttributeError):
                    self._visit_data(f"the fields of {_shown([name])[0]}", getattr(kind, member))

    def _visit_names(
        self, namespace: Mapping[str, Any], names: set[str], uses: _Uses, entered: set[str]
    ) -> None:
        module = namespace.get("__name__") or "__main__"
        for name in sorted(names.intersection(namespace) - {"__file__", "__doc__"}):
            value = namespace[name]
            if isinstance(value, ModuleType) and name in uses.only_dotted:
                self._record(f"{module}.{name}", inner := value.__name__)
                self.modules.add(inner)
                if _is_registered(namespace):
                    self._add_place(module, name)
                if inner not in entered and _may_hold_own_code(value):
                    self._visit_names(vars(value), uses.attributes, uses, entered | {inner})
            elif (id(namespace), name) not in self._named:
                self._named.add((id(namespace), name))
                if not self._visit_in_slot(module, namespace, name):
                    self._visit_global(module, name, value, _is_registered(namespace))

    def _visit_in_slot(self, module: str, namespace: Mapping[str, Any], name: str) -> bool:
        """For a child. Returns whether the global is each slot's own, and needs no other visit."""
        if not (start := self._start):
            return False
        if (module, name) in start.set_up:
            self._visit_set_up(start, module, namespace, name)
            return True
        if module == "__main__" and name in start.caches:
            return True
        if module == "__main__" and start.is_outdated(name, value := namespace[name]):
            self.of_slot.append((namespace, name))
            # The initializer's functions have a namespace of their own, which may lag behind.
            if name not in self.script_globals or value is not start.script[name]:
                self.script_globals[name] = value
        return False

    def _visit_set_up(
        self, start: SlotStart, module: str, namespace: Mapping[str, Any], name: str
    ) -> None:
        """It is compared as it was submitted, and by the changes since the initializer."""
        self.of_slot.append((namespace, name))
        self._todo.append(value := namespace[name])
        if submitted := start.submission.fingerprint.get(f"{module}.{name}"):
            self.add(f"{module}.{name}", submitted)
        if module != "__main__":
            self._visit_making(module, name)
        if patches := patches_since(start.set_up[module, name], name, value):
            if (module, name) not in self._set_up_patches or value is not start.script.get(name):
                self._set_up_patches[module, name] = patches
            self._record(f"the changes to {module}.{name}", patches)

    def _visit_global(self, module: str, name: str, value: Any, is_registered: bool) -> None:
        if is_registered and self._states.is_cache(module, name):
            if module == "__main__":  # What it holds would hide the reads that fill it.
                self.script_globals[name] = _emptied(value)
                self.script_caches.append(name)
            return
        is_place = is_registered and self._add_place(module, name)
        if is_registered and (held := self._states.changed_result(value)):
            self._visit_data(f"{module}.{name}()", held[0])
            self.changed_results[module, name] = functools.partial(operator.getitem, held, 0)
        value = self._states.at_site(module, name, value) if is_place else value
        if (is_place and self._states.describes_machine(module, name)) or (
            self._visit_data(f"{module}.{name}", value) and is_place
        ):
            self._visit_making(module, name)

    def _add_place(self, module: str, name: str) -> bool:
        """Returns whether it is one: a global that a slot's import will make again."""
        if module == "__main__" or not is_users(module) or name.startswith("__"):
            return False
        if name not in vars(sys.modules[module]) or self._states.is_cache(module, name):
            return False
        if self._start and (module, name) in self._start.set_up:
            if (id(namespace := vars(sys.modules[module])), name) not in self._named:
                self._named.add((id(namespace), name))
                self._visit_set_up(self._start, module, namespace, name)
            return False
        self.places.add((module, name))
        return True

    def _visit_making(self, module: str, name: str) -> None:
        """Visit the statements that make a value which cannot be compared, and what they use."""
        if not (text := self._states.top_level(module)):
            return
        statements, used = text.making(name)
        code = compile(ast.Module(statements, []), module, "exec", dont_inherit=True)
        self._record(f"what makes {module}.{name}", code)
        strings = self._note_code(code)
        self.tracks_imports |= not _is_only_the_machine(code, strings | strings_of(statements))
        attributes = bytecode.attributes_read(code)
        self._visit_names(vars(sys.modules[module]), used, _Uses(attributes, used), set())

    def _visit_data(self, name: str, value: Any) -> bool:
        """Returns whether there is more to the value than could be recorded."""
        self._todo.append(value)
        if isinstance(value, MethodType | BuiltinFunctionType):
            self._values[name].append(value.__name__)  # As format 1 has many of them.
        return self._record(name, value)

    def _visit_source(self, module: str, names: set[str]) -> None:
        """Visit the source of a module that a function imports, since it may not run here."""
        self.modules.add(module)
        is_known = module in self._read and names <= self._read[module]
        if is_known or not (source := self._states.modules.source(module)):
            return
        names = names | self._read.get(module, set())
        statements, names = statements_reached(ast.parse(source.text), names)
        self._read[module] = names
        self._attributes |= names
        code = compile(ast.Module(statements, []), module, "exec", dont_inherit=True)
        self._note_code(code)
        self._parts.pop(module, None)  # This reading takes in any earlier one.
        self._record(module, code)
        for imported in bytecode.imports(code, source.package(module)):
            self._visit_source(imported, names)

    def _record(self, name: str, value: object) -> bool:
        """Returns whether it holds an object that tells nothing of its state."""
        self._values[name].append(value)
        encoder = ContentEncoder()
        try:
            self._parts[name].add(encoder.digest(value))
        except RecursionError:
            self._parts[name].add(os.urandom(16))
            self.caveats[name] = "it is nested too deeply to be compared"
        if encoder.unstable:
            self.caveats[name] = (
                f"it may be the same, but its {encoder.unstable} cannot be compared"
            )
        self._todo += *encoder.own_code, *encoder.callables
        self.modules.update(filter(None, encoder.modules))
        self._strings |= encoder.strings
        return encoder.is_opaque


def _joined(parts: Iterable[bytes]) -> bytes:
    return digest(b"".join(sorted(parts)))


def _public(namespace: Mapping[str, Any]) -> set[str]:
    return {name for name in namespace if not name.startswith("__")}


def _whole(names: set[str], attributes: set[str]) -> set[str]:
    """The names that count as used whole: all of them, if the code takes a `__dict__`."""
    return names | attributes if "__dict__" in attributes else set()


def _emptied(cache: Any) -> Any:
    if not hasattr(cache, "popitem"):
        return None
    (empty := copy.copy(cache)).clear()
    return empty


def _travelling_by_value(roots: list[Any]) -> set[int]:
    """The ids of the closures and lambdas among these, which carry the globals that they read."""
    found: set[int] = set()
    for each in (todo := [*roots]):
        is_nameless = isinstance(each, FunctionType) and "<" in each.__qualname__
        if is_nameless and id(each) not in found and each.__module__ != "__main__":
            found.add(id(each))
            todo += bound_values(each)
    return found


def _is_registered(namespace: Mapping[str, Any]) -> bool:
    return getattr(sys.modules.get(namespace.get("__name__") or ""), "__dict__", None) is namespace


def _is_loose(function: FunctionType) -> bool:
    """Whether it was loaded by path or generated, and not by a library under the user's name."""
    return not _is_registered(function.__globals__) and is_users_code(function)


def _is_only_the_machine(code: CodeType, strings: set[str]) -> bool:
    """Whether making a value takes no file, library or variable that would be compared."""
    has_variable = any(each.isupper() and is_compared(each) for each in strings)
    mentioned = bytecode.globals_read(code) | bytecode.attributes_read(code)
    loads = any(re.search("open|read|load|DLL|File|memmap|Dataset", name) for name in mentioned)
    return not (has_variable or loads)


def _may_hold_own_code(module: ModuleType) -> bool:
    is_namespace_package = hasattr(module, "__path__") and vars(module).get("__file__") is None
    return is_namespace_package or is_users_code(module)


def differences(
    old: Mapping[str, bytes], new: Mapping[str, bytes], caveats: Mapping[str, str]
) -> list[str]:
    """The names that were edited or, if none was, those that came or went."""
    edited = [name for name in old.keys() & new.keys() if old[name] != new[name]]
    names = edited or old.keys() ^ new.keys()
    return _shown(f"{name} ({caveats[name]})" if name in caveats else name for name in names)


def _shown(names: Iterable[str]) -> list[str]:
    return sorted(name.removeprefix("__main__.") for name in names)


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"
