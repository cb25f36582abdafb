"""What the submitter has changed in its modules since importing them, as in `config.J = 5`.

A slot imports the modules itself, and then makes those changes. What an import computes, such as a
host's name, is so the node's own.
"""

import ast
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PosixPath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from hpcdispatch.errors import UsageTypeError
from hpcdispatch.file_io import Buffer
from hpcdispatch.journal import pickles
from hpcdispatch.tasks import values
from hpcdispatch.tasks.code.contents import IMMUTABLE, ContentEncoder, is_resource
from hpcdispatch.tasks.code.fresh_import import FreshImport, ImportRequest, Place, import_fresh
from hpcdispatch.tasks.code.modules import OwnModules, is_users, own_import_path, script_source
from hpcdispatch.tasks.code.slot_start import SlotStart
from hpcdispatch.tasks.code.statements import TopLevel, is_called, strings_of, top_level
from hpcdispatch.tasks.inputs.checker import ReadChecker
from hpcdispatch.tasks.keys import bound_values
from hpcdispatch.tasks.patches import (
    Attribute,
    Members,
    Outline,
    Outliner,
    Patch,
    apply_patch,
    follow,
    kind_at,
    spell,
)
from hpcdispatch.tasks.reads import Read
from hpcdispatch.tasks.site import Site
from hpcdispatch.tasks.variables import is_compared, is_credential

#: Functions whose answer differs from one process to the next, and from one host to the next.
_OF_THE_PROCESS = {"getpid", "getppid", "time", "time_ns", "monotonic", "perf_counter", "strftime"}
_OF_THE_PROCESS |= {"now", "utcnow", "today", "ctime", "mkdtemp", "uuid1", "uuid4", "token_hex"}
_OF_THE_HOST = {"gethostname", "getfqdn", "node", "uname", "cpu_count", "sched_getaffinity"}
_OF_THE_HOST |= {"gettempdir", "get_terminal_size", "isatty", "is_available", "device_count"}
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_MAX_BACKUP_BYTES = 2**20


class ModuleChanges(NamedTuple):
    """What a slot needs. Part of the run format."""

    #: To import first, in this order.
    modules: list[str]
    #: Each with the name of its module.
    patches: list[tuple[str, Patch]]
    #: The files that the imports read, and pickled globals for when those have been edited since.
    import_reads: list[Read]
    backup: dict[Place, bytes]
    #: Globals for the script's functions, beyond or in place of those that they carry.
    script: dict[str, Any]
    #: Those of them that are emptied caches.
    caches: list[str]


class ModuleStates:
    """Compares a client's modules with a fresh import of them."""

    def __init__(self, modules: OwnModules, tell: Callable[[str], None], site: Site) -> None:
        self.modules, self.site, self._tell = modules, site, tell
        #: In a slot, whose tasks submit children: how it started.
        self.start: SlotStart | None = None
        #: As they are for slots' imports, whatever the script sets later.
        self._environ, self._argv = dict(os.environ), tuple(sys.argv)
        self._last: tuple[ImportRequest, FreshImport] | None = None

    def top_level(self, module: str) -> TopLevel | None:
        source = script_source() if module == "__main__" else self.modules.source(module)
        return source and top_level(source)

    def _others(self, module: str) -> Iterable[TopLevel]:
        names = {"__main__", *self.modules.loaded()} - {module}
        return filter(None, map(self.top_level, names))

    def is_cache(self, module: str, name: str) -> bool:
        if not ((text := self.top_level(module)) and (filler := text.filler_of_cache(name))):
            return False
        if self._is_result_changed(filler):
            return False
        return module == "__main__" or not any(name in t.attributes for t in self._others(module))

    def _is_result_changed(self, function: str) -> bool:
        return bool((script := self.top_level("__main__")) and function in script.changes_results)

    def changed_result(self, function: Any) -> tuple[Any] | None:
        """What `functools.cache` holds for a function, if the script changes that in place."""
        if type(function) is not values.CACHED_FUNCTION or not function.cache_info().currsize:
            return None
        takes_none = getattr(getattr(function.__wrapped__, "__code__", None), "co_argcount", 1) == 0
        return (function(),) if takes_none and self._is_result_changed(function.__name__) else None

    def describes_machine(self, module: str, name: str) -> bool:
        """Whether the import makes it from the host, the process, the clock or a credential.
        For a remote site, any variable describes this machine."""
        value, text = vars(sys.modules[module])[name], self.top_level(module)
        if text and self.site.is_remote and _mention(text.making(name)[0], "environ", "getenv"):
            return True
        if not text or not (isinstance(value, IMMUTABLE) or type(value).__name__ == "device"):
            return False
        statements = text.making(name)[0]
        if is_called(statements, _OF_THE_PROCESS | _OF_THE_HOST):
            return True
        variables = {each for each in strings_of(statements) if each.isupper()}
        is_read = is_called(statements, {"read", "read_text", "getenv", "get"})
        return not all(map(is_compared, variables)) or (is_read and is_credential(name))

    def at_site(self, module: str, name: str, value: object) -> object:
        """A global as the import at the site makes it, which has another `__file__`."""
        is_path = self.site.is_remote and type(value) in (str, PosixPath)
        text = self.top_level(module) if is_path else None
        if text and _mention(text.making(name)[0], "__file__"):
            return type(value)(self.site.counterpart(str(value)))  # type: ignore[call-arg]
        return value

    def _is_assigned(self, module: str, name: str) -> bool:
        """Whether the script or another module assigns to it."""
        script = self.top_level("__main__")
        is_any = script and "*" in script.assigned
        return is_any or any(name in text.assigned for text in self._others(module))

    def patches(
        self, places: Collection[Place], written: Collection[str]
    ) -> tuple[dict[Place, list[Patch]], FreshImport]:
        """The patches for the places that have changed. `written` is what the task assigns to."""
        unsure = {place for place in places if not self._is_as_written(*place)}
        fresh = self._fresh(unsure, modules_of(places)) if unsure else FreshImport({}, set(), [])
        outliner, found, pinned = Outliner(), {}, self._pinned()
        for place in sorted(unsure):
            theirs = fresh.outlines.get(place)
            if place[0] in fresh.failed:  # All that can be done is to send whatever is data.
                whole = Patch((Attribute(place[1]),), value_at(place))
                patches = [whole] if _small_pickle(whole.value, sys.maxsize) else []
            else:
                patches = self._compare(place, outliner, theirs) + pinned.get(place, [])
            if patches := [each for each in patches if not _is_slots_own(each, written)]:
                found[place] = patches
        for place, patches in self.start.patches().items() if self.start else ():
            if place in places:
                found[place] = patches + found.get(place, [])
        return found, fresh

    def _compare(self, place: Place, outliner: Outliner, theirs: Outline | None) -> list[Patch]:
        (module, name), value = place, value_at(place)
        text, path = self.top_level(module), (Attribute(name),)
        if (
            text
            and isinstance(value, IMMUTABLE)
            and is_called(text.making(name)[0], _OF_THE_PROCESS)
        ):
            # It differs from a fresh import's anyway, so only an assignment shows a change.
            is_changed = name in text.declared_global or self._is_assigned(module, name)
            return [Patch(path, value)] if is_changed else []
        if text and type(value) is list and is_called(text.making(name)[0], {"set"}):
            return [Patch((*path, Members), [*value])]  # The orders may agree only by chance.
        patches = outliner.patches(path, value, theirs)
        if not patches and self._is_assigned(module, name) and _hides_its_state(value):
            script = self.top_level("__main__")
            is_certain = not script or name in script.assigned or "*" not in script.assigned
            return [Patch(path, value)] if is_certain else []
        return [
            patch
            for patch in patches
            if _is_certain(patch, theirs)
            or any(name in other.attributes for other in self._others(module))
        ]

    def _pinned(self) -> dict[Place, list[Patch]]:
        """Values that the script set, like `model.DEVICE = "cpu"`, even if an import agrees."""
        return self._assignments(
            lambda module, patch, is_certain: (
                is_certain and is_users(module) and isinstance(patch.value, IMMUTABLE)
            )
        )

    def package_patches(self, packages: Collection[str]) -> dict[Place, list[Patch]]:
        """What the script assigns within these installed packages, as in `mp.dps = 50`."""
        wanted = {*packages} - sys.stdlib_module_names

        def is_wanted(module: str, *_: object) -> bool:
            return module.partition(".")[0] in wanted and not is_users(module)

        if self.start:
            return {
                place: each for place, each in self.start.patches().items() if is_wanted(*place)
            }
        return self._assignments(is_wanted)

    def _assignments(
        self, is_wanted: Callable[[str, Patch, bool], bool]
    ) -> dict[Place, list[Patch]]:
        """The script's assignments into what it has imported, with their current values."""
        script = self.top_level("__main__")
        found: dict[Place, list[Patch]] = {}
        for origin, nodes, is_certain in script.imported_targets if script else ():
            module, _, member = origin.partition(":")
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                steps = [Attribute(member)] * bool(member) + list(map(_step, nodes))
                while steps[1:] and type(inner := value_at((module, steps[0].name))) is ModuleType:
                    module, steps = inner.__name__, steps[1:]
                patch = Patch(tuple(steps), follow(sys.modules[module], steps))
                if is_wanted(module, patch, is_certain):
                    found.setdefault((module, steps[0].name), []).append(patch)
        return found

    def _fresh(self, places: set[Place], modules: list[str]) -> FreshImport:
        saved, path = self.modules.save(modules), tuple(own_import_path())
        request = ImportRequest(
            saved, path, str(Path.cwd()), self._argv, tuple(modules), frozenset(places)
        )
        if self._last and self._last[0][:-1] == request[:-1]:
            if places <= self._last[0].places and not _have_changed(self._last[1].reads):
                return self._last[1]
            request = request._replace(places=request.places | self._last[0].places)
        self._last = request, import_fresh(request, self._environ, self._tell)
        return self._last[1]

    def _is_as_written(self, module: str, name: str) -> bool:
        """Whether the source alone shows that it is unchanged, which spares the fresh import."""
        value, text = vars(sys.modules[module])[name], self.top_level(module)
        if isinstance(value, ModuleType) and value.__name__ == f"{module}.{name}":
            return True
        match text and text.only_maker(name):
            case ast.Import(aliases) if isinstance(value, ModuleType):
                return any(value.__name__ in (a.name, a.name.partition(".")[0]) for a in aliases)
            case ast.ImportFrom(str(origin), aliases, 0):
                [original] = (each.name for each in aliases if (each.asname or each.name) == name)
                there = getattr(sys.modules.get(origin), "__dict__", {})
                return (
                    original in there
                    and there[original] is value
                    and (not is_users(origin) or callable(value))
                    and (not is_users(origin) or self._is_as_written(origin, original))
                )
            case ast.FunctionDef(_, arguments, _, []) if isinstance(value, FunctionType):
                written = [*arguments.defaults, *filter(None, arguments.kw_defaults)]
                return (
                    value.__globals__ is vars(sys.modules[module])
                    and value.__code__.co_name == name
                    and not vars(value)
                    and _is_literal(ast.List(written), bound_values(value))
                )
            case ast.Assign([ast.Name()], written) | ast.AnnAssign(_, _, ast.expr() as written):
                return isinstance(value, IMMUTABLE) and _is_literal(written, value)
        return False

    def dump(
        self,
        places: Collection[Place],
        patches: Mapping[Place, list[Patch]],
        fresh: FreshImport,
        script: dict[str, Any],
        caches: list[str],
    ) -> list[Buffer]:
        """The pickled changes, or nothing if a slot has nothing to do."""
        modules = modules_of([*places, *patches])
        import_reads = fresh.reads
        if self.site.is_remote:  # A backup could hold this machine's variables.
            import_reads = []
        # One module's import may change another, as a plugin fills a registry.
        if not (patches or import_reads or script or (fresh.outlines and len(modules) > 1)):
            return []
        backup = {
            (module, name): dumped
            for module, name in (sorted(places) if import_reads else ())
            if (module, name) not in patches and not self.describes_machine(module, name)
            if (dumped := _small_pickle(vars(sys.modules[module])[name], _MAX_BACKUP_BYTES))
        }
        listed = [(module, patch) for (module, _), each in patches.items() for patch in each]
        changes = ModuleChanges(modules, listed, import_reads, backup, script, caches)
        by_value = [patch.value for _, patch in listed if _took_its_names_place(patch)]
        try:
            return values.dump_state(tuple(changes), by_value)
        except Exception as error:
            sent = {
                f"{module}{spell(patch.path)}": patch.value for module, patch in listed
            } | script
            cause = next((name for name in sent if not _can_travel(sent[name])), "A global")
            raise UsageTypeError(
                f"{cause} was changed after its module was imported, and "
                f"cannot be sent to other nodes: {error}. Make that object in the module itself, "
                "inside the function, or in an `initializer`."
            ) from None


def _mention(statements: list[ast.stmt], *names: str) -> bool:
    """Whether they do so as they run, and not only in a function that they define."""
    running = (each for each in statements if not isinstance(each, _DEFINITIONS))
    nodes = (node for each in running for node in ast.walk(each))
    return any(getattr(node, "attr", getattr(node, "id", "")) in names for node in nodes)


def value_at(place: Place) -> Any:
    return getattr(sys.modules[place[0]], place[1])


def patches_since(then: Outline, name: str, value: object) -> list[Patch]:
    patches = Outliner().patches((Attribute(name),), value, then)
    return [patch for patch in patches if _is_certain(patch, then)]


def _is_certain(patch: Patch, theirs: Outline | None) -> bool:
    """What has no pickle may have no steady encoding either. A new type is evidence."""
    is_other_type = kind_at(theirs, patch.path[1:]) != type(patch.value).__name__
    return is_other_type or _can_travel(patch.value)


def _step(node: ast.expr) -> Any:
    if isinstance(node, ast.Attribute):
        return Attribute(node.attr)
    return ast.literal_eval(node.slice)  # type: ignore[attr-defined]


def _hides_its_state(value: object) -> bool:
    encoder = ContentEncoder()
    with suppress(RecursionError):
        encoder.encode(value)
    return is_resource(value) or (encoder.is_opaque and not _can_travel(value))


def _is_slots_own(patch: Patch, written: Collection[str]) -> bool:
    """Whether a slot makes this value itself, such as a connection that opens on first use."""
    names = (step.name if isinstance(step, Attribute) else step for step in patch.path)
    return any(name in written for name in names) and not _can_travel(patch.value)


def modules_of(places: Iterable[Place]) -> list[str]:
    """Their modules, in the order in which their imports ended."""
    names = {module for module, _ in places}
    return [name for name in list(sys.modules) if name in names]


def _is_literal(node: ast.expr, value: object) -> bool:
    with suppress(ValueError, TypeError):
        members = value if isinstance(value, list) else [value]
        is_plain = all(isinstance(member, IMMUTABLE) for member in members)
        return is_plain and repr(ast.literal_eval(node)) == repr(value)
    return False


def _took_its_names_place(patch: Patch) -> bool:
    """Whether a function replaced the one of its name, as in `model.f = timed(model.f)`."""
    name = getattr(patch.value, "__qualname__", None)
    return isinstance(patch.value, FunctionType) and spell(patch.path) == f".{name}"


def _can_travel(value: object) -> bool:
    try:
        values.dump_parts(value)
    except Exception:
        return False
    return True


def _small_pickle(value: object, limit: int) -> bytes | None:
    is_code = isinstance(value, ModuleType | FunctionType | type)
    if not (is_code or is_resource(value) or getattr(value, "nbytes", 0) > limit):
        with suppress(Exception):
            return dumped if len(dumped := values.dumps(value)) <= limit else None
    return None


def _have_changed(reads: list[Read]) -> bool:
    here = str(Path.cwd())
    return any(ReadChecker(here).changes_in([reads], here, {}))


class _Script:
    """The script's globals as attributes, which is how a patch names them."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def apply_changes(dumped: Buffer, script: dict[str, Any]) -> tuple[ModuleChanges, bool]:
    """Apply them in a slot, to its modules and to these globals of the script. Returns them, and
    whether an import's input has changed."""
    changes = ModuleChanges(*pickles.load(dumped))
    for module in changes.modules:
        with suppress(Exception):  # If the task needs the module, loading it will tell.
            importlib.import_module(module)
    is_edited = _have_changed(changes.import_reads)
    for (module, name), value in changes.backup.items() if is_edited else ():
        if module in sys.modules:
            setattr(sys.modules[module], name, pickle.loads(value))
    for module, patch in changes.patches:
        root = _Script(script) if module == "__main__" else importlib.import_module(module)
        apply_patch(root, patch)
    script |= changes.script
    return changes, is_edited


def apply_format_1_changes(dumped: Buffer) -> None:
    for (module, name), value in pickle.loads(dumped).items():
        setattr(importlib.import_module(module), name, pickle.loads(value))
