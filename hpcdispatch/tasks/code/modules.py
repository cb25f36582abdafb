"""The user's own modules: saving them with a submission, and importing the saved copies."""

import functools
import importlib.util
import io
import linecache
import os
import site
import sys
import sysconfig
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any, NamedTuple

import msgspec

from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.code.bytecode import imports, nested, outline
from hpcdispatch.tasks.code.packages import Package, package_of
from hpcdispatch.tasks.inputs.hooks import replace_functions

_INSTALLED = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2]]
#: The modules that a class claims if `exec`, `type` or `make_dataclass` has made it.
_DEFAULT_HOMES = ("builtins", "types", "abc")


class Source(NamedTuple):
    file: str
    text: bytes

    def package(self, name: str) -> str:
        return name if Path(self.file).stem == "__init__" else name.rpartition(".")[0]

    def compile(self) -> CodeType:
        return compile(self.text, self.file, "exec", dont_inherit=True)


@functools.cache
def is_installed(location: str) -> bool:
    """Whether a path is part of Python or of an installed package, as opposed to the user's."""
    path = Path(location)
    return (
        not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or any(path.is_relative_to(root) for root in _INSTALLED)
        or path.match("python3*.zip")
    )


def is_own(module: str | None) -> bool:
    """Whether a loaded module is the user's script or notebook, or one of their source files."""
    return module == "__main__" or _is_own_source(_spec_of(sys.modules.get(module or "")))


def is_users(module: str | None) -> bool:
    """Whether a loaded module is the user's own, or of a package installed from a local folder."""
    return module == "__main__" or _is_users_source(_spec_of(sys.modules.get(module or "")))


def module_of(thing: object) -> str:
    """Its `__module__`, or "" if that is no name, as in the type of Cython's functions."""
    return name if isinstance(name := getattr(thing, "__module__", ""), str) else ""


def is_users_code(thing: Any) -> bool:
    """Whether a function, class or module is the user's, however it came."""
    name = thing.__name__ if isinstance(thing, ModuleType) else module_of(thing)
    return is_users(name) or origin_of(thing) is not None


def origin_of(thing: Any) -> str | None:
    """For a function, class or module that its name does not lead to: the file from which it was
    loaded by path, or "" if it was generated."""
    if isinstance(thing, type):
        home = sys.modules.get(module := module_of(thing))
        if home and vars(home).get(thing.__name__) is thing:
            return origin_of(home)
        methods = (each for each in vars(thing).values() if isinstance(each, FunctionType))
        origins = (origin_of(each) for each in methods if each.__module__ == module)
        has_home = home or module.partition(".")[0] in sys.modules
        is_homeless = module in _DEFAULT_HOMES or not has_home
        declares_module = isinstance(vars(thing).get("__module__"), str)
        is_python_class = declares_module and "__dict__" in dir(thing)
        return next(filter(None, origins), "" if is_homeless and is_python_class else None)
    namespace = thing.__globals__ if isinstance(thing, FunctionType) else vars(thing)
    name, file = namespace.get("__name__"), namespace.get("__file__")
    home = sys.modules.get(name or "")
    is_registered = getattr(home, "__dict__", None) is namespace
    if isinstance(thing, FunctionType) and not is_registered:
        if _is_exported(thing) or is_installed(code_file := thing.__code__.co_filename):
            return None
        file = None if code_file.startswith("<") else code_file
    if name == "__main__" or (isinstance(file, str) and is_installed(file)):
        return None
    if is_registered and (not isinstance(file, str) or _is_importable(name, file)):
        return None
    with suppress(ValueError):
        return str(Path(file).absolute().relative_to(Path.cwd())) if file else ""
    return file


def _is_exported(function: FunctionType) -> bool:
    """Whether a library's module exports it, as it does its generated functions."""
    home = getattr(sys.modules.get(function.__module__), "__dict__", {})
    is_there = function.__qualname__.partition(".")[0] in home
    return is_there and not is_own(function.__module__)


def _is_importable(name: Any, file: str) -> bool:
    spec = _spec_of(sys.modules[name])
    if hasattr(spec, "_initializing") or not file.endswith(".py"):  # `import` itself loaded it.
        return True
    path = Path(file).absolute()
    path = path.parent if path.stem == "__init__" else path.with_suffix("")
    # The command line adds a _ to a name that is taken.
    is_named_so = name.rpartition(".")[2].rstrip("_") == path.name.replace(".", "_").rstrip("_")
    return is_named_so and ("." in name or str(path.parent) in own_import_path())


def package_with(module: str | None) -> Package | None:
    """The installed package that has a module, whether or not that has been imported."""
    if not module or module.partition(".")[0] in sys.stdlib_module_names:
        return None
    return _package_at(find_module(module))


def _package_at(spec: ModuleSpec | None) -> Package | None:
    if not (spec and spec.origin and is_installed(spec.origin)):
        return None
    return package_of(spec.name, spec.origin)


def extension_file(module: str | None) -> str | None:
    """The file of a compiled module of the user's."""
    spec = find_module(module) if module and module != "__main__" else None
    if spec and spec.origin and spec.origin.endswith(tuple(EXTENSION_SUFFIXES)):
        return spec.origin if not is_installed(spec.origin) or _is_local(spec) else None
    return None


def _is_local(spec: ModuleSpec) -> bool:
    return bool((package := _package_at(spec)) and package.is_local)


def _is_users_source(spec: ModuleSpec | None) -> bool:
    is_source = spec and (spec.origin or "").endswith(".py")
    return _is_own_source(spec) or bool(spec and is_source and _is_local(spec))


def _spec_of(module: object) -> ModuleSpec | None:
    if not issubclass(type(module), ModuleType):
        return None
    # Not getattr, which would make a lazy module load itself.
    spec: ModuleSpec | None = object.__getattribute__(module, "__dict__").get("__spec__")
    return spec


def _is_own_source(spec: ModuleSpec | None) -> bool:
    return bool(
        spec and spec.origin and spec.origin.endswith(".py") and not is_installed(spec.origin)
    )


@functools.lru_cache(maxsize=256)
def _outlines(source: Source) -> list[object]:
    return list(map(outline, nested(source.compile())))


def own_import_path() -> list[str]:
    """The folders that a node's Python lacks, with "" in the place of those that it has."""
    usual: tuple[str, ...] = (sys.prefix, sys.base_prefix, site.getuserbase())
    usual += (*filter(None, os.environ.get("PYTHONPATH", "").split(":")),)
    folders = (str(Path(entry).absolute()) for entry in sys.path)
    return [*dict.fromkeys("" if is_installed(f) and f.startswith(usual) else f for f in folders)]


def adopt_import_path(path: Sequence[str]) -> None:
    """Take on the submitter's import path, in a process that `python -m` has started."""
    place = path.index("") if "" in path else len(path)
    sys.path[:] = *path[:place], *sys.path[1:], *path[place + 1 :]


def find_module(name: str) -> ModuleSpec | None:
    """Where a module is, without importing it or its packages."""
    if spec := _spec_of(sys.modules.get(name)):
        return spec
    package, _, _ = name.rpartition(".")
    with suppress(ImportError, ValueError, KeyError):
        if not package:
            return importlib.util.find_spec(name)
        if (outer := find_module(package)) and outer.submodule_search_locations:
            return PathFinder.find_spec(name, list(outer.submodule_search_locations))
    return None


class OwnModules:
    """Reads each module once for each time that it is loaded, as Python itself does."""

    def __init__(self, saved: Mapping[str, Source] = {}) -> None:
        """In a slot, the `saved` modules stand for their files."""
        self._saved = saved
        self._read: dict[str, tuple[object, Source, set[str]]] = {}

    def source(self, name: str) -> Source | None:
        """A module's source if it is the user's own, whether or not it has been imported."""
        if name in self._saved:
            return self._saved[name]
        spec = find_module(name) if name != "__main__" else None
        if not (spec and spec.origin and _is_users_source(spec)):
            return None
        load = _spec_of(sys.modules.get(name))
        if load is None or name not in self._read or self._read[name][0] is not load:
            try:
                source = Source(str(Path(spec.origin).absolute()), Path(spec.origin).read_bytes())
                self._read[name] = load, source, imports(source.compile(), source.package(name))
            except (OSError, SyntaxError):
                return None  # If a task does import it, the task gets to see this error.
        return self._read[name][1]

    def check_unedited(self, name: str, function: FunctionType) -> None:
        """Refuse a function whose file was edited after its import, as slots get the file."""
        spec, code = _spec_of(sys.modules.get(name)), function.__code__
        # Other loaders, like pytest's, compile something else than the text.
        if not (spec and type(spec.loader) is SourceFileLoader and (source := self.source(name))):
            return
        if code.co_filename == source.file and outline(code) not in _outlines(source):
            raise UsageError(
                f"{source.file} was edited after it was imported, so {function.__name__} would not "
                "be the same in a job as here. Reload the module or restart Python."
            )

    def loaded(self) -> list[str]:
        return [name for name in list(sys.modules) if is_own(name) and name != "__main__"]

    def save(self, imported_later: Iterable[str], place: Callable[[str], str] = str) -> bytes:
        """The sources of the loaded modules, and of all that they or these names would import.
        `place` gives the `__file__` that each is to have."""
        todo = {*self.loaded(), *imported_later}
        seen, sources = set(todo), {**self._saved}
        while todo:
            if (name := todo.pop()) not in self._saved and (source := self.source(name)):
                sources[name] = source._replace(file=place(source.file))
                todo |= {*self._read[name][2], *_packages_above(name)} - seen
                seen |= todo
        return msgspec.msgpack.encode(sources, order="sorted")


def _packages_above(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def script_source() -> Source:
    """The text of the running script, or of a notebook's cells so far."""
    script = vars(sys.modules["__main__"])
    if isinstance(cells := script.get("_ih"), list):
        return Source("<notebook>", "\n".join(filter(_is_python, cells)).encode(errors="replace"))
    if "-c" in (argv := sys.orig_argv)[:-1] and "__file__" not in script:
        text = argv[argv.index("-c") + 1]
    else:
        text = "".join(linecache.getlines(script.get("__file__") or ""))
    return Source("<script>", text.encode(errors="replace") if _is_python(text) else b"")


@functools.lru_cache(maxsize=10_000)
def _is_python(text: str) -> bool:
    try:
        compile(text.encode(errors="replace"), "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return True


class SavedModules(MetaPathFinder):
    """Imports the modules that `OwnModules.save` gave, as if from their original files."""

    def __init__(self, saved: bytes | memoryview) -> None:
        self.sources: Mapping[str, Source] = msgspec.msgpack.decode(saved, type=dict[str, Source])
        self._packages = {each for name in self.sources for each in _packages_above(name)}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if source := self.sources.get(name):
            loader = _SavedLoader(name, source)
            return importlib.util.spec_from_file_location(name, source.file, loader=loader)
        if name in self._packages and not PathFinder.find_spec(name, path):
            return ModuleSpec(name, None, is_package=True)  # A folder that only the submitter has.
        return None


class _SavedLoader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.file)
        self._source = source

    def get_code(self, name: str) -> CodeType:
        # Tracebacks then show the lines that ran, not those that the file holds today.
        lines = importlib.util.decode_source(self._source.text).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._source.text), None, lines, self.path
        return self._source.compile()


def import_saved(saved: SavedModules, cache: Path) -> None:
    """Import from the saved modules from now on, and keep caches from using the files instead."""
    sys.meta_path.insert(0, saved)
    if saved.sources:
        os.environ["NUMBA_CACHE_DIR"] = str(cache)
    texts, open_source = dict(saved.sources.values()), tokenize.open

    def open_saved(file: Any) -> IO[str]:
        """Open the saved text. This is how `inspect` and joblib's `Memory` get a source."""
        text = texts.get(str(file))
        return (
            open_source(file) if text is None else io.StringIO(importlib.util.decode_source(text))
        )

    replace_functions({open_source: open_saved})
